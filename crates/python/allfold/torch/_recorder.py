"""Puts a group's calls into the flight recorder that torch's tools read by default.

torch 2.14 attaches no recorder to a back end such as this. Later ones do, but give each back end a
recorder of its own, and the default one is Gloo's. Recording takes time, so this does it only if
TORCH_FR_BUFFER_SIZE asks for it.
"""

import functools
import os
from typing import Any

import torch.distributed as dist

from ._backend import Backend


@functools.cache
def _attach_at_registration() -> None:
    # That is the last step in making or splitting a group, and torch has no hook for it.
    module: Any = dist.distributed_c10d
    register = module._register_process_group

    def register_and_attach(name: str, group: dist.ProcessGroup) -> None:
        register(name, group)
        wrapped = [group._get_backend(device) for device in group._device_types]
        backends = [getattr(it, "wrapped_pg", it) for it in wrapped]
        # The calls of another back end would be recorded twice.
        if backends and all(isinstance(it, Backend) for it in backends):
            backends[0].record_by_default(group)

    module._register_process_group = register_and_attach


def watch_new_groups() -> None:
    if os.environ.get("TORCH_FR_BUFFER_SIZE", "").lstrip("0"):
        _attach_at_registration()
