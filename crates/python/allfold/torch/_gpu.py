"""Calls on CUDA tensors, ordered on streams as with NCCL. The host does not wait for them."""

# mypy: allow-untyped-calls

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _watcher
from .._collectives import RECEIVE, SEND, START
from .._errors import Error, InvalidArgumentError
from .._native import Call, Group, capture_of
from .._pending import Pending
from ._batch import Batch, Step, take
from ._captures import Capture, is_capturing
from ._operation import Operation, seconds_until

MOST_IN_A_BATCH = 1024

# All are high, so that a call's kernel need not wait behind the program's. They differ because torch
# hands out 32 streams of each priority in turn, and calls that share a stream block each other.
MESSAGE_PRIORITY, COLLECTIVE_PRIORITY, EXCHANGE_PRIORITY = -1, -2, -3


def _current_handle(device: torch.device) -> int:
    """To make a `torch.cuda.Stream` of it takes microseconds."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def _record(tensor: Tensor, stream: torch.cuda.Stream) -> None:
    # Given a lazy view, torch records a copy, and then writes that back on the current stream.
    if tensor.is_neg():
        tensor = torch._neg_view(tensor)
    if tensor.is_conj():
        tensor = tensor.conj()
    tensor.record_stream(stream)


def _start(group: Group, call: tuple[Any, ...], stream: int) -> "Call[Any]":
    kind, array, out, _, op, rank, *rest = call
    if kind == SEND:
        return group.send(array, rank, 0, stream, False)
    if kind == RECEIVE:
        return group.receive(array, rank, 0, stream, False)
    started: Call[None] = group.call(START, kind, array, out, stream, op, rank, *rest)
    return started


class Gpu:
    """A side stream, and the calls whose results nobody has checked."""

    def __init__(self, device: torch.device, priority: int) -> None:
        self.device = device
        self.side_stream = torch.cuda.Stream(device, priority)
        self.unchecked: deque[Pending[Any]] = deque()
        self._checking = threading.Lock()

    def raise_any_failure(self) -> None:
        """A failed call holds its stream, and the program may never wait for it."""
        with self._checking:
            while self.unchecked and self.unchecked[0]._call.done():
                self.unchecked.popleft().wait()

    def forget(self, calls: list[Pending[Any]]) -> None:
        with self._checking:
            for call in set(calls).intersection(self.unchecked.copy()):
                self.unchecked.remove(call)

    def wait(self) -> None:
        with self._checking:
            while self.unchecked:
                self.unchecked.popleft().wait()

    def drain(self) -> None:
        """Raising here would leave torch's groups half destroyed, so a failed call stays held."""
        while self.unchecked:
            self.unchecked.popleft()._call.leave(None)


class GpuCalls(Operation):
    """Calls on the current stream, or if they are async, on a side stream."""

    is_on_stream = True

    def __init__(self, gpu: Gpu, batch: Batch, is_async: bool) -> None:
        self._gpu, self._is_async = gpu, is_async
        self._pending: list[Pending[Any]] = []
        self._ended: torch.cuda.Event | None = None
        self._capture: Capture | None = None
        self._origin = _current_handle(gpu.device)
        number = capture_of(self._origin)
        self.is_captured = number is not None
        if is_async:
            gpu.side_stream.wait_stream(torch.cuda.current_stream(gpu.device.index))
            if number is None:
                # torch's allocator reuses memory only behind the streams that it knows to use it.
                for tensor in batch.tensors:
                    _record(tensor, gpu.side_stream)
            else:
                self._capture = Capture.numbered(number)
                self._capture.branches.add(gpu.side_stream)
                self._capture.kept[self] = [it.untyped_storage() for it in batch.tensors]
        self._take(batch.before)

    def enqueue(self, group: Group, batch: Batch) -> None:
        for first in range(0, len(batch.calls), MOST_IN_A_BATCH):
            self._launch(group, batch.calls[first : first + MOST_IN_A_BATCH])
        self._take(batch.after)
        if self._is_async:
            self._ended = self._gpu.side_stream.record_event()

    def is_done(self) -> bool:
        if not all(pending.done() for pending in self._pending):
            return False
        # No event may be queried during a capture, and a captured one never.
        ended = None if self.is_captured or is_capturing() else self._ended
        if ended is not None and not ended.query() and not self.has_failed():
            return False
        self._follow()
        return True

    def has_failed(self) -> bool:
        return any(pending._call.failed() for pending in self._pending)

    def wait(self, deadline: float | None) -> None:
        self._follow()
        # The host waits only if it is given a time.
        if deadline is not None or all(pending._call.done() for pending in self._pending):
            self._wait_on_host(deadline)

    def when_done(self, callback: Callable[[], object]) -> None:
        if self._pending:
            _watcher.keep(self._pending[-1]._call, callback)
        else:
            callback()

    def complete(self, open_gate: Step, future: "torch.futures.Future[Any]") -> None:
        open_gate()

    def _launch(self, group: Group, calls: list[tuple[Any, ...]]) -> None:
        stream = self._gpu.side_stream.cuda_stream if self._is_async else self._origin
        if len(calls) > 1:
            try:
                return self._add(group.batch(calls, stream))
            except InvalidArgumentError:
                pass  # If it is not that their tensors overlap, the call at fault raises it again.
        for call in calls:
            self._add(_start(group, call, stream))

    def _add(self, call: "Call[Any]") -> None:
        self._pending.append(pending := Pending(call))
        if not self.is_captured:
            self._gpu.unchecked.append(pending)

    def _take(self, steps: list[Step]) -> None:
        if steps:
            with torch.cuda.stream(self._gpu.side_stream if self._is_async else None):
                take(steps)

    def _wait_on_host(self, deadline: float | None) -> None:
        try:
            for pending in self._pending:
                pending.wait(seconds_until(deadline))
        except Error:
            # No later call need raise it again.
            self._gpu.forget(self._pending)
            raise

    def _follow(self) -> None:
        """Has the current stream wait for the results."""
        if self._ended is None:
            return
        current = torch.cuda.current_stream(self._gpu.device.index)
        if self._capture is None:
            if capture_of(current.cuda_stream) is None:
                current.wait_event(self._ended)
            else:
                # A graph cannot wait for what is outside it. `torch.cuda.graph` has waited already.
                self._wait_on_host(None)
        elif self._capture.is_open():
            current.wait_event(self._ended)
            self._capture.branches.add(current)
            if current.cuda_stream == self._origin:
                self._capture.kept.pop(self, None)
