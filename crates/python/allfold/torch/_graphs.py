"""What compiled graphs need of a process group that is written in Python, before torch 2.14."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d


@functools.cache
def introduce(kind: type) -> object:
    """Makes groups of `kind` known to compiled graphs. The cache keeps what this has registered."""
    if torch.__version__ < "2.12.0.dev":
        _teach_dynamo(kind)
    return _serve_all_gather_out(kind)


def _teach_dynamo(kind: type) -> None:
    """That of torch 2.11 takes no subclass for a process group."""
    variable = importlib.import_module("torch._dynamo.variables.distributed").ProcessGroupVariable
    is_torchs = variable.is_process_group
    variable.is_process_group = staticmethod(lambda value: type(value) is kind or is_torchs(value))


def _serve_all_gather_out(kind: type) -> torch.library.Library:
    """Has groups of `kind` serve the one functional collective that C++ would not pass to them."""
    operator = torch.ops._c10d_functional.all_gather_into_tensor_out.default

    def gather(array: Tensor, size: int, name: Any, *, out: Tensor) -> Any:
        group = name if isinstance(name, c10d.ProcessGroup) else c10d._resolve_process_group(name)
        if not isinstance(group, kind):
            torchs_own = torch._C.DispatchKey.CompositeExplicitAutograd
            return operator._op_dk(torchs_own, array, size, name, out=out)
        c10d._register_work(out, group._allgather_base(out, array))
        return out

    library = torch.library.Library("_c10d_functional", "IMPL")  # type: ignore[no-untyped-call]
    for device in "CPU", "CUDA":
        library.impl(operator, gather, device)  # type: ignore[no-untyped-call]
    return library
