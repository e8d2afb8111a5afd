"""The thread that runs Python code when a call ends.

The progress thread must never wait for the GIL: its rank would seem frozen to the others.
"""

import itertools
import math
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import _lifetime, _native
from ._errors import InvalidArgumentError

_LAST_CALLBACKS_SECONDS = 2
# As often as the engine looks at kernels that nobody waits for.
_SWEEP_SECONDS = 0.02


class _Watcher:
    def __init__(self) -> None:
        self.queue = _native.Queue()
        self.tokens = itertools.count()
        self.callbacks: dict[int, Callable[[], object]] = {}
        self.unwatched: deque[tuple[_native.Call[Any], Callable[[], object] | None]] = deque()
        """Calls on streams, which are only looked at now and then."""
        self.sweep_at = math.inf
        self.unstarted = [threading.Thread(target=self.serve, name="allfold", daemon=True)]
        # It is older than all calls, so it leaves after them.
        _lifetime.track(self)

    def watch(self, call: "_native.Call[Any]", callback: Callable[[], object]) -> None:
        # A finaliser can get here at any point of any thread, so this takes no lock.
        token = next(self.tokens)
        self.callbacks[token] = callback
        call.notify(self.queue, token)
        self.start()

    def keep(self, call: "_native.Call[Any]", callback: Callable[[], object] | None) -> None:
        # A loop of calls must not pile up arrays until the next sweep.
        with suppress(IndexError):
            oldest = self.unwatched.popleft()
            if oldest[1] or not oldest[0].done():
                self.unwatched.appendleft(oldest)
        self.unwatched.append((call, callback))
        if self.sweep_at == math.inf:
            self.sweep_at = time.monotonic() + _SWEEP_SECONDS
            self.post(lambda: None)
            self.start()

    def post(self, callback: Callable[[], object]) -> None:
        token = next(self.tokens)
        self.callbacks[token] = callback
        self.queue.put(token)

    def start(self) -> None:
        try:
            thread = self.unstarted.pop()
        except IndexError:
            return
        thread.start()

    def leave(self, failure: str | None, /) -> None:
        """Lets the last callbacks run. One that Python's exit stopped in a library could crash it."""
        if not self.unstarted:
            is_idle = threading.Event()
            self.post(self.sweep)
            self.post(is_idle.set)
            is_idle.wait(_LAST_CALLBACKS_SECONDS)

    def serve(self) -> None:
        while True:
            try:
                if (left := self.sweep_at - time.monotonic()) <= 0:
                    self.sweep()
                elif (token := self.queue.take(left)) is not None:
                    self.callbacks.pop(token)()
            except BaseException:  # noqa: BLE001 - one user's callback must not end the others'
                traceback.print_exc()

    def sweep(self) -> None:
        self.sweep_at = time.monotonic() + _SWEEP_SECONDS
        for _ in range(len(self.unwatched)):
            try:
                call, callback = entry = self.unwatched.popleft()
            except IndexError:
                break
            if not call.done():
                self.unwatched.append(entry)
            elif callback:
                callback()
        # In this order, a call that comes meanwhile is seen here or finds no sweep planned.
        planned, self.sweep_at = self.sweep_at, math.inf
        if self.unwatched:
            self.sweep_at = planned


_watcher = _Watcher()


def _start_afresh() -> None:
    global _watcher
    _watcher = _Watcher()


os.register_at_fork(after_in_child=_start_afresh)


def when_woken(call: "_native.Call[Any]", callback: Callable[[], object]) -> None:
    """Calls `callback` once, when `call` may have ended since it was last polled."""
    _watcher.watch(call, callback)


def when_done(call: "_native.Call[Any]", callback: Callable[[], object]) -> None:
    """Calls `callback` once `call` has ended, and keeps that alive until then."""
    if _lifetime.is_simulated():
        raise InvalidArgumentError("a simulated rank has no other thread; wait for the call")
    if call.done():
        callback()
    else:
        when_woken(call, lambda: when_done(call, callback))


def keep(call: "_native.Call[Any]", callback: Callable[[], object] | None = None) -> None:
    """A `when_done` that may be late, so that no core need poll a GPU for it."""
    if call.is_on_stream:
        _watcher.keep(call, callback)
    else:
        when_done(call, callback or (lambda: None))
