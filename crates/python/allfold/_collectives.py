"""The collective calls."""

from . import _native
from ._pending import Pending
from ._types import Array, Counts, Op, Stream

(
    ALL_REDUCE,
    REDUCE,
    REDUCE_SCATTER,
    ALL_GATHER,
    GATHER,
    SCATTER,
    BROADCAST,
    ALL_TO_ALL,
    BARRIER,
) = range(9)


class Collectives:
    """Each call works in place in `array`, or reads it and writes `out`.

    `counts` gives each rank's block a length of its own, in elements. `stream` orders a call on
    CUDA memory. The `_async` form of a call returns at once, and its arrays must be left alone
    until it has ended.
    """

    _group: _native.Group

    def all_reduce(
        self, array: Array, op: Op = "sum", *, out: Array = None, stream: Stream = None
    ) -> None:
        """Gives every rank the element-wise reduction of all ranks' inputs, with the same bits."""
        self._group.run(ALL_REDUCE, array, out, stream, op, 0, None, None)

    def all_reduce_async(
        self, array: Array, op: Op = "sum", *, out: Array = None, stream: Stream = None
    ) -> Pending[None]:
        """Starts `all_reduce`."""
        return Pending(self._group.start(ALL_REDUCE, array, out, stream, op, 0, None, None))

    def reduce(
        self,
        array: Array,
        op: Op = "sum",
        root: int = 0,
        *,
        out: Array = None,
        stream: Stream = None,
    ) -> None:
        """Gives `root` the element-wise reduction of all ranks' inputs."""
        self._group.run(REDUCE, array, out, stream, op, root, None, None)

    def reduce_async(
        self,
        array: Array,
        op: Op = "sum",
        root: int = 0,
        *,
        out: Array = None,
        stream: Stream = None,
    ) -> Pending[None]:
        """Starts `reduce`."""
        return Pending(self._group.start(REDUCE, array, out, stream, op, root, None, None))

    def reduce_scatter(
        self,
        array: Array,
        op: Op = "sum",
        *,
        out: Array = None,
        counts: Counts = None,
        stream: Stream = None,
    ) -> None:
        """Gives rank r block r of the element-wise reduction of all ranks' inputs.

        `array` has a block for each rank, and `out` is one block. In place, the result is block r,
        and the other blocks may hold anything afterwards.
        """
        self._group.run(REDUCE_SCATTER, array, out, stream, op, 0, counts, None)

    def reduce_scatter_async(
        self,
        array: Array,
        op: Op = "sum",
        *,
        out: Array = None,
        counts: Counts = None,
        stream: Stream = None,
    ) -> Pending[None]:
        """Starts `reduce_scatter`."""
        return Pending(self._group.start(REDUCE_SCATTER, array, out, stream, op, 0, counts, None))

    def all_gather(
        self, array: Array, *, out: Array = None, counts: Counts = None, stream: Stream = None
    ) -> None:
        """Gives every rank all ranks' inputs, in rank order.

        `array` is one block, and `out` has a block for each rank. In place, `array` has them all,
        and rank r's input is block r.
        """
        self._group.run(ALL_GATHER, array, out, stream, None, 0, counts, None)

    def all_gather_async(
        self, array: Array, *, out: Array = None, counts: Counts = None, stream: Stream = None
    ) -> Pending[None]:
        """Starts `all_gather`."""
        return Pending(self._group.start(ALL_GATHER, array, out, stream, None, 0, counts, None))

    def gather(
        self,
        array: Array,
        root: int = 0,
        *,
        out: Array = None,
        counts: Counts = None,
        stream: Stream = None,
    ) -> None:
        """An `all_gather` to `root` alone. On the other ranks, `out` may be empty."""
        self._group.run(GATHER, array, out, stream, None, root, counts, None)

    def gather_async(
        self,
        array: Array,
        root: int = 0,
        *,
        out: Array = None,
        counts: Counts = None,
        stream: Stream = None,
    ) -> Pending[None]:
        """Starts `gather`."""
        return Pending(self._group.start(GATHER, array, out, stream, None, root, counts, None))

    def scatter(
        self,
        array: Array,
        root: int = 0,
        *,
        out: Array = None,
        counts: Counts = None,
        stream: Stream = None,
    ) -> None:
        """Gives rank r block r of the input of `root`.

        The arrays are those of `reduce_scatter`. With `out`, the other ranks' `array` may be empty.
        """
        self._group.run(SCATTER, array, out, stream, None, root, counts, None)

    def scatter_async(
        self,
        array: Array,
        root: int = 0,
        *,
        out: Array = None,
        counts: Counts = None,
        stream: Stream = None,
    ) -> Pending[None]:
        """Starts `scatter`."""
        return Pending(self._group.start(SCATTER, array, out, stream, None, root, counts, None))

    def broadcast(
        self, array: Array, root: int = 0, *, out: Array = None, stream: Stream = None
    ) -> None:
        """Gives every rank the input of `root`."""
        self._group.run(BROADCAST, array, out, stream, None, root, None, None)

    def broadcast_async(
        self, array: Array, root: int = 0, *, out: Array = None, stream: Stream = None
    ) -> Pending[None]:
        """Starts `broadcast`."""
        return Pending(self._group.start(BROADCAST, array, out, stream, None, root, None, None))

    def all_to_all(
        self,
        array: Array,
        *,
        out: Array = None,
        counts: Counts = None,
        receive_counts: Counts = None,
        stream: Stream = None,
    ) -> None:
        """Gives rank r block r of every rank's input, in rank order.

        `counts` is what this rank sends to each, and `receive_counts` what it receives from each.
        """
        self._group.run(ALL_TO_ALL, array, out, stream, None, 0, counts, receive_counts)

    def all_to_all_async(
        self,
        array: Array,
        *,
        out: Array = None,
        counts: Counts = None,
        receive_counts: Counts = None,
        stream: Stream = None,
    ) -> Pending[None]:
        """Starts `all_to_all`."""
        return Pending(
            self._group.start(ALL_TO_ALL, array, out, stream, None, 0, counts, receive_counts)
        )

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._group.run(BARRIER, b"", None, None, None, 0, None, None)

    def barrier_async(self) -> Pending[None]:
        """Starts `barrier`."""
        return Pending(self._group.start(BARRIER, b"", None, None, None, 0, None, None))
