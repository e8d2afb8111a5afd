"""A back end for `torch.distributed`. Importing this registers it.

>>> import allfold.torch, torch.distributed
>>> torch.distributed.init_process_group("allfold")
"""

from typing import Any

import torch
import torch.distributed as dist

from .._communicator import Communicator
from .._errors import InvalidArgumentError
from .._gpus import Registration
from ._calls import Calls
from ._creation import backend_of, create
from ._dispatch import DEVICE_TYPES, NAME
from ._errors import cause

__all__ = ["cause", "communicator", "register"]


def communicator(group: dist.ProcessGroup | None = None) -> Communicator:
    """The communicator behind `group`, or behind the default group.

    Its ranks are numbered as the group's are. To make calls of your own, `duplicate` it, so that
    they cannot come between torch's.
    """
    return _ours(group).communicator


def register(tensor: torch.Tensor, group: dist.ProcessGroup | None = None) -> Registration:
    """Registers a long-lived, contiguous CUDA tensor on each rank. Every rank must call it.

    The processes of one host then work straight in those tensors, which saves a copy. That lasts
    until the result is closed or collected.
    """
    return _ours(group).register(tensor)


def _ours(group: Any) -> Calls:
    if group is None and (group := dist.group.WORLD) is None:
        raise InvalidArgumentError("there is no default group; call init_process_group first")
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise InvalidArgumentError("this rank is not in the group")
    if not isinstance(group, dist.ProcessGroup) or (backend := backend_of(group)) is None:
        raise InvalidArgumentError(f'the group does not have the back end "{NAME}"')
    return backend


def _register_backend() -> None:
    """The entry point, which torch 2.14 and later call when a program names the back end."""
    dist.Backend.register_backend(NAME, create, extended_api=True, devices=list(DEVICE_TYPES))


_register_backend()
