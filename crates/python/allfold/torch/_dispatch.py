"""The parts of a back end, their lifetime, and which of them runs a call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Self, TypeVar

from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._C._distributed_c10d import (
    _allow_inflight_collective_as_graph_input as is_kept_for_graphs,
)
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler

from .._communicator import Communicator
from .._errors import Error, InvalidArgumentError
from .._gpus import Registration
from .._types import GpuOptions
from ._batch import Batch, raw
from ._captures import refuse_in_capture
from ._devices import Devices
from ._dynamo import uncompiled
from ._errors import Errors, Numbering
from ._host import Host
from ._messages import Messages
from ._monitor import Monitor
from ._operation import Operation
from ._work import ENDED, Value, Work

NAME = "allfold"
DEVICE_TYPES = ("cpu", "cuda")

T = TypeVar("T")


@uncompiled
class Dispatch:
    """`job` is as for `Errors`."""

    # torch 2.14 and 2.15 crash when they look for one of these that a back end leaves out.
    supports_splitting = supports_coalescing = supports_window = False
    supports_reconfigure = supports_time_estimate = _supports_time_estimate = False
    supports_shrinking = True

    def __init__(self, comm: Communicator, gpu_options: GpuOptions, job: Numbering) -> None:
        self.communicator = comm
        self.store: c10d.Store | None = None
        """A store in Python that torch uses for the group. C++ would not keep it alive."""
        self._gpu_options = gpu_options
        self._errors = Errors(comm, job)
        # Pairs are made from this at any time, so it must never gain a GPU.
        self._private = comm.duplicate(name=comm.name, offload="off", algorithm="auto")
        self._host = Host(comm._group, self._errors)
        self._all_reduce_at = comm._group.all_reduce_at
        self._messages = Messages(comm, self._host.queue, self._errors)
        self._devices = Devices(comm, self._private, gpu_options)
        self._monitor = Monitor(self._private)
        self._coalesced: list[Work] | None = None
        self._count = 0

    @property
    def numbering(self) -> Numbering:
        return self._errors.job

    @property
    def has_failed(self) -> bool:
        return self._errors.has_failed

    def shrink(self, excluded: Sequence[int], flags: int = 0, choices: Any = None) -> Self:
        """The back end of the ranks that are left. Without a flag, healthy calls finish first."""
        if not (flags or self.has_failed):
            with suppress(Error):
                self.drain()
            self._monitor.gather_without(excluded, self.communicator.timeout)
        self.fail("it is shrinking the group")
        # Anything but a mapping is meant for another back end.
        options = choices if isinstance(choices, Mapping) else {}
        comm = self.communicator.shrink(without=excluded, **options)
        return type(self)(comm, self._gpu_options, self.numbering)

    def grow(self, newcomers: int, options: Any) -> Self:
        """The back end of the new job. The timeout in `options` is only for the newcomers to come."""
        self.drain()
        comm = self.communicator.grow(newcomers, **options)
        comm.set_timeout(self.communicator.timeout)
        return type(self)(comm, self._gpu_options, None)

    def renumber(self) -> None:
        """Notes that torch's job now has only this group's ranks."""
        self._errors.job = {it: rank for rank, it in enumerate(self.communicator.job_ranks)}

    def drain(self) -> None:
        """Waits for this rank's collectives."""
        self._guarded("drain", [], self._devices.before_barrier, False)
        self._host.finish()

    def register(self, tensor: Tensor) -> Registration:
        if not (tensor.is_cuda and tensor.is_contiguous()):
            raise InvalidArgumentError("only a contiguous CUDA tensor can be registered")
        refuse_in_capture("a registration", "register the tensor before the capture")
        self._host.drain()
        self._devices.flush()
        self._devices.use(tensor.device)
        return self.communicator.register_gpu(raw(tensor))

    def start_coalescing(self) -> None:
        self._coalesced = []
        self._devices.start_coalescing()

    def end_coalescing(self) -> Work:
        works, self._coalesced = self._coalesced or [], None
        self._guarded("coalesced", [], self._devices.end_coalescing)
        operations = dict.fromkeys(operation for work in works for operation in work.operations)
        return Work(list(operations), [it for work in works for it in work.results], self._errors)

    @contextmanager
    def batching(self) -> Iterator[None]:
        """Starts this thread's calls on CUDA tensors together, at the end. Each has its own work."""
        is_outermost = self._devices.start_coalescing()
        try:
            yield
        finally:
            if is_outermost:
                self._guarded("coalesced", [], self._devices.end_coalescing)

    @property
    def options(self) -> Any:
        options = c10d.Backend.Options(NAME, timedelta(seconds=self.communicator.timeout))
        options.global_ranks_in_group = self._errors.global_ranks
        return options

    def set_timeout(self, timeout: timedelta) -> None:
        self.communicator.set_timeout(timeout.total_seconds())
        self._devices.set_timeout(timeout.total_seconds())

    def _get_sequence_number_for_group(self) -> int:
        return self._count

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count from zero."""

    def fail(self, reason: str) -> None:
        """Ends all calls, on all ranks. The group can still be shrunk."""
        self._errors.has_failed = True
        for part in self.communicator, self._private, self._devices:
            part.abort(reason)

    def abort(self) -> None:
        self.fail(reason := "torch aborted its process group")
        self._host.queue.leave(reason)
        self.shutdown()

    def shutdown(self) -> None:
        # No barrier: programs also get here after an error, and on some ranks only.
        self._host.close()
        self._messages.close()
        self._errors.leave(None)
        self._devices.leave(None)
        self.communicator._group.release()
        self._devices.close()
        self._private._group.release()

    def _end(self, name: str, batch: Batch, opts: Any, value: Value) -> Work:
        self._count += 1
        is_async = opts.asyncOp
        operation = self._guarded(name, batch.tensors, self._start, batch, is_async)
        if is_async:
            return self._work(operation, value)
        if operation and self._coalesced is not None:
            # The work of the whole batch covers it. A wait for its own would start it too soon.
            self._work(operation, value)
            return ENDED
        return self._work(operation, value) if is_kept_for_graphs() else ENDED

    def _start(self, batch: Batch, is_async: bool) -> Operation | None:
        is_cuda = batch.tensors[0].is_cuda
        if is_cuda:
            # Only this thread knows its stream.
            self._host.drain()
            if not batch.needs_thread:
                return self._devices.start(batch, is_async)
            refuse_in_capture("a sparse all_reduce, which the host must count", "make it dense")
        if self._coalesced is not None:
            self._devices.flush()
        # DETAIL checks each call as it is made, so a callback's cannot go ahead of any.
        if not is_cuda and is_async and c10d.get_debug_level() != c10d.DebugLevel.DETAIL:
            return self._host.start(batch)
        self._host.run(batch)
        return None

    def _guarded(
        self, name: str, tensors: list[Tensor], call: Callable[..., T], *arguments: Any
    ) -> T:
        """Shows `call` to the profiler, and prepares its error."""
        try:
            if not profiler._is_profiler_enabled:
                return call(*arguments)
            with _RecordFunctionFast(f"{NAME}:{name}", tensors[:1]):
                return call(*arguments)
        except Error as error:
            self._errors.prepare(error)
            raise

    def _work(self, operation: Operation | None, value: Value) -> Work:
        work = Work([operation] if operation else [], value, self._errors)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work
