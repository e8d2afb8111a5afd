"""Lets `init_process_group` take a newcomer into a running job.

torch's rendezvous would wait for a job's first ranks, and would fix this process's rank and the size
before anyone knows them. So a newcomer joins in its place.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .._communicator import init
from ._creation import adopting, is_newcomer, new_backend, split_options
from ._dispatch import NAME
from ._meeting import meeting_place
from ._stores import store_for

Outcome = Iterator[tuple[c10d.Store, int, int]]


def serve_rendezvous() -> None:
    module: Any = dist.distributed_c10d
    torchs_own = module.rendezvous

    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **keywords: Any) -> Any:
        asked = sys._getframe(1).f_locals
        options, for_gpus = split_options(asked.get("pg_options"))
        backends = [it.split(":")[-1] for it in str(asked.get("backend")).lower().split(",")]
        if NAME not in backends or not is_newcomer(options):
            return torchs_own(url, rank, world_size, **keywords)
        if asked.get("enable_reconfigure"):
            # Its ranks come from `_reconfigure`.
            return iter([(c10d.HashStore(), 0, 1)])
        told = {"rank": rank, "size": world_size} if min(rank, world_size) >= 0 else {}
        seconds = keywords["timeout"].total_seconds()
        defaults = {"name": "default_pg", "job_id": "torch", "timeout": seconds}
        with meeting_place(defaults | told | options | {"newcomer": True}) as place:
            backend = new_backend(init(**place), for_gpus, None)
        return _outcome(backend)

    module.rendezvous = rendezvous


def _outcome(backend: Any) -> Outcome:
    comm = backend.communicator
    backend.store = store_for(comm)
    with adopting(backend):
        yield backend.store, comm.rank, comm.size
