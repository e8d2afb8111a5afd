"""Gives `dist.barrier` of torch 2.11 the `timeout` that later versions have, for allfold's groups."""

import functools
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import BarrierOptions

from ._dynamo import uncompiled


@functools.cache
def add_for(kind: type[dist.ProcessGroup]) -> None:
    untimed: Any = dist.barrier

    @uncompiled
    @functools.wraps(untimed)
    def barrier(
        group: Any = None,
        async_op: bool = False,
        device_ids: list[int] | None = None,
        timeout: timedelta | None = None,
    ) -> Any:
        if timeout is None or group == dist.GroupMember.NON_GROUP_MEMBER:
            return untimed(group, async_op, device_ids)
        chosen = group or dist.group.WORLD
        if not isinstance(chosen, kind):
            return untimed(group, async_op, device_ids, timeout=timeout)
        opts = BarrierOptions()
        opts.asyncOp, opts.timeout = async_op, timeout
        work = chosen.barrier(opts)
        return work if async_op else None

    dist.barrier = barrier
