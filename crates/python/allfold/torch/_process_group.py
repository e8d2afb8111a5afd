"""The back end as torch takes it before 2.16: as a whole process group.

Nothing of torch's stands between the caller and this, so it fills in the options that are left
out, answers to the older names of calls, and is its own back end for every device.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed.distributed_c10d import _world

from .._communicator import Communicator
from .._types import GpuOptions
from ._calls import DEVICE_TYPES, Calls
from ._work import Work


def _options(kind: type, given: Any, **fields: Any) -> Any:
    if isinstance(given, kind):
        return given
    opts = kind()
    for name, value in fields.items():
        if value is not None:
            setattr(opts, name, value)
    return opts


def _optional(method: Callable[..., Work], kind: type) -> Any:
    """`method`, whose last argument is options of `kind` that may be left out."""

    def call(self: Calls, *arguments: Any, opts: Any = None) -> Work:
        if arguments and isinstance(arguments[-1], kind):
            return method(self, *arguments)
        return method(self, *arguments, opts or kind())

    return call


def _listed(tensors: Any) -> Any:
    return [tensors] if isinstance(tensors, Tensor) else tensors


class ProcessGroup(Calls, dist.ProcessGroup):
    supports_splitting = False
    supports_coalescing = False

    def __init__(
        self, communicator: Communicator, store: c10d.Store, gpu_options: GpuOptions
    ) -> None:
        # Only the constructor without a store can be subclassed.
        dist.ProcessGroup.__init__(self, communicator.rank, communicator.size)  # type: ignore
        Calls.__init__(self, communicator, gpu_options)
        self._store = store
        self._name = self._description = ""

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:  # type: ignore
        opts = _options(c10d.AllreduceOptions, opts, reduceOp=op if opts is None else opts)
        return Calls.allreduce(self, _listed(tensors), opts)

    def broadcast(self, tensors: Any, opts: Any = None, root: Any = None) -> Work:  # type: ignore
        opts = _options(c10d.BroadcastOptions, opts, rootRank=root if opts is None else opts)
        return Calls.broadcast(self, _listed(tensors), opts)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        if isinstance(inputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        return Calls.allgather(self, outputs, inputs, opts or c10d.AllgatherOptions())

    allreduce_coalesced = _optional(Calls.allreduce_coalesced, c10d.AllreduceCoalescedOptions)
    reduce = _optional(Calls.reduce, c10d.ReduceOptions)
    allgather_coalesced = _optional(Calls.allgather_coalesced, c10d.AllgatherOptions)
    all_gather_single = _allgather_base = _optional(Calls.all_gather_single, c10d.AllgatherOptions)
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _optional(
        Calls.all_gather_single_coalesced, c10d.AllgatherOptions
    )
    gather = _optional(Calls.gather, c10d.GatherOptions)
    gather_single = _optional(Calls.gather_single, c10d.GatherOptions)
    scatter = _optional(Calls.scatter, c10d.ScatterOptions)
    reduce_scatter = _optional(Calls.reduce_scatter, c10d.ReduceScatterOptions)
    reduce_scatter_single = _reduce_scatter_base = _optional(
        Calls.reduce_scatter_single, c10d.ReduceScatterOptions
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _optional(
        Calls.reduce_scatter_single_coalesced, c10d.ReduceScatterOptions
    )
    alltoall = _optional(Calls.alltoall, c10d.AllToAllOptions)
    all_to_all_single = alltoall_base = _optional(Calls.all_to_all_single, c10d.AllToAllOptions)
    barrier = _optional(Calls.barrier, c10d.BarrierOptions)
    _start_coalescing = Calls.start_coalescing
    _end_coalescing = Calls.end_coalescing

    @property
    def _device_types(self) -> list[torch.device]:
        # If a new group has devices, torch 2.15 attaches a recorder that needs a back end in C++.
        is_made = self in _world.pg_map
        return [torch.device(name) for name in DEVICE_TYPES] if is_made else []

    def _get_backend(self, device: torch.device) -> Any:
        return self

    get_backend = _get_backend

    def get_group_store(self) -> c10d.Store:
        return self._store

    def getGroupName(self) -> Any:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> Any:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)
