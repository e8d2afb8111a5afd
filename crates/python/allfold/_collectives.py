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
# A batch takes these too.
SEND, RECEIVE = range(9, 11)
# The modes of `Group.call`.
RUN, START, CHECK = range(3)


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
        self._group.call(RUN, ALL_REDUCE, array, out, stream, op, 0)

    def all_reduce_async(
        self, array: Array, op: Op = "sum", *, out: Array = None, stream: Stream = None
    ) -> Pending[None]:
        """Starts `all_reduce`."""
        return Pending(self._group.call(START, ALL_REDUCE, array, out, stream, op, 0))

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
        self._group.call(RUN, REDUCE, array, out, stream, op, root)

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
        return Pending(self._group.call(START, REDUCE, array, out, stream, op, root))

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
        self._group.call(RUN, REDUCE_SCATTER, array, out, stream, op, 0, counts)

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
        return Pending(self._group.call(START, REDUCE_SCATTER, array, out, stream, op, 0, counts))

    def all_gather(
        self, array: Array, *, out: Array = None, counts: Counts = None, stream: Stream = None
    ) -> None:
        """Gives every rank all ranks' inputs, in rank order.

        `array` is one block, and `out` has a block for each rank. In place, `array` has them all,
        and rank r's input is block r.
        """
        self._group.call(RUN, ALL_GATHER, array, out, stream, None, 0, counts)

    def all_gather_async(
        self, array: Array, *, out: Array = None, counts: Counts = None, stream: Stream = None
    ) -> Pending[None]:
        """Starts `all_gather`."""
        return Pending(self._group.call(START, ALL_GATHER, array, out, stream, None, 0, counts))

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
        self._group.call(RUN, GATHER, array, out, stream, None, root, counts)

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
        return Pending(self._group.call(START, GATHER, array, out, stream, None, root, counts))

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
        self._group.call(RUN, SCATTER, array, out, stream, None, root, counts)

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
        return Pending(self._group.call(START, SCATTER, array, out, stream, None, root, counts))

    def broadcast(
        self, array: Array, root: int = 0, *, out: Array = None, stream: Stream = None
    ) -> None:
        """Gives every rank the input of `root`."""
        self._group.call(RUN, BROADCAST, array, out, stream, None, root)

    def broadcast_async(
        self, array: Array, root: int = 0, *, out: Array = None, stream: Stream = None
    ) -> Pending[None]:
        """Starts `broadcast`."""
        return Pending(self._group.call(START, BROADCAST, array, out, stream, None, root))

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
        self._group.call(RUN, ALL_TO_ALL, array, out, stream, None, 0, counts, receive_counts)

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
            self._group.call(START, ALL_TO_ALL, array, out, stream, None, 0, counts, receive_counts)
        )

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._group.call(RUN, BARRIER, b"", None, None, None, 0)

    def barrier_async(self) -> Pending[None]:
        """Starts `barrier`."""
        return Pending(self._group.call(START, BARRIER, b"", None, None, None, 0))
