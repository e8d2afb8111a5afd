"""Puts DDP's fp16 hook in Python in the place of its twin in C++, for allfold's groups.

The one in C++ takes only a future whose value was made in C++.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import BuiltinCommHookType
from torch.nn.parallel import DistributedDataParallel


@functools.cache
def replace_where(is_ours: Callable[[dist.ProcessGroup], object]) -> None:
    kind: Any = DistributedDataParallel
    register = kind._register_builtin_comm_hook

    @functools.wraps(register)
    def register_either(self: Any, comm_hook_type: Any) -> None:
        if comm_hook_type == BuiltinCommHookType.FP16_COMPRESS and is_ours(self.process_group):
            from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

            self.register_comm_hook(self.process_group, default_hooks.fp16_compress_hook)
        else:
            register(self, comm_hook_type)

    kind._register_builtin_comm_hook = register_either
