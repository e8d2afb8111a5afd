"""What compiled graphs need of a process group that is written in Python, before torch 2.14."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d


@functools.cache
def serve_all_gather_out(kind: type) -> torch.library.Library:
    """Has groups of `kind` serve the one functional collective that C++ would not pass to them."""
    operator = torch.ops._c10d_functional.all_gather_into_tensor_out.default

    def gather(array: Tensor, size: int, name: Any, *, out: Tensor) -> Any:
        group = c10d._resolve_process_group(name) if isinstance(name, str) else name
        if not isinstance(group, kind):
            torchs_own = torch._C.DispatchKey.CompositeExplicitAutograd
            return operator._op_dk(torchs_own, array, size, name, out=out)
        c10d._register_work(out, group._allgather_base(out, array))  # type: ignore[attr-defined]
        return out

    # The cache keeps this, and so its kernels.
    library = torch.library.Library("_c10d_functional", "IMPL")  # type: ignore[no-untyped-call]
    for device in "CPU", "CUDA":
        library.impl(operator, gather, device)  # type: ignore[no-untyped-call]
    return library
