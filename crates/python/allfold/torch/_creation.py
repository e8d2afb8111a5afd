"""Making the back end of a new process group."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from .._communicator import Communicator, init
from .._errors import InvalidArgumentError, UnavailableError
from .._torch_store import rendezvous_in
from .._types import GpuOptions
from . import _graphs, _half_hook, _holders, _recorder, _timed_barrier
from ._backend import Backend, NamedGroup, backends_of
from ._calls import Calls
from ._dispatch import NAME
from ._errors import Numbering
from ._process_group import InnerBackend, ProcessGroup
from ._reconfigure import DefaultGroup, unconfigured

_TAKES_BACKEND = torch.__version__ >= "2.14.0.dev"
_YES = "1", "true", "on", "yes"

# What the next group gets, in place of a new back end. torch makes one group at a time.
_ready: list[Any] = []
_has_made_a_group = False


def backend_of(group: dist.ProcessGroup) -> Calls | None:
    return next((it for it in backends_of(group) if isinstance(it, Calls)), None)


def ours(group: Any) -> Calls:
    """The back end of a group that a user has named."""
    if group is None and (group := dist.group.WORLD) is None:
        raise InvalidArgumentError("there is no default group; call init_process_group first")
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise InvalidArgumentError("this rank is not in the group")
    if not isinstance(group, dist.ProcessGroup) or (backend := backend_of(group)) is None:
        raise InvalidArgumentError(f'the group does not have the back end "{NAME}"')
    return backend


@contextmanager
def adopting(backend: Calls) -> Iterator[None]:
    """Gives `backend` to the group that torch makes meanwhile."""
    _ready[:] = [backend]
    try:
        yield
    finally:
        _ready.clear()


def split_options(choices: Any) -> tuple[Any, GpuOptions]:
    """The `pg_options` for a communicator, and those for its GPUs."""
    # Anything but a mapping is meant for another back end.
    options = dict(choices) if isinstance(choices, Mapping) else {}
    for_gpus: Any = {key: options.pop(key) for key in GpuOptions.__annotations__ if key in options}
    return options, for_gpus


def is_newcomer(options: Any) -> bool:
    """The variable stays set, but a later default group is one that all ranks start together."""
    by_default = os.environ.get("ALLFOLD_NEWCOMER", "").lower() in _YES and not _has_made_a_group
    return by_default if options.get("newcomer") is None else bool(options["newcomer"])


def new_backend(comm: Communicator, for_gpus: GpuOptions, job: Numbering) -> Calls:
    return (Backend if _TAKES_BACKEND else InnerBackend)(comm, for_gpus, job)


def create(group: Any, choices: Any) -> Backend | dist.ProcessGroup:
    global _has_made_a_group
    # Not every torch tells a back end of the group's description, or of its other back ends.
    asked = sys._getframe(1).f_locals
    backends, description = str(asked.get("backend")).lower(), asked.get("group_desc")
    is_alone = all(part.split(":")[-1] == NAME for part in backends.split(","))
    if not (is_alone or _TAKES_BACKEND):
        raise UnavailableError(
            f"sharing a group, as in {backends!r}, needs torch 2.14, and this is "
            f'{torch.__version__}. Use "{NAME}" alone, and new_group(backend=...) for the other '
            "back end."
        )
    options, for_gpus = split_options(choices)
    name = group.group_id if description in (None, "", "undefined") else description
    options = {"name": name, "timeout": group.timeout.total_seconds()} | options

    ranks: list[int] = group.global_ranks_in_group
    backend: Any
    if _ready:
        backend = _ready.pop()
    elif ranks and dist.group.WORLD and (world := backend_of(dist.group.WORLD)):
        backend = new_backend(
            world.communicator.subset(ranks, **options), for_gpus, world.numbering
        )
    elif is_alone and not ranks and getattr(group, "enable_reconfigure", False):
        backend = new_backend(unconfigured(options), for_gpus, None)
    elif not ranks and is_newcomer(options):
        raise InvalidArgumentError(
            "a newcomer must import allfold.torch before init_process_group, and give that no store, "
            "since it learns its rank from the group that it joins. To meet in a store of your own, "
            'give pg_options={"store": ...}.'
        )
    else:
        rendezvous = rendezvous_in(group.store, group.group_rank, group.group_size)
        comm = init(**rendezvous | options | {"newcomer": False})
        backend = new_backend(comm, for_gpus, dict(enumerate(ranks)) or None)
    _has_made_a_group = True

    _holders.complete_methods()
    _half_hook.replace_where(backend_of)
    if not _TAKES_BACKEND:
        _graphs.introduce(ProcessGroup)
        if torch.__version__ < "2.12.0.dev":
            _timed_barrier.add_for(ProcessGroup)
        return ProcessGroup(backend, group.store)
    _recorder.watch_new_groups()
    if not is_alone:
        return backend  # type: ignore[no-any-return]
    return NamedGroup(backend, group) if ranks else DefaultGroup(backend, group, options)
