"""The back end as torch 2.16 and later take it: as one part of torch's own process group."""

from datetime import timedelta
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from .._communicator import Communicator
from .._types import GpuOptions
from ._calls import DEVICE_TYPES, NAME, Calls


class Backend(Calls, c10d.Backend):
    supports_splitting = True

    def __init__(
        self, communicator: Communicator, timeout: timedelta, gpu_options: GpuOptions
    ) -> None:
        c10d.Backend.__init__(self, communicator.rank, communicator.size)
        Calls.__init__(self, communicator, gpu_options)
        self._timeout = timeout

    @property
    def options(self) -> c10d.Backend.Options:
        return c10d.Backend.Options(NAME, self._timeout)

    def split(self, store: c10d.Store, ranks: list[int], opts: Any) -> "Backend | None":
        if self.communicator.rank not in ranks:
            return None
        seconds = opts._timeout.total_seconds()
        subset = self.communicator.subset(ranks, name=opts.group_name, timeout=seconds)
        return Backend(subset, opts._timeout, self._gpu_options)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Ranks outside a new group take no part in making it."""

    def eager_connect_single_device(self, device: torch.device | None) -> None:
        """The links are there already."""

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        # Only a group's own deadline finds out who is missing.
        self.communicator.duplicate(timeout=opts.timeout.total_seconds()).close()


class NamedGroup(c10d.ProcessGroup):
    """Takes the place of the empty group `unnamed`, which would call its back end "custom"."""

    def __init__(self, backend: Backend, unnamed: c10d.ProcessGroup) -> None:
        super().__init__(unnamed.get_group_store(), backend.rank(), backend.size())
        self.bound_device_id = unnamed.bound_device_id
        self._set_default_backend(self.BackendType.CUSTOM)
        for name in DEVICE_TYPES:
            self._register_backend(torch.device(name), self.BackendType.CUSTOM, backend)

    def getBackendName(self) -> str:
        return NAME
