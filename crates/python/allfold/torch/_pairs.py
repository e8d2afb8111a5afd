"""The communicators that carry messages from device to device.

Only two ranks take part in a message, and attaching GPUs takes a whole group. So two ranks that
exchange one before their group has GPUs get a group of their own.
"""

# mypy: allow-untyped-calls

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from .._communicator import Communicator
from .._errors import Error
from .._pending import Pending
from .._types import GpuOptions
from ._gpu import EXCHANGE_PRIORITY, MESSAGE_PRIORITY, Gpu

# A stream that waits for a peer holds up all that share its hardware queue, and CUDA has 8 by default.
_QUEUES = os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32").strip()
HAS_QUEUES = not _QUEUES.isdecimal() or int(_QUEUES) >= 4

_MOST_EXCHANGE_STREAMS = 16

# Each has a peer, and whether this rank sends.
Directions = frozenset[tuple[int, bool]]


class Carrier:
    """Messages on a communicator that has its GPU, with a stream for each direction.

    Batches have a stream for each set of directions, so that they hold up no other messages.
    """

    def __init__(self, comm: Communicator, device: torch.device) -> None:
        self.comm, self.device = comm, device
        self.awaited: dict[Gpu, Pending[None]] = {}
        """For each stream, the last call that the program's streams wait for."""
        self.has_captured = False
        self._streams: dict[Directions, Gpu] = {}
        self._attached: Future[None] = Future()
        self._attached.set_result(None)

    def number_of(self, rank: int) -> int:
        """What `comm` calls a rank of torch's group."""
        return rank

    def stream_for(self, directions: Directions) -> Gpu:
        if directions not in self._streams:
            is_single = len(directions) == 1
            if not is_single and sum(len(it) > 1 for it in self._streams) >= _MOST_EXCHANGE_STREAMS:
                directions = frozenset()
            if directions not in self._streams:
                priority = MESSAGE_PRIORITY if is_single else EXCHANGE_PRIORITY
                self._streams[directions] = Gpu(self.device, priority)
        return self._streams[directions]

    def raise_any_failure(self, waits: bool) -> None:
        """If it `waits`, none of its messages can hold the program's streams afterwards."""
        while waits and self.awaited:
            stream, pending = self.awaited.popitem()
            if pending in stream.unchecked:
                pending._call.leave(None)
        for stream in list(self._streams.values()):
            if stream.unchecked:
                with self.renumbering():
                    stream.raise_any_failure()

    def when_attached(self, start: Callable[[], None]) -> Future[None]:
        """Has `start` called, in order with the earlier ones."""
        start()
        return self._attached

    def renumbering(self) -> AbstractContextManager[None]:
        """Has errors blame ranks by their numbers in torch's group."""
        return nullcontext()

    def close(self) -> None:
        for stream in self._streams.values():
            stream.drain()


class Pair(Carrier):
    """This rank's messages with one other."""

    def __init__(
        self,
        comm: Communicator,
        peer: int,
        device: torch.device,
        options: GpuOptions,
        timeout: float,
    ) -> None:
        self._ranks = sorted({comm.rank, peer})
        name = f"{comm.name}, ranks {self._ranks[0]} and {self._ranks[-1]}"
        super().__init__(comm.subset(self._ranks, name=name, timeout=timeout), device)
        self._last = self._attached
        # On a thread, or ranks that each send to the next would all wait in their sends.
        self._attached = self._defer(lambda: self.comm.attach_gpu(device.index, **options))

    def number_of(self, rank: int) -> int:
        return self._ranks.index(rank)

    def is_ready(self) -> bool:
        """Whether a message would start at once."""
        return self._last.done() and not self.is_spent()

    def is_spent(self) -> bool:
        """Whether both ranks have failed to attach, and so must start anew."""
        return self._last.done() and self._attached.exception() is not None

    def raise_any_failure(self, waits: bool) -> None:
        # A failed replay fails only the pair's group, on which no further call may come.
        if self.has_captured and self._seems_failed():
            with self.renumbering():
                self.comm.check_stream_async(self.stream_for(frozenset()).side_stream)
        super().raise_any_failure(waits)

    def when_attached(self, start: Callable[[], None]) -> Future[None]:
        if not self._last.done():
            return self._defer(start)
        # A message must not take the place of one that could not start, unless the caller knows.
        last, self._last = self._last, self._attached
        last.result()
        return super().when_attached(start)

    @contextmanager
    def renumbering(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            # Such blocks may lie in each other.
            if vars(error).get("_is_renumbered"):
                raise
            renumbered = type(error)(*error.args)
            blamed = tuple(self._ranks[it] for it in error.blamed)
            vars(renumbered).update(vars(error), blamed=blamed, _is_renumbered=True)
            raise renumbered from None

    def close(self) -> None:
        self._last.exception()
        self.comm._group.release()
        super().close()

    def _seems_failed(self) -> bool:
        """Unlike a call on a stream, a probe costs no launch, but lets no stream go on."""
        try:
            self.comm.try_probe(self.comm.rank)
        except Error:
            return True
        return False

    def _defer(self, work: Callable[[], None]) -> Future[None]:
        before, future = self._last, Future[None]()

        def run() -> None:
            try:
                before.result()
                work()
                future.set_result(None)
            except Exception as error:  # noqa: BLE001 - whoever waits raises it
                future.set_exception(error)

        self._last = future
        threading.Thread(target=run, name="allfold-pair", daemon=True).start()
        return future
