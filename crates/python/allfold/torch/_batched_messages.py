"""Has `batch_isend_irecv` start its messages as one batch, for allfold's groups.

Before 2.16, torch makes them one by one in any group that is written in Python. Where it does batch
them, it gives one work for all, and programs that were written for Gloo count on one for each.
"""

import functools
import sys
from typing import Any

import torch
import torch.distributed as dist

from ._calls import Calls
from ._creation import backend_of


def _backend_for(ops: Any) -> Calls | None:
    # torch itself refuses any other list.
    if not (isinstance(ops, list) and ops and isinstance(ops[0], dist.P2POp)):
        return None
    group = ops[0].group or dist.group.WORLD
    return backend_of(group) if isinstance(group, dist.ProcessGroup) else None


def serve_batch_isend_irecv() -> None:
    one_by_one = dist.batch_isend_irecv

    @functools.wraps(one_by_one)
    def batch_isend_irecv(p2p_op_list: Any) -> Any:
        backend = None if torch.compiler.is_compiling() else _backend_for(p2p_op_list)
        if backend is None:
            return one_by_one(p2p_op_list)
        with backend.batching():
            return one_by_one(p2p_op_list)

    dist.batch_isend_irecv = dist.distributed_c10d.batch_isend_irecv = batch_isend_irecv
    # From 2.13, Dynamo knows the function by this table.
    functional = sys.modules.get("torch.distributed._functional_collectives")
    remaps = getattr(functional, "traceable_collective_remaps", {})
    if one_by_one in remaps:
        remaps[batch_isend_irecv] = remaps[one_by_one]
