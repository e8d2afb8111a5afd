"""torch's `_reconfigure`, from 2.14: any processes make a new job, in their default groups' place.

A process's handle is the address of a store that it hosts. The job meets in that of its rank 0.
"""

import os
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .._communicator import Communicator, init
from .._errors import InvalidArgumentError, UnavailableError
from .._torch_store import rendezvous_in
from ._backend import Backend, NamedGroup
from ._stores import Address, LazyStore, own_address
from ._work import Work


def unconfigured(options: Any) -> Communicator:
    """For a group that has no ranks until it is reconfigured. All its calls fail."""
    comm = init(**options | {"rank": 0, "size": 1, "newcomer": False})
    comm.abort("a group that is made with enable_reconfigure has no ranks until _reconfigure")
    return comm


class DefaultGroup(NamedGroup):
    """`job_options` are those of the jobs that it may start."""

    def __init__(self, backend: Backend, asked: Any, job_options: Any) -> None:
        super().__init__(backend, asked)
        self._backend, self.job_options = backend, job_options
        self._timeout: timedelta = asked.timeout
        self._used: set[int] = set()
        # The wrapper of DETAIL would keep a Gloo group of the old ranks.
        backend.supports_reconfigure = c10d.get_debug_level() != c10d.DebugLevel.DETAIL
        # A group that its back end kept alive would never be collected, and would keep its store.
        group: Any = weakref.ref(self)
        vars(backend).update(
            get_reconfigure_handle=lambda: group().get_reconfigure_handle(),
            reconfigure=lambda opts: group().reconfigure(opts),
        )

    def get_reconfigure_handle(self) -> str:
        host, port = own_address()
        return f"{host} {port} {os.getpid()}"

    def reconfigure(self, opts: Any) -> Work:
        handles = self._check(opts)
        timeout = opts.timeout or self._timeout
        host, port, _ = handles[0].split(" ")
        store = LazyStore(Address(host, int(port)), f"reconfigure {opts.uuid}", timeout)
        place = rendezvous_in(store, handles.index(self.get_reconfigure_handle()), len(handles))
        self._used.add(opts.uuid)
        # Peers may be waiting for this rank in the old group. In a healthy one they finish by themselves.
        if self._backend.has_failed:
            self._backend.fail("it is being reconfigured")
        comm = init(
            **self.job_options | place | {"timeout": timeout.total_seconds(), "newcomer": False}
        )
        comm.set_timeout(self._timeout.total_seconds())
        self._take(comm, store)
        return Work([], [], None)

    def _check(self, opts: Any) -> list[str]:
        """Gives the handles in the order of the ranks."""
        if not self._backend.supports_reconfigure:
            raise UnavailableError("TORCH_DISTRIBUTED_DEBUG=DETAIL rules out reconfiguring")
        handles = sorted(opts.handles) if isinstance(opts.handles, set) else list(opts.handles)
        if self.get_reconfigure_handle() not in handles or len(set(handles)) < len(handles):
            raise InvalidArgumentError("the handles must include this process's, and none twice")
        for handle in handles:
            if len(words := handle.split(" ")) != 3 or not words[1].isdecimal():
                raise InvalidArgumentError(f"{handle!r} is no handle of allfold's")
        if opts.uuid in self._used:
            raise InvalidArgumentError(f"the uuid {opts.uuid} was already used; give a new one")
        return handles

    def _take(self, comm: Communicator, store: LazyStore) -> None:
        module: Any = dist.distributed_c10d
        world = module._world
        # Their ranks have other numbers now, or are gone.
        for group in [it for it in world.pg_map if it is not self]:
            module._abort_process_group(group)
        self._backend.restart_on(comm)
        self._backend.store = store
        self.__class__ = _Reconfigured
        module._update_default_pg(self)
        world.pg_map[self] = world.pg_map[self][0], store
        world.pg_group_ranks[self] = {rank: rank for rank in range(comm.size)}
        # Later groups are named by this count, on which old and new ranks must agree.
        world.group_count = 1


class _Reconfigured(DefaultGroup):
    """C++ keeps the first rank and size. Asking Python is slower, so only this class does."""

    def getRank(self) -> int:
        return self._backend.communicator.rank

    def getSize(self) -> int:
        return self._backend.communicator.size

    def get_group_store(self) -> Any:
        return self._backend.store
