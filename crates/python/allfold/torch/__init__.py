"""A back end for `torch.distributed`. Importing this registers it.

>>> import allfold.torch, torch.distributed
>>> torch.distributed.init_process_group("allfold")
"""

import torch
import torch.distributed as dist

from .._communicator import Communicator
from .._gpus import Registration
from ._batched_messages import serve_batch_isend_irecv
from ._creation import create, ours
from ._dispatch import DEVICE_TYPES, NAME
from ._errors import cause
from ._membership import grow, serve_shrink_group, shrink
from ._newcomer import serve_rendezvous

__all__ = ["cause", "communicator", "grow", "register", "shrink"]


def communicator(group: dist.ProcessGroup | None = None) -> Communicator:
    """The communicator behind `group`, or behind the default group.

    Its ranks are numbered as the group's are. To make calls of your own, `duplicate` it, so that
    they cannot come between torch's.
    """
    return ours(group).communicator


def register(tensor: torch.Tensor, group: dist.ProcessGroup | None = None) -> Registration:
    """Registers a long-lived, contiguous CUDA tensor on each rank. Every rank must call it.

    The processes of one host then work straight in those tensors, which saves a copy. That lasts
    until the result is closed or collected.
    """
    return ours(group).register(tensor)


def _register_backend() -> None:
    """The entry point, which torch 2.14 and later call when a program names the back end."""
    dist.Backend.register_backend(NAME, create, extended_api=True, devices=list(DEVICE_TYPES))


_register_backend()
serve_shrink_group()
serve_rendezvous()
serve_batch_isend_irecv()
