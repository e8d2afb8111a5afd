"""Going on with other ranks: a new communicator takes the place of a group's.

torch makes the new group itself, as at the start, around a back end that is ready.
"""

import sys
import warnings
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, Unpack, cast

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .._errors import InvalidArgumentError
from .._types import GroupOptions, JobOptions
from ._calls import Calls
from ._creation import adopting, backend_of, ours
from ._meeting import meeting_place
from ._reconfigure import DefaultGroup
from ._stores import store_for

_torch: Any = dist.distributed_c10d


def shrink(*, without: Iterable[int] = (), **options: Unpack[GroupOptions]) -> dist.ProcessGroup:
    """After a failure, replaces the default group with one of the survivors. All of them call it.

    They keep their order, and are numbered from 0. The ranks in `without` are left out too, and are
    not waited for. All other groups are destroyed.
    """
    old, without = ours(None), list(without)
    if not all(0 <= rank < old.communicator.size for rank in without):
        raise InvalidArgumentError(f"`without` must list ranks of the group, not {without}")
    _fail_all_groups()
    return _replace_default(old.shrink(without, choices=options))


def grow(newcomers: int, **options: Unpack[JobOptions]) -> dist.ProcessGroup:
    """Replaces the default group with one that has this many further ranks. All ranks call it.

    A newcomer calls `init_process_group` with ALLFOLD_NEWCOMER=1. All other groups are destroyed. If
    no newcomer comes within `timeout` seconds, this raises, and all groups stay as they were.
    """
    old = ours(None)
    with meeting_place(options) as place:
        backend = old.grow(newcomers, place)
    return _replace_default(backend)


def _all_backends() -> list[Calls]:
    return list(filter(None, map(backend_of, _torch._world.pg_map)))


def _fail_all_groups() -> None:
    """A rank that waits for this one in any group must come to the shrink too."""
    for backend in _all_backends():
        backend.fail("it is shrinking torch's default group")


def _replace_default(backend: Calls) -> dist.ProcessGroup:
    old, comm = _torch._get_default_group(), backend.communicator
    name, _ = _torch._world.pg_map[old]
    backend.renumber()
    backend.store = store_for(comm)
    # Calls that wait for a lost rank must not hold this up, in any back end.
    _torch._abort_process_group()
    # torch would put one more label before each line of a traceback.
    hook = sys.excepthook
    with adopting(backend):
        dist.init_process_group(
            name,
            timeout=timedelta(seconds=comm.timeout),
            world_size=comm.size,
            rank=comm.rank,
            # The prefix is the one that torch gives a newcomer's.
            store=c10d.PrefixStore("default_pg", backend.store),
            pg_options=old.job_options if isinstance(old, DefaultGroup) else None,
            device_id=old.bound_device_id,
        )
    sys.excepthook = hook
    return cast(dist.ProcessGroup, dist.group.WORLD)


def _replace_subgroup(old: dist.ProcessGroup, backend: Calls) -> dist.ProcessGroup:
    comm, ranks = backend.communicator, backend.options.global_ranks_in_group
    # torch's own names come from a count, which only ranks outside the group would not raise.
    name, description = f"{old.group_name}:shrunk", old.group_desc
    backend_name, store = _torch._world.pg_map[old]
    _torch._abort_process_group(old)
    with adopting(backend):
        group, _ = _torch._new_process_group_helper(
            *(comm.size, comm.rank, ranks, backend_name, store, name),
            timeout=timedelta(seconds=comm.timeout),
            device_id=old.bound_device_id,
            group_desc=description,
        )
    _torch._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return cast(dist.ProcessGroup, group)


class _Shrinking:
    """What `dist.shrink_group` takes for the back end. Its result is the finished group."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def shrink(self, excluded: list[int], flags: int, choices: Any) -> dist.ProcessGroup:
        old, is_default = ours(self._group), self._group == dist.group.WORLD
        if is_default and (flags or any(it.has_failed for it in _all_backends())):
            _fail_all_groups()
        backend = old.shrink(excluded, flags, choices)
        kept, ranks = set(backend.communicator.job_ranks), enumerate(old.communicator.job_ranks)
        further = [rank for rank, in_job in ranks if in_job not in kept and rank not in excluded]
        group = _replace_default(backend) if is_default else _replace_subgroup(self._group, backend)
        if further:
            message = f"allfold: shrink_group has also left out ranks {further}, which were lost"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return group


def serve_shrink_group() -> None:
    """torch checks the arguments, and allfold does the rest for its groups.

    torch's own last step needs the old store, whose host may be the lost rank. It also serves only one
    type of device, takes no back end in Python before 2.14, and misnumbers the ranks that are left.
    """
    find_backend = _torch._validate_shrink_backend_requirements
    finish = _torch._finalize_shrunk_group

    def find_either(info: dict[str, Any]) -> Any:
        group = info["process_group"]
        return _Shrinking(group) if backend_of(group) else find_backend(info)

    def finish_either(info: Any, excluded: Any, made: Any, *rest: Any) -> Any:
        is_finished = isinstance(made, dist.ProcessGroup)
        return made if is_finished else finish(info, excluded, made, *rest)

    _torch._validate_shrink_backend_requirements = find_either
    _torch._finalize_shrunk_group = finish_either
