"""Rows, or the items of a list, from a root to all ranks and back."""

from itertools import chain
from typing import Any

import numpy

from .. import Communicator
from .._native import require_memory
from ._objects import gather_bytes, gather_pickles, pickled, require_root_or_all, unpickled
from ._rows import (
    LISTS,
    Bytes,
    Rows,
    RowType,
    as_bytes,
    as_rows,
    bytes_as_list,
    empty_bytes,
    shares,
)
from ._step import Step


def spread(comm: Communicator, data: Any = None, root: int = 0) -> Any:
    """Gives each rank its `share` of the `data` of `root`. The other ranks' is ignored.

    A list, tuple or range gives each a list. Anything else is an array, and gives each a new one.
    """
    whole = numpy.empty(0, numpy.uint8)
    with Step(comm, "spread") as step:
        step.require_root(root)
        if comm.rank == root and isinstance(data, LISTS):
            require_memory(bytes_as_list(data))
            parts = [pickled(list(data[each])) for each in shares(len(data), comm.size)]
            whole = numpy.concatenate(parts)
            step.tell({"lengths": [len(part) for part in parts]})
            del parts
        elif comm.rank == root:
            rows = as_rows(data)
            whole = as_bytes(rows)
            # Only a pickle keeps all of a type, such as its metadata and overlapping fields.
            step.tell({"rows": len(rows), "type": pickled(RowType.of(rows)).data.hex()})
    plan = step.heard[root]
    if "lengths" in plan:
        return _spread_items(comm, whole, plan["lengths"], root)

    counts = [each.stop - each.start for each in shares(plan["rows"], comm.size)]
    with Step(comm, "spread"):
        row_type = unpickled(numpy.frombuffer(bytes.fromhex(plan["type"]), numpy.uint8), root)
        own = row_type.allocate(counts[comm.rank])
    comm.scatter(whole, root, out=as_bytes(own), counts=[row_type.nbytes * n for n in counts])
    return own


def collect(comm: Communicator, data: Any, root: int | None = 0) -> Any:
    """Gives `root` all ranks' rows or items, joined in rank order, and the others None.

    Ranks may hold any number. With a root of None, every rank gets the whole.
    """
    with Step(comm, "collect") as step:
        require_root_or_all(step, root)
        if isinstance(data, LISTS):
            step.require_same("the data", "a list")
            own = pickled(data)
            step.tell([len(own), bytes_as_list(data)])
        else:
            rows = as_rows(data)
            step.require_same("the data", RowType.of(rows))
            own = as_bytes(rows)
            step.tell(len(rows))
    if isinstance(data, LISTS):
        lengths, as_lists = zip(*step.heard, strict=True)
        lists = gather_pickles(comm, "collect", data, own, list(lengths), root, sum(as_lists))
        return None if lists is None else list(chain.from_iterable(lists))
    return _collect_rows(comm, own, RowType.of(rows), step.heard, root)


def _spread_items(comm: Communicator, pickles: Bytes, lengths: list[int], root: int) -> Any:
    with Step(comm, "spread"):
        own = empty_bytes(lengths[comm.rank])
    comm.scatter(pickles, root, out=own, counts=lengths)
    with Step(comm, "spread"):
        return unpickled(own, root)


def _collect_rows(
    comm: Communicator, own: Bytes, row_type: RowType, counts: list[int], root: int | None
) -> Rows | None:
    receives = root is None or root == comm.rank
    with Step(comm, "collect"):
        whole = row_type.allocate(sum(counts) if receives else 0)
    gather_bytes(comm, own, as_bytes(whole), [row_type.nbytes * n for n in counts], root)
    return whole if receives else None
