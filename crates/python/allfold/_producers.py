"""What DLPack does not tell of the library that has made an array."""

import sys

from . import _native
from ._types import Array, Stream


def capturing_stream(array: Array) -> Stream:
    """The current stream of the library behind a CUDA array, if that is capturing a graph."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(array, torch.Tensor):
        return torch.cuda.current_stream() if torch.cuda.is_current_stream_capturing() else None
    if cupy and isinstance(array, cupy.ndarray):
        stream = cupy.cuda.get_current_stream().ptr
        return None if _native.capture_of(stream) is None else stream
    return None
