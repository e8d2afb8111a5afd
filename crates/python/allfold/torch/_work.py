"""What a call hands back to torch."""

import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import (
    _allow_inflight_collective_as_graph_input as is_kept_for_graphs,
)
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler
from torch.futures import Future

from .._errors import DeadlineError, Error, InvalidArgumentError
from ._dynamo import uncompiled
from ._errors import Errors
from ._operation import Operation

HAS_FULL_HOLDER = torch.__version__ >= "2.16.0.dev"

# What a future gives. As on Gloo, a call with several lists of outputs gives those lists.
Value = list[Tensor] | list[list[Tensor]]


class _ThisThread(threading.local):
    asked: "list[Work] | None" = None
    """While it is set, `get_future` only puts its work here."""


this_thread = _ThisThread()


def completed(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


_NOTHING = completed([])


@uncompiled
class Work(dist.Work):
    """Calls in flight, or ended."""

    def __init__(
        self, operations: Sequence[Operation], value: Value, errors: Errors | None
    ) -> None:
        super().__init__()
        self.operations, self._value, self._errors = operations, value, errors

    @property
    def results(self) -> list[Tensor]:
        return [it for part in self._value for it in (part if isinstance(part, list) else [part])]

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self is ENDED:
            return True
        # To torch, a timeout of zero is none.
        seconds = timeout.total_seconds() if timeout else 0
        try:
            if profiler._is_profiler_enabled:
                with _RecordFunctionFast("allfold:wait"):
                    self._wait(seconds)
            else:
                self._wait(seconds)
        except Error as error:
            if self._errors:
                self._errors.prepare(error)
            raise
        if not HAS_FULL_HOLDER and is_kept_for_graphs():
            # Nothing else makes torch forget the call.
            for tensor in self.results:
                if not tensor.is_sparse:
                    torch.ops._c10d_functional.wait_tensor(tensor)
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return all(operation.is_done() for operation in self.operations)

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
        self._require_results()
        self.wait()
        return self.results

    def source_rank(self) -> int:
        if len(self.operations) != 1:
            raise InvalidArgumentError("only a receive has a source")
        return self.operations[0].source()

    _source_rank = source_rank

    def get_future(self) -> Future[Any]:
        if this_thread.asked is not None:
            this_thread.asked.append(self)
            return _NOTHING
        self._require_results()
        gate: Future[None] = Future(devices=list({it.device for it in self.results if it.is_cuda}))
        # `set_exception` only fails a future for Python: DDP would take the error for a result.
        # On a GPU the callback's stream waits for the calls, and the future for that stream.
        future = gate.then(lambda _: self.wait() and list(self._value))
        # The gate's callback waits for any others, which as a rule have ended before the last.
        on_host = (it for it in reversed(self.operations) if not it.is_on_stream)
        if last := next((it for it in on_host if not it.is_done()), None):
            last.complete(partial(gate.set_result, None), future)
        else:
            gate.set_result(None)
        return future

    def _require_results(self) -> None:
        if self is ENDED:
            raise InvalidArgumentError("a call without asyncOp keeps no result; read its tensors")

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds if seconds > 0 else None
        try:
            for operation in self.operations:
                operation.wait(deadline)
        except TimeoutError:
            raise DeadlineError(f"the call has not ended after {seconds} s, and goes on") from None


# torch throws away the work of a blocking call, so all share this one.
ENDED = Work((), [], None)
