"""Keeps `torch.compile` out of the back end.

`torch.compiler.disable` does the same, but adds a microsecond to each call and seconds to the import.
"""

from types import FunctionType
from typing import Any, TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

T = TypeVar("T")

_SKIP_ALL_BELOW = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)


def uncompiled(target: T) -> T:
    """Marks a function, or each one of a class, and with it all that they call."""
    members: Any = vars(target).values() if isinstance(target, type) else [target]
    for member in members:
        function = member.fget if isinstance(member, property) else member
        if isinstance(function, FunctionType):
            # The first serves when it is called, and the second when its caller is traced.
            set_code_exec_strategy(function.__code__, _SKIP_ALL_BELOW)
            vars(function)["_torchdynamo_disable"] = True
    return target
