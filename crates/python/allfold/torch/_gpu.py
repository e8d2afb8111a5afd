"""Calls on CUDA tensors, ordered on streams as with NCCL. The host does not wait for them."""

# mypy: allow-untyped-calls

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._communicator import Communicator
from .._errors import Error
from .._native import Raw
from .._pending import Pending
from ._batch import Batch, raw


def _record(tensor: Tensor, stream: torch.cuda.Stream) -> None:
    # Given a lazy view, torch records a copy, and then writes that back on the current stream.
    if tensor.is_neg():
        tensor = torch._neg_view(tensor)
    if tensor.is_conj():
        tensor = tensor.conj()
    tensor.record_stream(stream)


class Gpu:
    """A side stream, and the calls whose end nobody has looked at."""

    def __init__(self, device: torch.device, priority: int = 0) -> None:
        self.device = device
        self.side_stream = torch.cuda.Stream(device, priority)
        self.unchecked: deque[Pending[Any]] = deque()
        self._checking = threading.Lock()

    def raise_any_failure(self) -> None:
        """A failed call holds its stream, and the program may never wait for it."""
        with self._checking:
            while self.unchecked and self.unchecked[0].done():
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


class GpuBatch(Batch):
    """Calls on the current stream, or if they are async, on the group's side stream."""

    def __init__(self, comm: Communicator, gpu: Gpu, is_async: bool) -> None:
        super().__init__(comm, gpu.device, is_async)
        self.gpus = [gpu.device]
        self._gpu = gpu
        self._current = torch.cuda.current_stream(gpu.device)
        self._stream = gpu.side_stream if is_async else self._current
        self._ended: torch.cuda.Event | None = None

    def end(self) -> None:
        if self._copies:
            if self._is_async:
                for tensor, _ in self._copies:
                    _record(tensor, self._stream)
            with torch.cuda.stream(self._stream):
                self._copy_back()
        if self._is_async:
            self._ended = self._stream.record_event()

    def is_done(self) -> bool:
        is_passed = self._ended is None or self._ended.query()
        return super().is_done() and (is_passed or self.has_failed())

    def settle(self) -> None:
        if self._ended is not None:
            torch.cuda.current_stream(self._device).wait_event(self._ended)

    def wait(self, deadline: float | None) -> None:
        self.settle()
        # The host waits only if it is given a time.
        if deadline is not None or super().is_done():
            try:
                super().wait(deadline)
            except Error:
                # No later call need raise it again.
                self._gpu.forget(self._pending)
                raise

    def when_ready(self, callback: Callable[[], object]) -> None:
        callback()

    def _pass(self, tensor: Tensor, is_reduced: bool) -> Raw:
        # torch's allocator reuses memory only behind the streams that it knows to use it. To keep
        # the tensors as well would hold every layer of a model while the host runs ahead.
        if self._is_async:
            _record(tensor, self._stream)
        return raw(tensor, is_reduced, is_kept=False)

    def _make(self, name: str, array: Raw, arguments: dict[str, Any]) -> None:
        if self._is_async:
            self._stream.wait_stream(self._current)
        self._enqueue(name, array, arguments)

    def _enqueue(self, name: str, array: Raw, arguments: dict[str, Any]) -> None:
        start = getattr(self._comm, f"{name}_async")
        pending = start(array, stream=self._stream.cuda_stream, **arguments)
        self._pending.append(pending)
        self._gpu.unchecked.append(pending)
