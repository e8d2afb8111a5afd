"""What a capture of a CUDA graph must remember of its async calls."""

# mypy: allow-untyped-calls

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._errors import InvalidArgumentError
from .._native import capture_of
from ._dynamo import uncompiled

_open: "dict[int, Capture]" = {}


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_in_capture(what: str, remedy: str) -> None:
    if is_capturing():
        raise InvalidArgumentError(f"a CUDA graph cannot capture {what}; {remedy}")


class Capture:
    def __init__(self, number: int) -> None:
        self.number = number
        self.branches: set[torch.cuda.Stream] = set()
        """The streams that allfold has drawn into it. It cannot end until it has waited for them."""
        self.kept: dict[object, list[torch.UntypedStorage]] = {}
        """The memory of each call that is on a branch. With `record_stream`, torch would not reuse
        that for the rest of the graph."""

    @staticmethod
    def numbered(number: int) -> "Capture":
        if number not in _open:
            _join_at_ends()
            _open[number] = Capture(number)
        return _open[number]

    def is_open(self) -> bool:
        return self.number in _open

    def join(self, origin: torch.cuda.Stream) -> None:
        del _open[self.number]
        try:
            for branch in self.branches - {origin}:
                origin.wait_stream(branch)
        except RuntimeError:
            pass  # The capture has been spoilt, and its end says so.
        self.kept.clear()


@functools.cache
def _join_at_ends() -> None:
    """An async call runs to its end even if nobody waits for it, and so it must in a graph."""
    graph = torch.cuda.CUDAGraph
    for name in "capture_end", "capture_end_pre":
        if end := getattr(graph, name, None):
            setattr(graph, name, _joining(end))


def _joining(end: Callable[..., Any]) -> Callable[..., Any]:
    @uncompiled
    @functools.wraps(end)
    def join_and_end(*arguments: Any, **keywords: Any) -> Any:
        origin = torch.cuda.current_stream()
        number = capture_of(origin.cuda_stream)
        if number is not None and number in _open:
            _open[number].join(origin)
        return end(*arguments, **keywords)

    return join_and_end
