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
from .._errors import InvalidArgumentError, UnavailableError
from .._gpus import Registration
from .._types import GpuOptions
from ._backend import Backend, NamedGroup
from ._calls import DEVICE_TYPES, NAME
from ._process_group import ProcessGroup

__all__ = ["register"]

_TAKES_BACKEND = torch.__version__ >= "2.16.0.dev"


class _Store:
    """torch's store, without the waiting."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def set(self, key: str, value: Any, /) -> None:
        self._store.set(key, value)

    def get(self, key: str, /) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None


def _backend_of(group: dist.ProcessGroup | None) -> Backend | ProcessGroup | None:
    for device in group._device_types if group else []:
        if group and isinstance(backend := group._get_backend(device), Backend | ProcessGroup):
            return backend
    return None


def register(tensor: torch.Tensor, group: dist.ProcessGroup | None = None) -> Registration:
    """Registers a long-lived, contiguous CUDA tensor on each rank. Every rank must call it.

    The processes of one host then work straight in those tensors, which saves a copy. That lasts
    until the result is closed or collected.
    """
    if (backend := _backend_of(group or dist.group.WORLD)) is None:
        raise InvalidArgumentError(f'the group does not have the back end "{NAME}"')
    return backend.register(tensor)


def _join(group: Any, choices: Mapping[str, Any]) -> Communicator:
    timeout: timedelta = group.timeout
    ranks: list[int] = group.global_ranks_in_group
    options: Any = {"name": group.group_id if ranks else "world"}
    options["timeout"] = timeout.total_seconds()
    options |= choices
    if ranks and (world := _backend_of(dist.group.WORLD)):
        return world.communicator.subset(ranks, **options)
    # torch's store belongs to one job, however many of the scheduler's that spans.
    options.setdefault("job_id", "torch")
    return init(store=_Store(group.store), rank=group.group_rank, size=group.group_size, **options)


def _create(group: Any, choices: Any) -> Backend | dist.ProcessGroup:
    # If it is given a whole group, torch drops the other back ends, and it does not tell of them.
    asked = str(sys._getframe(1).f_locals.get("backend")).lower()
    is_alone = all(part.split(":")[-1] == NAME for part in asked.split(","))
    # Anything but a mapping is meant for another back end.
    choices = dict(choices) if isinstance(choices, Mapping) else {}
    for_gpus: Any = {key: choices.pop(key) for key in GpuOptions.__annotations__ if key in choices}
    if _TAKES_BACKEND:
        backend = Backend(_join(group, choices), group.timeout, for_gpus)
        return NamedGroup(backend, group.process_group) if is_alone else backend
    if not is_alone:
        raise UnavailableError(
            f"sharing a group, as in {asked!r}, needs torch 2.16, and this is {torch.__version__}. "
            f'Use "{NAME}" alone, and new_group(backend=...) for the other back end.'
        )
    return ProcessGroup(_join(group, choices), group.store, for_gpus)


dist.Backend.register_backend(NAME, _create, extended_api=True, devices=list(DEVICE_TYPES))
