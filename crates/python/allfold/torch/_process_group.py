"""The back end as torch takes it before 2.14: as a whole process group.

Nothing of torch's stands between the caller and this, so it does what torch's own group would: it
takes the short forms of calls, and hands their work to C++.
"""

import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._C import _get_tracing_state as _jit_trace
from torch._C import _len_torch_dispatch_stack as _modes
from torch._subclasses import FakeTensor

from .._errors import UnavailableError
from ._calls import Calls, Tensors
from ._dispatch import DEVICE_TYPES, NAME
from ._dynamo import uncompiled
from ._work import ENDED, Work

_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}


class InnerBackend(Calls):
    """What the group gives as its back end for every device."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # torch changes the timeout only of a back end that it knows.
        return getattr(c10d, "ProcessGroupGloo", InnerBackend)

    def name(self) -> str:
        return NAME

    def rank(self) -> int:
        return self.communicator.rank

    def size(self) -> int:
        return self.communicator.size

    _get_backend_name = name
    _set_default_timeout = Calls.set_timeout


class _Holding(dist.ProcessGroup):
    """Puts a work into the holder that C++ makes for the work of any call.

    Without one, a work that only C++ still has is collected, and a wait for it never ends.
    """

    def __init__(self) -> None:
        super().__init__(0, 1)  # type: ignore
        self._this_thread = threading.local()
        self._options = c10d.BarrierOptions()

    def hold(self, work: Work) -> c10d.Work:
        self._this_thread.work = work
        holder: c10d.Work = dist.ProcessGroup.barrier(self, self._options)
        if c10d._allow_inflight_collective_as_graph_input():
            for tensor in work.results:
                c10d._register_work(tensor, holder)
        return holder

    def barrier(self, opts: Any) -> Any:  # type: ignore[override]
        return vars(self._this_thread).pop("work")


_hold = _Holding().hold


def _long_form(
    given: tuple[Any, ...], keywords: dict[str, Any], kind: type, count: int, fields: list[str]
) -> list[Any]:
    """`count` arguments that have the data, and then options of `kind`."""
    named = {key: keywords.pop(key) for key in ["opts", *fields] if key in keywords}
    # In all calls, outputs come before inputs, and tensors before their split sizes.
    data = sorted(keywords, key=lambda key: ("split" in key, key.startswith("input")))
    arguments, rest = [*given[:count], *(keywords[key] for key in data)], given[count:]
    if len(arguments) != count or len(rest) > max(len(fields), 1):
        raise TypeError("these are not the arguments of any form of this call")
    if "opts" in named or (rest and isinstance(rest[0], kind)):
        return [*arguments, named.get("opts") or rest[0]]
    opts = kind()
    for key, value in [*zip(fields, rest), *named.items()]:
        if value is not None:
            setattr(opts, _FIELDS[key], value)
    return [*arguments, opts]


def _call(method: Any, kind: type, count: int, short: str = "", has_lists: bool = False) -> Any:
    """`short` names what its short form takes in place of options."""

    def call(self: "ProcessGroup", *arguments: Any, **keywords: Any) -> c10d.Work:
        if keywords or len(arguments) != count + 1 or type(arguments[count]) is not kind:
            *data, opts = _long_form(arguments, keywords, kind, count, short.split())
            is_bare = has_lists and any(isinstance(it, Tensor) for it in data)
            arguments = (*([it] if is_bare else it for it in data), opts)
        return self._serve(method, *arguments)

    return call


@uncompiled
class ProcessGroup(dist.ProcessGroup):
    group_name: Any = ""
    group_desc: Any = ""

    def __init__(self, backend: InnerBackend, store: c10d.Store) -> None:
        # Only the constructor without a store can be subclassed.
        super().__init__(backend.rank(), backend.size())  # type: ignore
        self._backend, self._store = backend, store

    def allreduce(self, tensors: Any = None, opts: Any = None, /, *more: Any, **named: Any) -> Any:
        # Every tenth of a microsecond shows in this call.
        is_usual = type(opts) is c10d.AllreduceOptions and type(tensors) is list
        is_usual = (
            is_usual and len(tensors) == 1 and not (more or named or _modes() or _jit_trace())
        )
        if is_usual and self._backend.try_allreduce(tensors[0], opts):
            return ENDED
        return self._allreduce(*(it for it in (tensors, opts) if it is not None), *more, **named)

    _allreduce = _call(Calls.allreduce, c10d.AllreduceOptions, 1, "op timeout", True)
    broadcast = _call(Calls.broadcast, c10d.BroadcastOptions, 1, "root timeout", True)
    reduce = _call(Calls.reduce, c10d.ReduceOptions, 1, "root op timeout", True)
    allgather = _call(Calls.allgather, c10d.AllgatherOptions, 2, "timeout", True)
    gather = _call(Calls.gather, c10d.GatherOptions, 2, "root timeout", True)
    scatter = _call(Calls.scatter, c10d.ScatterOptions, 2, "root timeout", True)
    reduce_scatter = _call(Calls.reduce_scatter, c10d.ReduceScatterOptions, 2, "op timeout", True)
    alltoall = _call(Calls.alltoall, c10d.AllToAllOptions, 2)
    barrier = _call(Calls.barrier, c10d.BarrierOptions, 0, "timeout")
    allreduce_coalesced = _call(Calls.allreduce_coalesced, c10d.AllreduceCoalescedOptions, 1)
    allgather_coalesced = _call(Calls.allgather_coalesced, c10d.AllgatherOptions, 2)
    all_gather_single = _allgather_base = _call(Calls.all_gather_single, c10d.AllgatherOptions, 2)
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _call(
        Calls.all_gather_single_coalesced, c10d.AllgatherOptions, 2
    )
    reduce_scatter_single = _reduce_scatter_base = _call(
        Calls.reduce_scatter_single, c10d.ReduceScatterOptions, 2
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _call(
        Calls.reduce_scatter_single_coalesced, c10d.ReduceScatterOptions, 2
    )
    all_to_all_single = alltoall_base = _call(
        Calls.all_to_all_single, c10d.AllToAllOptions, 4, "timeout"
    )

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> c10d.Work:
        return self._serve(Calls.send, tensors, dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> c10d.Work:
        return self._serve(Calls.recv, tensors, srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> c10d.Work:
        return self._serve(Calls.recv_anysource, tensors, tag)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        opts = _long_form((timeout,), {}, c10d.BarrierOptions, 0, ["timeout"])[0]
        self._backend.monitored_barrier(opts, wait_all_ranks)

    def _start_coalescing(self, device: torch.device) -> None:
        self._backend.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> c10d.Work:
        return _hold(self._backend.end_coalescing())

    def _get_sequence_number_for_group(self) -> int:
        return self._backend._get_sequence_number_for_group()

    def _set_sequence_number_for_group(self) -> None:
        self._backend._set_sequence_number_for_group()

    def set_timeout(self, timeout: timedelta) -> None:
        self._backend.set_timeout(timeout)

    def abort(self) -> None:
        self._backend.abort()

    def shutdown(self) -> None:
        self._backend.shutdown()

    def _serve(self, method: Any, *arguments: Any) -> c10d.Work:
        tracer = torch._C._TorchDispatchModeKey.PROXY
        if _jit_trace() or (_modes() and torch._C._get_dispatch_mode(tracer)):
            raise UnavailableError(
                "a trace would leave this call out: before torch 2.14, only torch.compile and the "
                "functional collectives can record allfold's calls"
            )
        first = outputs = arguments[0]
        while isinstance(first, list | tuple) and first:
            first = first[0]
        if isinstance(first, Tensor) and (first.is_meta or isinstance(first, FakeTensor)):
            # It has a shape and no values, so there is nothing to do.
            return _hold(Work([], [first] if first is outputs else outputs, None))
        work = method(self._backend, *arguments)
        return work if work is ENDED else _hold(work)

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(name) for name in DEVICE_TYPES]

    def _get_backend(self, device: torch.device) -> Any:
        return self._backend

    def get_group_store(self) -> c10d.Store:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> Any:
        return self.group_name

    def setGroupName(self, name: str) -> None:
        self.group_name = name

    def getGroupDesc(self) -> Any:
        return self.group_desc

    def setGroupDesc(self, description: str) -> None:
        self.group_desc = description
