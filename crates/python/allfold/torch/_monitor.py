"""A barrier that lists all the ranks that have not come. Its failure leaves the group working."""

import time
from contextlib import suppress

from .._communicator import Communicator
from .._errors import DeadlineError, Error, PeerLostError
from .._pending import Pending
from .._types import Envelope
from ._errors import blaming, name_of
from ._operation import seconds_until

_PRESENT, _LATE, _LOST = range(3)
_GRACE_SECONDS = 1.0  # For the verdict to travel.


class Monitor:
    """Rank 0 says that it has come, waits for the others to say so, and tells them its verdict."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._count = 0

    def barrier(self, seconds: float) -> None:
        comm, deadline = self._comm, time.monotonic() + seconds
        # Each barrier has its own tag, so a rank that comes late cannot pass for one at the next.
        self._count = tag = self._count + 1
        comm.set_timeout(2 * (seconds + _GRACE_SECONDS))
        peers = [0] if comm.rank else range(1, comm.size)
        self._tell(peers, b"", tag)
        verdict = bytearray(comm.size)
        arrivals = [comm.receive_async(bytearray(), peer, tag) for peer in peers]
        for peer, arrival in zip(peers, arrivals):
            verdict[peer] = _outcome(arrival, deadline)
        if comm.rank == 0:
            self._tell(peers, verdict, tag)
        elif not verdict[0]:
            heard, deadline = bytearray(comm.size), time.monotonic() + seconds + _GRACE_SECONDS
            verdict[0] = _outcome(comm.receive_async(heard, 0, tag), deadline)
            verdict = verdict if verdict[0] else heard
        if any(verdict):
            raise self._failure(verdict, seconds)

    def _tell(self, peers: range | list[int], news: bytes | bytearray, tag: int) -> None:
        for peer in peers:
            # The receives find out who is lost.
            with suppress(Error):
                self._comm.send(news, peer, tag)

    def _failure(self, verdict: bytearray, seconds: float) -> Error:
        comm, blamed = self._comm, [rank for rank, state in enumerate(verdict) if state]
        deeds = {_LATE: f"did not reach it within {seconds:g} s", _LOST: "was lost"}
        causes = ", and ".join(f"{name_of(comm, it)} {deeds[verdict[it]]}" for it in blamed)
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
