"""The back end as torch 2.14 and later take it: as one part of torch's own process group."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from .._communicator import Communicator
from .._errors import UnavailableError
from .._types import GpuOptions
from ._calls import Calls, Tensors
from ._dispatch import DEVICE_TYPES, NAME
from ._dynamo import uncompiled
from ._errors import Numbering
from ._work import ENDED, Work

# The wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL keeps only a back end's part in C++ alive.
_open: "set[Backend]" = set()


def backends_of(group: dist.ProcessGroup) -> list[Any]:
    """One for each type of device, without the wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL."""
    wrapped = map(group._get_backend, group._device_types)
    return [getattr(it, "wrapped_pg", it) for it in wrapped]


@uncompiled
class Backend(Calls, c10d.Backend):
    supports_splitting = True

    def __init__(self, comm: Communicator, gpu_options: GpuOptions, job: Numbering) -> None:
        c10d.Backend.__init__(self, comm.rank, comm.size)
        Calls.__init__(self, comm, gpu_options, job)
        self._name = NAME
        self._recorder: Any = None
        self._last_split: tuple[str, Backend] | None = None
        _open.add(self)

    def getBackendName(self) -> str:
        return self._name

    def rank(self) -> int:
        return self.communicator.rank

    def size(self) -> int:
        return self.communicator.size

    def restart_on(self, comm: Communicator) -> None:
        """Serves another job from now on. A group in C++ cannot be given another back end."""
        recorder, self._recorder = self._recorder, None
        self.abort()
        Calls.__init__(self, comm, self._gpu_options, None)
        self._recorder = recorder
        _open.add(self)

    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        is_usual = len(tensors) == 1 and not c10d._allow_inflight_collective_as_graph_input()
        if is_usual and self.try_allreduce(tensors[0], opts):
            return ENDED
        return super().allreduce(tensors, opts)

    def split(self, store: c10d.Store, ranks: list[int], opts: Any) -> "Backend | None":
        if self.communicator.rank not in ranks:
            if torch.__version__ < "2.16.0.dev":
                raise UnavailableError("before torch 2.16, a split must give each rank a group")
            return None
        # torch asks once for each type of device.
        if not self._last_split or self._last_split[0] != opts.group_name:
            # Before torch 2.16, the options do not show the description.
            described = getattr(opts, "group_desc", sys._getframe(1).f_locals.get("group_desc"))
            name = described or opts.group_name
            comm = self.communicator.subset(ranks, name=name, timeout=opts._timeout.total_seconds())
            self._last_split = opts.group_name, Backend(comm, self._gpu_options, self.numbering)
        return self._last_split[1]

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Ranks outside a new group take no part in making it."""

    def eager_connect_single_device(self, device: torch.device | None) -> None:
        """The links are there already."""

    def supports_tensor_alloc(self, device_index: Any) -> bool:
        """DDP asks if DDP_DISABLE_COMM_MEM is 0. Only torch 2.16 can then pass the type."""
        return bool(device_index < 0) and torch.__version__ >= "2.16.0.dev"

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Memory that this host's ranks can map, so that calls copy nothing."""
        if size and device.type == "cpu":
            return torch.frombuffer(self.communicator.allocate(size * dtype.itemsize), dtype=dtype)
        return torch.empty(size, dtype=dtype, device=device)

    def record_by_default(self, group: dist.ProcessGroup) -> None:
        # The hook picks its recorder by the name that it is told now.
        self._name = "gloo"
        try:
            self._recorder = c10d.FlightRecorderHook.attach(group)  # type: ignore[attr-defined]
        finally:
            self._name = NAME

    def shutdown(self) -> None:
        super().shutdown()
        if self._recorder:
            self._recorder.remove()
        self._recorder = self._last_split = None
        _open.discard(self)


class NamedGroup(c10d.ProcessGroup):
    """torch's own group, except that it does not call its back end "custom".

    torch takes a whole group as it is, so this does what it would have done with `backend` alone.
    """

    # C++ looks for these at each call, and stops only once it has found a method of its own.
    getRank = getSize = getGroupName = getGroupDesc = c10d.ProcessGroup.rank

    def __init__(self, backend: Backend, asked: Any) -> None:
        unnamed, rank, size = asked.process_group, asked.group_rank, asked.group_size
        super().__init__(unnamed.get_group_store(), rank, size)
        self.bound_device_id = unnamed.bound_device_id
        served: Any = backend
        if c10d.get_debug_level() == c10d.DebugLevel.DETAIL and dist.is_gloo_available():
            wrap = dist.distributed_c10d._create_process_group_wrapper
            served = wrap(backend, asked.group_id, asked.store, rank, size, asked.timeout)
        self._set_default_backend(self.BackendType.CUSTOM)
        for name in DEVICE_TYPES:
            self._register_backend(torch.device(name), self.BackendType.CUSTOM, served)

    @uncompiled
    def getBackendName(self) -> str:
        return NAME
