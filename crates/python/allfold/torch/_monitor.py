"""A barrier that lists all the ranks that have not come. Its failure leaves the group working."""

import time
from collections.abc import Sequence
from contextlib import suppress

from .._communicator import Communicator
from .._errors import DeadlineError, Error, PeerLostError
from .._pending import Pending
from .._types import Envelope
from ._errors import blaming, name_of
from ._operation import seconds_until

_PRESENT, _LATE, _LOST = range(3)
_GRACE_SECONDS = 1.0  # For the verdict to travel.
_GATHER_TAG = 0  # Those of barriers start at 1.


class Monitor:
    """As on Gloo, rank 0 waits for word from the others, and they wait for its verdict."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._count = 0

    def barrier(self, seconds: float, timeout: float) -> None:
        """The `seconds` count from when rank 0 comes, and it has `timeout` seconds to do so."""
        comm, longest = self._comm, timeout + seconds + _GRACE_SECONDS
        # Each barrier has its own tag, so a rank that comes late cannot pass for one at the next.
        self._count = tag = self._count + 1
        comm.set_timeout(2 * longest)
        verdict, now = bytearray(comm.size), time.monotonic()
        if comm.rank == 0:
            peers = range(1, comm.size)
            arrivals = [comm.receive_async(bytearray(), peer, tag) for peer in peers]
            verdict[1:] = (_outcome(arrival, now + seconds) for arrival in arrivals)
            for peer in peers:
                self._tell(peer, verdict, tag)
        else:
            self._tell(0, b"", tag)
            if state := _outcome(comm.receive_async(verdict, 0, tag), now + longest):
                verdict[0], seconds = state, timeout
        if any(verdict):
            raise self._failure(verdict, seconds)

    def gather_without(self, excluded: Sequence[int], timeout: float) -> None:
        """Returns once all but the `excluded` ranks have called this, or one never will.

        The excluded ones get a moment to finish their last call, and leave the group.
        """
        comm = self._comm
        comm.set_timeout(2 * (timeout + _GRACE_SECONDS))
        first, *others = (rank for rank in range(comm.size) if rank not in excluded)
        with suppress(Error):
            if comm.rank != first:
                comm.send(b"", first, _GATHER_TAG)
                comm.receive(bytearray(), first, _GATHER_TAG)
                return
            for ranks, seconds in (others, timeout), (excluded, _GRACE_SECONDS):
                deadline = time.monotonic() + seconds
                for rank in ranks:
                    _outcome(comm.receive_async(bytearray(), rank, _GATHER_TAG), deadline)
            for rank in others:
                self._tell(rank, b"", _GATHER_TAG)

    def _tell(self, peer: int, news: bytes | bytearray, tag: int) -> None:
        # The receives find out who is lost.
        with suppress(Error):
            self._comm.send(news, peer, tag)

    def _failure(self, verdict: bytearray, seconds: float) -> Error:
        comm, blamed = self._comm, [rank for rank, state in enumerate(verdict) if state]
        wording = {_LATE: f"did not reach it within {seconds:g} s", _LOST: "was lost"}
        causes = ", and ".join(f"{name_of(comm, it)} {wording[verdict[it]]}" for it in blamed)
        kind = PeerLostError if _LOST in verdict else DeadlineError
        context = f'{name_of(comm, comm.rank)}: monitored_barrier on group "{comm.name}" failed'
        return blaming(kind(f"{context}: {causes}."), comm, blamed)


def _outcome(receive: Pending[Envelope], deadline: float) -> int:
    try:
        receive.wait(seconds_until(deadline))
    except (TimeoutError, DeadlineError):
        receive.cancel()
        return _LATE
    except PeerLostError:
        return _LOST
    return _PRESENT
