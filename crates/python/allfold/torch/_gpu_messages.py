"""Messages that go from device to device, on streams."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ._batch import Batch, take
from ._gpu import MOST_IN_A_BATCH, GpuCalls
from ._operation import Operation, seconds_until
from ._pairs import Carrier


@dataclass(eq=False)
class Message:
    carrier: Carrier
    peer: int
    is_sent: bool
    batch: Batch

    @staticmethod
    def of(carrier: Carrier, tensor: Tensor, peer: int, is_sent: bool) -> "Message":
        batch = Batch(tensor.device, None, tensor.device)
        batch.message(tensor, carrier.number_of(peer), is_sent)
        # The carrier's stream may be held by an earlier message.
        take(batch.before)
        return Message(carrier, peer, is_sent, batch)


def launches_of(messages: Sequence[Message]) -> list[list[Message]]:
    """Sorts `messages` into those that start together: as a rule, all of one carrier."""
    by_carrier, launches = defaultdict(list), []
    for message in messages:
        by_carrier[message.carrier].append(message)
    for together in by_carrier.values():
        if len(together) <= MOST_IN_A_BATCH and _are_independent(together):
            launches.append(together)
            continue
        # In several launches on one stream, ranks that all send first would wait for each other.
        by_direction = defaultdict(list)
        for message in together:
            by_direction[message.peer, message.is_sent].append(message)
        launches += by_direction.values()
    return launches


def _are_independent(messages: Sequence[Message]) -> bool:
    """Whether none uses what another writes."""
    arrays = ((it.batch.tensors[-1], it.is_sent) for it in messages)
    spans = sorted((it.data_ptr(), it.nbytes, is_sent) for it, is_sent in arrays if it.nbytes)
    used_until = written_until = 0
    for start, size, is_sent in spans:
        if start < (written_until if is_sent else used_until):
            return False
        used_until = max(used_until, start + size)
        written_until = written_until if is_sent else start + size
    return True


class GpuMessages(GpuCalls):
    """Messages of one carrier, which end together."""

    def __init__(self, messages: Sequence[Message]) -> None:
        first, *others = messages
        carrier, batch = first.carrier, first.batch
        for other in others:
            batch.extend(other.batch)
        directions = frozenset((it.peer, it.is_sent) for it in messages)
        super().__init__(carrier.stream_for(directions), batch, True)
        self._carrier, self._source = carrier, None if first.is_sent else first.peer
        carrier.has_captured |= self.is_captured
        with carrier.renumbering():
            # Until it has run, this keeps the tensors, which the stream's use does not protect yet.
            self._started = carrier.when_attached(lambda: self.enqueue(carrier.comm._group, batch))

    def source(self) -> int:
        return Operation.source(self) if self._source is None else self._source

    def is_done(self) -> bool:
        return self._started.done() and super().is_done()

    def has_failed(self) -> bool:
        return self._started.exception() is not None or super().has_failed()

    def wait(self, deadline: float | None) -> None:
        self._started.exception(seconds_until(deadline))
        with self._carrier.renumbering():
            super().wait(deadline)

    def when_done(self, callback: Callable[[], object]) -> None:
        self._started.add_done_callback(lambda _: GpuCalls.when_done(self, callback))

    def _follow(self) -> None:
        # With no call on the stream, nothing else would keep the program from reading the tensor.
        with self._carrier.renumbering():
            self._started.result()
            if not self.is_captured:
                self._carrier.awaited[self._gpu] = self._pending[-1]
            super()._follow()
