"""Arrays as runs of rows, and which of them a rank holds."""

import sys
from collections.abc import Iterator, Sequence
from math import prod
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy
from numpy.typing import NDArray

from .. import Communicator, InvalidArgumentError
from .._native import require_memory
from ._step import describe

Rows: TypeAlias = NDArray[Any]
Bytes: TypeAlias = NDArray[numpy.uint8]

BLOCK_BYTES = 8 << 20
"""How much is copied at a time where an array and its file are laid out differently."""

LISTS = (list, tuple, range)
_MOST_DIMENSIONS = 64
_INTEGER_BYTES = 40
"""What an item of a range takes in a list."""


class RowType(NamedTuple):
    """What all the parts of an array have in common."""

    dtype: numpy.dtype[Any]
    shape: tuple[int, ...]

    @staticmethod
    def of(rows: Rows) -> "RowType":
        return RowType(rows.dtype, rows.shape[1:])

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * prod(self.shape)

    def allocate(self, count: int) -> Rows:
        require_memory(count * self.nbytes)
        # `numpy.empty` would widen strings of no characters.
        return numpy.ndarray((count, *self.shape), self.dtype)

    def __str__(self) -> str:
        return f"rows of shape {self.shape} and type {self.dtype}"


def is_shape(shape: Sequence[object]) -> bool:
    """Whether NumPy's limits on dimensions and their lengths admit it."""
    return len(shape) <= _MOST_DIMENSIONS and all(
        type(it) is int and 0 <= it <= sys.maxsize for it in shape
    )


def share(comm: Communicator, rows: int) -> slice:
    """Which of so many rows `spread` and the loads give this rank. It sends nothing."""
    if not isinstance(rows, Integral) or rows < 0:
        raise InvalidArgumentError(f"share needs a number of rows, not {rows!r}")
    return shares(int(rows), comm.size)[comm.rank]


def shares(rows: int, ranks: int) -> list[slice]:
    """Each rank's rows. The first ranks hold one more, as with `numpy.array_split`."""
    each, extra = divmod(rows, ranks)
    starts = [rank * each + min(rank, extra) for rank in range(ranks + 1)]
    return [slice(starts[rank], starts[rank + 1]) for rank in range(ranks)]


def spans(wanted: slice, lengths: Sequence[int]) -> Iterator[tuple[int, slice]]:
    """For each part with `wanted` rows: its index, and which of its own rows those are."""
    start = 0
    for index, length in enumerate(lengths):
        low, high = max(wanted.start, start), min(wanted.stop, start + length)
        if low < high:
            yield index, slice(low - start, high - start)
        start += length


def overlaps(wanted: slice, lengths: Sequence[int], out: Rows) -> Iterator[tuple[int, int, Rows]]:
    """For each part with `wanted` rows: its index, the first of them in it, and where they go."""
    done = 0
    for index, span in spans(wanted, lengths) if out.nbytes else ():
        count = span.stop - span.start
        yield index, span.start, out[done : done + count]
        done += count


def as_rows(data: object) -> Rows:
    """`data` as an array whose bytes are all that there is to it."""
    if isinstance(data, numpy.ma.MaskedArray):
        raise InvalidArgumentError("a masked array would lose its mask. Pass its data and its mask")
    require_memory(_least_bytes(data))
    try:
        rows = numpy.asarray(data)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"the data is not an array ({describe(error)})") from error
    if rows.ndim == 0:
        raise InvalidArgumentError(
            f"the data, of type {type(data).__name__}, has no dimensions, and so no rows"
        )
    if rows.dtype.hasobject:
        raise InvalidArgumentError(
            f"an array of type {rows.dtype} refers to objects outside it. Use a type of fixed size"
        )
    return rows


def _least_bytes(data: Any) -> int:
    """Of nested lists as an array. They may repeat one item, and so be short themselves."""
    count = 1
    for _ in range(_MOST_DIMENSIONS):
        if isinstance(data, range):
            return max(bytes_as_list(data), count * _length(data))
        if not (isinstance(data, LISTS) and data):
            break
        count, data = count * len(data), data[0]
    return count * data.nbytes if count > 1 and isinstance(data, numpy.ndarray) else count


def bytes_as_list(items: Sequence[object]) -> int:
    """What a new list of `items` takes."""
    return _INTEGER_BYTES * _length(items) if isinstance(items, range) else 8 * len(items)


def _length(items: range) -> int:
    """`len` overflows."""
    return items.index(items[-1]) + 1 if items else 0


def empty_bytes(count: int) -> Bytes:
    require_memory(count)
    return numpy.empty(count, numpy.uint8)


def as_bytes(rows: Rows) -> Bytes:
    """The bytes of `rows` in C order: a view if they lie so, and otherwise a copy."""
    if rows.nbytes == 0:
        return numpy.empty(0, numpy.uint8)
    if not rows.flags.c_contiguous:
        require_memory(rows.nbytes)
    # A copy of records would leave their padding uninitialised.
    opaque = rows.view(f"V{rows.itemsize}") if rows.dtype.names else rows
    return numpy.ascontiguousarray(opaque).reshape(-1).view(numpy.uint8)


def blocks(rows: Rows) -> Iterator[Bytes]:
    """The bytes of `rows` in C order, a little at a time."""
    if rows.nbytes == 0:
        return
    row_bytes = RowType.of(rows).nbytes
    if row_bytes > BLOCK_BYTES and rows.ndim > 1:
        for row in rows:
            yield from blocks(row)
        return
    count = max(1, BLOCK_BYTES // row_bytes)
    for start in range(0, len(rows), count):
        yield as_bytes(rows[start : start + count])
