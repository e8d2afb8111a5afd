"""What a group must do on a thread, in order: make calls that had to wait, and run callbacks.

A callback of a future may make calls, and all ranks must give those the same place among the
program's other calls, however early or late each rank's future completes. So while the queue has
jobs, new calls wait in it, and a callback's own calls go ahead of them. That is the order which a
program has on NCCL, whose futures complete at once.

A callback that was added after a later call must not go ahead of that call. Callbacks run in the
order in which they were added, so each call adds one to the futures before it. The callbacks behind
that one are *late*, and their calls wait in the queue like any of the program's.

A callback may also block on something that needs a later call, such as a lock. It is then *overtaken*:
the queue goes on without it.
"""

import sys
import threading
import time
import traceback
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from .. import _lifetime
from .._errors import AbortedError, InvalidArgumentError
from .._native import Group

# Each callback that blocks holds a thread. They are started only as they are needed.
_MOST_THREADS = 1024
_WATCH_SECONDS = 0.05
# Or half the group's timeout. A callback that is only slow gets the whole timeout, since it can make no
# call once it is overtaken.
_LONGEST_BLOCK_SECONDS = 30.0

Job = Callable[[], object]


@dataclass(eq=False)
class _Run:
    """A job that a thread has begun."""

    queue: "Queue"
    thread: int
    cpu_clock: int
    is_late: bool = False


class _ThisThread(threading.local):
    run: _Run | None = None


_this_thread = _ThisThread()
_queues: "weakref.WeakSet[Queue]" = weakref.WeakSet()


def is_in_callback() -> bool:
    """Whether this thread holds up the queue of any group, or has until now."""
    return _this_thread.run is not None


class Queue:
    def __init__(self, group: Group) -> None:
        self.jobs: deque[Job] = deque()
        """The first is running."""
        self.overtaken: dict[_Run, str] = {}
        """With the lines at which they were blocked."""
        self._group = group
        self._lock = threading.RLock()
        self._run: _Run | None = None
        self._since_last_call: list[torch.futures.Future[Any]] = []
        self._is_watched = self._has_failed = False
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "allfold", group.note_caller)
        _lifetime.track(self)
        _queues.add(self)

    def holds_back(self) -> bool:
        """Whether a call of this thread must wait in the queue."""
        run = _this_thread.run
        if run in self.overtaken:
            reason = (
                f"a callback was blocked for so long at {self.overtaken[run]} that later calls went "
                "ahead of it, so its own can no longer have the same place on all ranks"
            )
            self._group.abort(reason)
            raise AbortedError(reason)
        return bool(self.jobs) and (run is None or run is not self._run or run.is_late)

    def complete(self, job: Job, future: "torch.futures.Future[Any]") -> None:
        """Adds a job that completes `future`, and that raises nothing."""
        with self._lock:
            self._since_last_call.append(future)
            is_first = self._append(job)
        self._wake(is_first)

    def submit(self, call: Job) -> Future[None]:
        outcome = Future[None]()

        def job() -> None:
            outcome.set_running_or_notify_cancel()
            try:
                call()
                end = partial(outcome.set_result, None)
            except BaseException as error:  # noqa: BLE001 - whoever waits raises it
                end = partial(outcome.set_exception, error)
            # So that the next call of whoever waits finds the queue empty.
            if len(self.jobs) == 1:
                self.step_aside()
            end()

        with self._lock:
            earlier, self._since_last_call = self._since_last_call, []
            is_first = self._append(job)
        for future in earlier:
            future.add_done_callback(self._note_late)
        self._wake(is_first)
        return outcome

    def spawn(self, task: Job) -> None:
        """Runs `task` on a thread, in no order."""
        try:
            self._threads.submit(task)
        except RuntimeError:  # The group has been destroyed, or the main thread has ended.
            try:
                threading.Thread(target=task, name="allfold").start()
            except RuntimeError:  # Python is exiting.
                if task != self._watch:
                    task()

    def step_aside(self) -> None:
        """If this thread is in a job, lets the next ones start."""
        if self._retire(_this_thread.run):
            self.spawn(self._serve)

    def drain(self) -> None:
        if self.holds_back():
            self.submit(lambda: None).result()

    def leave(self, failure: str | None, /) -> None:
        self._has_failed |= failure is not None
        if self.jobs and failure is not None:
            self._group.abort(failure)
        self.step_aside()
        # After a failure, the program must not wait for a callback that is stuck.
        if self.jobs and not self._has_failed:
            self.submit(lambda: None).result()
        self._threads.shutdown(wait=False)

    def _append(self, job: Job) -> bool:
        self.jobs.append(job)
        return len(self.jobs) == 1

    def _wake(self, is_first: bool) -> None:
        if is_first:
            return self.spawn(self._serve)
        # A callback may be about to wait for the new job.
        self.step_aside()
        with self._lock:
            was_watched, self._is_watched = self._is_watched, True
        if not was_watched:
            self.spawn(self._watch)

    def _note_late(self, _: object) -> None:
        if (run := _this_thread.run) and run.queue is self:
            run.is_late = True

    def _serve(self) -> None:
        outer, has_more, thread = _this_thread.run, True, threading.get_ident()
        while has_more:
            self._run = _this_thread.run = run = _Run(
                self, thread, time.pthread_getcpuclockid(thread)
            )
            try:
                self.jobs[0]()
            finally:
                has_more, _this_thread.run = self._retire(run), outer
                self.overtaken.pop(run, None)

    def _retire(self, run: _Run | None) -> bool:
        """Ends the job of `run`, if it is the first. Gives whether further ones then need a thread."""
        with self._lock:
            if run is None or run is not self._run:
                return False
            # The job's tensors are freed only once the lock is.
            self._run, _job, _futures = None, self.jobs.popleft(), self._since_last_call
            self._since_last_call = self._since_last_call if self.jobs else []
            return bool(self.jobs)

    def _watch(self) -> None:
        watched, cpu_time, is_needed = None, 0, True
        began = moved = time.monotonic()
        while is_needed:
            time.sleep(_WATCH_SECONDS)
            run, now = self._run, time.monotonic()
            line = run and ("late" if run.is_late else _line_of_program(run.thread))
            if not (run and line and run is watched):
                watched, began, moved = run, now, now
            else:
                # The thread may have ended, or the group been closed.
                timeout = 0.0
                with suppress(OSError, InvalidArgumentError):
                    timeout = self._group.timeout()
                    before, cpu_time = cpu_time, time.clock_gettime_ns(run.cpu_clock)
                    moved = moved if cpu_time == before else now
                is_blocked = now - moved > min(_LONGEST_BLOCK_SECONDS, timeout / 2)
                if run.is_late or is_blocked or now - began > timeout:
                    self._overtake(run, line, now - began)
            with self._lock:
                self._is_watched = is_needed = len(self.jobs) > 1

    def _overtake(self, run: _Run, line: str, seconds: float) -> None:
        with self._lock:
            is_early = run is self._run and not run.is_late
            if is_early:
                self.overtaken[run] = line
            has_more = self._retire(run)
        if has_more:
            self.spawn(self._serve)
        if is_early:
            message = (
                f"a callback that is blocked at {line} has held up later calls for {seconds:.0f} s"
            )
            warnings.warn(f"allfold: {message}; they now go ahead", RuntimeWarning, stacklevel=1)


def _line_of_program(thread: int) -> str | None:
    """Where a thread stands. None if that is in allfold, whose waits have timeouts of their own."""
    top = sys._current_frames().get(thread)
    for frame, number in traceback.walk_stack(top) if top else []:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "allfold":
            return None
        is_futures = frame.f_globals.get("__name__") == "torch.futures"
        if package not in sys.stdlib_module_names and not is_futures:
            return f"{frame.f_code.co_filename}:{number}"
    return None


def _give_up_after_a_failure() -> None:
    """Python waits for these threads before it calls `atexit`, and they may wait for peers."""
    if error := _lifetime.failure_in(getattr(sys, "last_value", None)):
        for queue in list(_queues):
            queue.leave(_lifetime.describe(error))


threading._register_atexit(_give_up_after_a_failure)  # type: ignore[attr-defined]
