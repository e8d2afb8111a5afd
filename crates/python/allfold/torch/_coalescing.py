"""Calls on CUDA tensors that are held back, so that they can start as one batch."""

# mypy: allow-untyped-calls

import threading
from collections.abc import Callable
from typing import Any

import torch

from .._errors import AbortedError
from ._batch import Batch, Step
from ._gpu_messages import GpuMessages, Message, launches_of
from ._operation import Operation


class _Held(Operation):
    """Stands for a call that is held back. To ask anything of it starts it."""

    is_on_stream = True

    def __init__(self, coalescing: "Coalescing", source: int | None) -> None:
        self._coalescing, self._source = coalescing, source
        self.started: Operation | None = None

    def _operation(self) -> Operation:
        if self.started is None:
            self._coalescing.flush()
        if self.started is None:
            raise AbortedError("the call was not made, since another of its batch could not start")
        return self.started

    def is_done(self) -> bool:
        return self._operation().is_done()

    def wait(self, deadline: float | None) -> None:
        self._operation().wait(deadline)

    def when_done(self, callback: Step) -> None:
        if self.started is None:
            # torch's flight recorder asks this of every call.
            self._coalescing.afterwards.append(lambda: self._follow_up(callback))
        else:
            self.started.when_done(callback)

    def _follow_up(self, callback: Step) -> object:
        return self.started.when_done(callback) if self.started else callback()

    def complete(self, open_gate: Step, future: "torch.futures.Future[Any]") -> None:
        open_gate()

    def has_failed(self) -> bool:
        return self.started is None or self.started.has_failed()

    def source(self) -> int:
        return super().source() if self._source is None else self._source


class Coalescing:
    """What one thread holds back. `start` takes a batch of collectives, and whether it is async."""

    def __init__(self, start: Callable[[Batch, bool], Operation]) -> None:
        self.thread = threading.get_ident()
        self.afterwards: list[Step] = []
        self._start = start
        self._stream: torch.cuda.Stream | None = None
        self._messages: dict[Message, _Held] = {}
        self._collectives: tuple[Batch, _Held] | None = None
        self._is_async = False

    def add_message(self, message: Message) -> Operation:
        self._note_stream(message.batch.device)
        held = self._messages[message] = _Held(self, None if message.is_sent else message.peer)
        return held

    def add_collectives(self, batch: Batch, is_async: bool) -> Operation:
        self._note_stream(batch.device)
        if self._collectives and not self._collectives[0].can_take(batch):
            self.flush()
        if self._collectives:
            self._collectives[0].extend(batch)
            self._is_async |= is_async
        else:
            self._collectives, self._is_async = (batch, _Held(self, None)), is_async
        return self._collectives[1]

    def flush(self) -> None:
        messages, collectives, afterwards = self._messages, self._collectives, self.afterwards
        if not (messages or collectives):
            return
        self._messages, self._collectives, self.afterwards = {}, None, []
        try:
            with torch.cuda.stream(self._stream):
                for together in launches_of(list(messages)):
                    started = GpuMessages(together)
                    for message in together:
                        messages[message].started = started
                if collectives:
                    collectives[1].started = self._start(collectives[0], self._is_async)
        finally:
            for step in afterwards:
                step()

    def _note_stream(self, device: torch.device) -> None:
        """A call follows the stream that was current when it was made."""
        stream = torch.cuda.current_stream(device)
        if stream != self._stream:
            self.flush()
            self._stream = stream
