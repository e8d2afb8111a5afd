"""What a call hands back to torch."""

import threading
import time
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._errors import DeadlineError, Error, InvalidArgumentError
from ._batch import Batch, Message
from ._pairs import GpuMessage


class _ThisThread(threading.local):
    runs_callbacks = False


_this_thread = _ThisThread()


class Work(dist.Work):
    """Calls in flight, or ended."""

    def __init__(self, batches: Sequence[Batch], results: list[Tensor]) -> None:
        super().__init__()
        self._batches = batches
        self._results = results

    def wait(self, timeout: timedelta | None = None) -> bool:
        # To torch, a timeout of zero is none.
        seconds = timeout.total_seconds() if timeout else 0
        deadline = time.monotonic() + seconds if seconds > 0 else None
        try:
            for batch in self._batches:
                batch.wait(deadline)
        except TimeoutError:
            raise DeadlineError(f"the call has not ended after {seconds} s, and goes on") from None
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if not all(batch.is_done() for batch in self._batches):
            return False
        for batch in self._batches:
            batch.settle()
        return True

    def exception(self) -> Error | None:
        try:
            if self.is_completed():
                self.wait()
        except Error as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def source_rank(self) -> int:
        message = self._batches[0] if self._batches else None
        if not isinstance(message, Message | GpuMessage):
            raise InvalidArgumentError("only a receive has a source")
        return message.source()

    _source_rank = source_rank

    def get_future(self) -> Future[list[Tensor]]:
        gate: Future[None] = Future(devices=[gpu for each in self._batches for gpu in each.gpus])
        # `set_exception` only fails a future for Python: DDP would take the error for a result.
        # On a GPU the callback's stream waits for the calls, and the future for that stream.
        future = gate.then(lambda _: self.result())
        if _this_thread.runs_callbacks:
            # One thread runs all callbacks, and this one may be about to wait for the future.
            gate.set_result(None)
        else:
            self._open_when_ready(gate, 0)
        return future

    def _open_when_ready(self, gate: Future[None], index: int) -> None:
        if index < len(self._batches):
            self._batches[index].when_ready(lambda: self._open_when_ready(gate, index + 1))
            return
        before, _this_thread.runs_callbacks = _this_thread.runs_callbacks, True
        try:
            gate.set_result(None)
        finally:
            _this_thread.runs_callbacks = before
