"""A back end for `torch.distributed`. Importing this registers it.

>>> import allfold.torch, torch.distributed
>>> torch.distributed.init_process_group("allfold")
"""

import sys
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from .._communicator import Communicator, init
from .._errors import UnavailableError
from ._backend import Backend, NamedGroup
from ._calls import DEVICE_TYPES, NAME
from ._process_group import ProcessGroup

__all__: list[str] = []

_TAKES_BACKEND = torch.__version__ >= "2.16.0.dev"


class _Store:
    """torch's store, without the waiting."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def set(self, key: str, value: Any, /) -> None:
        self._store.set(key, value)

    def get(self, key: str, /) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None


def _default_communicator() -> Communicator | None:
    if (world := dist.group.WORLD) is None:
        return None
    for device in world._device_types:
        if isinstance(backend := world._get_backend(device), Backend | ProcessGroup):
            return backend.communicator
    return None


def _join(group: Any, choices: Any) -> Communicator:
    timeout: timedelta = group.timeout
    ranks: list[int] = group.global_ranks_in_group
    options: Any = {"name": group.group_id if ranks else "world"}
    options["timeout"] = timeout.total_seconds()
    if isinstance(choices, Mapping):  # Anything else is meant for another back end.
        options |= choices
    if ranks and (world := _default_communicator()):
        return world.subset(ranks, **options)
    return init(store=_Store(group.store), rank=group.group_rank, size=group.group_size, **options)


def _create(group: Any, choices: Any) -> Backend | dist.ProcessGroup:
    # If it is given a whole group, torch drops the other back ends, and it does not tell of them.
    asked = str(sys._getframe(1).f_locals.get("backend")).lower()
    is_alone = all(part.split(":")[-1] == NAME for part in asked.split(","))
    if _TAKES_BACKEND:
        backend = Backend(_join(group, choices), group.timeout)
        return NamedGroup(backend, group.process_group) if is_alone else backend
    if not is_alone:
        raise UnavailableError(
            f"sharing a group, as in {asked!r}, needs torch 2.16, and this is {torch.__version__}. "
            f'Use "{NAME}" alone, and new_group(backend=...) for the other back end.'
        )
    return ProcessGroup(_join(group, choices), group.store)


dist.Backend.register_backend(NAME, _create, extended_api=True, devices=list(DEVICE_TYPES))
