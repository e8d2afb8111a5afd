"""Collectives on host memory."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from .._collectives import CHECK, START
from .._errors import Error
from .._native import Call, Group
from .._pending import Pending
from ._batch import Batch, Step, take
from ._errors import Errors
from ._operation import Operation, seconds_until, when_all_done
from ._queue import Queue, is_in_callback


class Host:
    """Starts a group's calls, or has them wait in its queue."""

    def __init__(self, group: Group, errors: Errors) -> None:
        self.queue, self.errors = Queue(group), errors
        self.uncopied: _Started | None = None
        """The last call that was started, if it had results to copy back."""
        self._group = group
        self._last: Call[None] | None = None

    def run(self, batch: Batch) -> None:
        """Returns once it has ended, and so have all calls before it."""
        if self.queue.holds_back():
            return self._defer(batch).wait(None)
        self._check(batch.calls[1:])
        if wait := self._wait_for_copies(batch):
            wait()
        batch.run(self._group)

    def start(self, batch: Batch) -> Operation | None:
        """Gives None if it has ended."""
        if self.queue.holds_back():
            return self._defer(batch)
        if batch.needs_thread or self._wait_for_copies(batch):
            if not is_in_callback():
                return self._defer(batch)
            # In the queue it would be behind the calls that it must go ahead of.
            self.run(batch)
            return None
        self._check(batch.calls)
        take(batch.before)
        calls = [Pending(self._group.call(START, *call)) for call in batch.calls]
        self._last, started = calls[-1]._call, _Started(self, calls, batch.after)
        if batch.after:
            self.uncopied = started
            started.when_done(started.finish)
        return started

    def drain(self) -> None:
        """Returns once the engine has all the calls, and no copy is left to make."""
        self.queue.drain()
        if uncopied := self.uncopied:
            uncopied.finish()
            self.uncopied = None

    def finish(self) -> None:
        """Returns once all calls have ended, well or not."""
        self.drain()
        if self._last:
            with suppress(Error):
                self._last.leave(None)

    def close(self) -> None:
        self.queue.leave(None)
        if self.uncopied:
            self.uncopied.finish()

    def _wait_for_copies(self, batch: Batch) -> Step | None:
        """What `batch` must wait for: the engine knows nothing of the copies around its calls."""
        if (uncopied := self.uncopied) and not uncopied.is_done():
            return uncopied.finish
        self.uncopied, last = None, self._last
        if last and (batch.before or batch.needs_thread) and not last.done():
            return partial(last.leave, None)
        return None

    def _defer(self, batch: Batch) -> Operation:
        self._check(batch.calls)
        return _Deferred(self, self.queue.submit(partial(self.run, batch)))

    def _check(self, calls: list[tuple[Any, ...]]) -> None:
        """A wrong argument is raised at the call, and before anything is sent."""
        for call in calls:
            self._group.call(CHECK, *call)


class _Queued(Operation):
    def __init__(self, host: Host) -> None:
        self._queue, self._errors = host.queue, host.errors

    def complete(self, open_gate: Step, future: "torch.futures.Future[Any]") -> None:
        def job() -> None:
            self.finish()
            open_gate()

        # A callback may wait for the future, and the callbacks of that are a part of it.
        if self.is_done() or is_in_callback():
            job()
        else:
            self._queue.complete(job, future)

    def has_failed(self) -> bool:
        return not self.finish()

    def finish(self) -> bool:
        """Waits without raising, and says whether it has succeeded."""
        try:
            self.wait(None)
        except Exception as error:  # noqa: BLE001 - whoever waits raises it
            self._errors.note_unraised(error)
            return False
        return True


class _Started(_Queued):
    def __init__(self, host: Host, calls: list[Pending[None]], after: list[Step]) -> None:
        super().__init__(host)
        self._calls = calls
        self._after = after
        self._copying = threading.Lock()

    def is_done(self) -> bool:
        if not all(call.done() for call in self._calls):
            return False
        if self._after:
            self.finish()
        return True

    def wait(self, deadline: float | None) -> None:
        for call in self._calls:
            call.wait(seconds_until(deadline))
        if self._after:
            with self._copying:
                take(self._after)

    def when_done(self, callback: Callable[[], object]) -> None:
        when_all_done(self._calls, callback)


class _Deferred(_Queued):
    def __init__(self, host: Host, outcome: Future[None]) -> None:
        super().__init__(host)
        self._outcome, errors = outcome, host.errors
        outcome.add_done_callback(lambda ended: errors.note_unraised(ended.exception()))

    def is_done(self) -> bool:
        return self._outcome.done()

    def wait(self, deadline: float | None) -> None:
        # A callback that waits for it must let it begin.
        if not (self._outcome.running() or self._outcome.done()):
            self._queue.step_aside()
        self._outcome.result(seconds_until(deadline))

    def when_done(self, callback: Callable[[], object]) -> None:
        self._outcome.add_done_callback(lambda _: callback())
