"""A group's GPUs."""

from typing import Self, Unpack

from . import _native
from ._batch import Batch
from ._pending import Pending
from ._types import Array, GpuOptions, Stream


class Registration:
    """Keeps an array alive and registered, until it is closed or collected."""

    def __init__(self, registration: _native.Registration) -> None:
        self._registration = registration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Unmaps the other ranks' arrays. Their memory can be freed once all ranks have done so."""
        self._registration.close()


class Gpus:
    _group: _native.Group

    def attach_gpu(self, device: int, **options: Unpack[GpuOptions]) -> None:
        """Gives this rank its GPU. Every rank must call it, and later subgroups inherit it.

        A group's first collective on CUDA memory does this by itself; a message does not. The
        keywords are the options of the GPU page, with `error_grace` in seconds.
        """
        self._group.attach_gpu(device, options)

    def batch(self, *, stream: Stream = None) -> Batch:
        """An empty batch of collectives and messages on CUDA memory."""
        return Batch(self._group, stream)

    def check_stream(self, stream: Stream = None) -> None:
        """Returns once `stream` has passed all that is on it now. No other rank takes part.

        Call it after you replay a graph, and before you synchronize the stream. It raises the error
        of a replay that has failed, which lets that stream go on.
        """
        self._group.check_stream(stream, True)

    def check_stream_async(self, stream: Stream = None) -> Pending[None]:
        """Starts `check_stream`."""
        return Pending(self._group.check_stream(stream, False))

    def register_gpu(self, array: Array) -> Registration:
        """Registers a long-lived array in CUDA memory on each rank. Every rank must call it.

        The processes of one host then work straight in those arrays, which saves a copy.
        """
        return Registration(_native.Registration(self._group, array))

    def gpu_route(self, rank: int) -> str:
        """How CUDA memory travels to `rank`: by "peer memory", "GPUDirect" or "pinned memory"."""
        return self._group.gpu_route(rank)

    def gpu_direct(self) -> None:
        """Raises `UnavailableError`, with the reason, unless the ranks have agreed on GPUDirect."""
        self._group.gpu_direct()

    def trim_gpu(self) -> None:
        """Frees the GPU and pinned memory that is kept for later calls. It waits for the device."""
        self._group.trim_gpu()
