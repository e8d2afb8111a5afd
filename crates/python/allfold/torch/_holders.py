"""Works around torch's holder, in which C++ keeps a work object of Python's alive.

A program gets that holder, and not the work. Before torch 2.16 it passes on only `wait` and
`get_future`: `is_completed`, for one, is false for ever. So this extends those methods of torch's
class. They do as before for the work of any other back end.
"""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch._C import _distributed_c10d as c10d

from ._dynamo import uncompiled
from ._work import HAS_FULL_HOLDER, Work, this_thread

_NO_KIND = int(c10d.OpType.UNKNOWN)  # type: ignore[attr-defined]
_NEVER_PASSED_ON = ["is_success", "exception"]
_PASSED_ON_FROM_2_16 = [
    *("is_completed", "result", "source_rank", "_source_rank"),
    *("synchronize", "block_current_stream"),
]


def _held_by(holder: Any) -> Work | None:
    is_plain = type(holder) is c10d.Work
    if not is_plain or int(holder._get_op_type()) != _NO_KIND:
        return None
    this_thread.asked = found = list[Work]()
    try:
        with suppress(RuntimeError):
            holder.get_future()
    finally:
        this_thread.asked = None
    return found[0] if found else None


def _passing_on(name: str, method: Callable[[c10d.Work], Any]) -> Callable[[c10d.Work], Any]:
    @functools.wraps(method)
    def pass_on(holder: c10d.Work) -> Any:
        work = _held_by(holder)
        return method(holder) if work is None else getattr(work, name)()

    return uncompiled(pass_on)


@functools.cache
def complete_methods() -> None:
    for name in _NEVER_PASSED_ON + ([] if HAS_FULL_HOLDER else _PASSED_ON_FROM_2_16):
        setattr(c10d.Work, name, _passing_on(name, getattr(c10d.Work, name)))
