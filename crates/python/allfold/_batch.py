"""Several calls on CUDA memory in one launch."""

from typing import Any

from . import _native
from ._collectives import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BROADCAST,
    GATHER,
    RECEIVE,
    REDUCE,
    REDUCE_SCATTER,
    SCATTER,
    SEND,
)
from ._pending import Pending
from ._types import Array, Counts, Op, Stream


class Batch:
    """Up to 1,024 collectives and messages on CUDA memory, which cost one launch together.

    Each method adds the `Communicator`'s call of that name, and nothing happens until `enqueue`. The
    collectives keep their order, and the messages advance side by side. No call may use what another
    writes.
    """

    def __init__(self, group: _native.Group, stream: Stream) -> None:
        self._group, self._stream = group, stream
        self._calls: list[tuple[Any, ...]] = []

    def all_reduce(self, array: Array, op: Op = "sum", *, out: Array = None) -> None:
        """Adds an `all_reduce`."""
        self._add(ALL_REDUCE, array, out, op)

    def reduce(self, array: Array, op: Op = "sum", root: int = 0, *, out: Array = None) -> None:
        """Adds a `reduce`."""
        self._add(REDUCE, array, out, op, root)

    def reduce_scatter(
        self, array: Array, op: Op = "sum", *, out: Array = None, counts: Counts = None
    ) -> None:
        """Adds a `reduce_scatter`."""
        self._add(REDUCE_SCATTER, array, out, op, counts=counts)

    def all_gather(self, array: Array, *, out: Array = None, counts: Counts = None) -> None:
        """Adds an `all_gather`."""
        self._add(ALL_GATHER, array, out, counts=counts)

    def gather(
        self, array: Array, root: int = 0, *, out: Array = None, counts: Counts = None
    ) -> None:
        """Adds a `gather`."""
        self._add(GATHER, array, out, rank=root, counts=counts)

    def scatter(
        self, array: Array, root: int = 0, *, out: Array = None, counts: Counts = None
    ) -> None:
        """Adds a `scatter`."""
        self._add(SCATTER, array, out, rank=root, counts=counts)

    def broadcast(self, array: Array, root: int = 0, *, out: Array = None) -> None:
        """Adds a `broadcast`."""
        self._add(BROADCAST, array, out, rank=root)

    def all_to_all(
        self,
        array: Array,
        *,
        out: Array = None,
        counts: Counts = None,
        receive_counts: Counts = None,
    ) -> None:
        """Adds an `all_to_all`."""
        self._add(ALL_TO_ALL, array, out, counts=counts, receive_counts=receive_counts)

    def send(self, array: Array, to: int) -> None:
        """Adds a `send`. Its receive need not be in a batch."""
        self._add(SEND, array, rank=to)

    def receive(self, array: Array, source: int) -> None:
        """Adds a `receive`. Its send need not be in a batch."""
        self._add(RECEIVE, array, rank=source)

    def enqueue(self) -> Pending[None]:
        """Puts all the calls on the stream, where they succeed or fail together.

        If the arguments of any are wrong, none is made. The batch keeps its calls, so it can be
        enqueued again.
        """
        return Pending(self._group.batch(self._calls, self._stream))

    def _add(
        self,
        kind: int,
        array: Array,
        out: Array = None,
        op: Op | None = None,
        rank: int = 0,
        counts: Counts = None,
        receive_counts: Counts = None,
    ) -> None:
        self._calls.append((kind, array, out, None, op, rank, counts, receive_counts, None))
