"""What a group must do on a thread, in order: copy results back, and run callbacks.

A callback of a future may make calls, and all ranks must give those the same place among the
program's other calls, however early or late each rank's future completes. So while the queue has
jobs, new calls wait in it, and a callback's own calls go ahead of them. That is the order which a
program has on NCCL, whose futures complete at once.

A callback that was added after a later call must not go ahead of that call. Callbacks run in the
order in which they were added, so each new job adds one to the newest future, and that one passes
the queue on to another thread. The callbacks behind it are then like any code of the program's.
"""

import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from .. import _lifetime
from .._native import Group

# Each callback that blocks holds a thread. They are started only as they are needed.
_MOST_THREADS = 1024

_queues: "weakref.WeakSet[Queue]" = weakref.WeakSet()


class Queue:
    def __init__(self, group: Group) -> None:
        self.jobs: deque[Callable[[], object]] = deque()
        """The first is running."""
        self._group = group
        self._lock = threading.Lock()
        self._runner: int | None = None
        self._newest: torch.futures.Future[Any] | None = None
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "allfold", group.note_caller)
        _lifetime.track(self)
        _queues.add(self)

    def runs_here(self) -> bool:
        """Whether this thread is in a job, and so in a callback."""
        return self._runner == threading.get_ident()

    def push(
        self, job: Callable[[], object], completes: "torch.futures.Future[Any] | None" = None
    ) -> None:
        """`job` must not raise."""
        # A callback may be about to wait for it.
        self.step_aside()
        with self._lock:
            earlier, self._newest = self._newest, completes
            self.jobs.append(job)
            is_first = len(self.jobs) == 1
        if is_first:
            self.spawn(self._serve)
        elif earlier is not None:
            earlier.add_done_callback(lambda _: self.step_aside())

    def submit(self, job: Callable[[], object]) -> Future[None]:
        """Pushes a job that may raise."""
        outcome = Future[None]()

        def run() -> None:
            try:
                job()
                end = partial(outcome.set_result, None)
            except BaseException as error:  # noqa: BLE001 - whoever waits raises it
                end = partial(outcome.set_exception, error)
            # So that the next call of whoever waits finds the queue empty.
            if len(self.jobs) == 1:
                self.step_aside()
            end()

        self.push(run)
        return outcome

    def spawn(self, task: Callable[[], object]) -> None:
        """Runs `task` on a thread, in no order."""
        try:
            self._threads.submit(task)
        except RuntimeError:  # The group has been destroyed, or Python is exiting.
            task()

    def step_aside(self) -> None:
        """If this thread is in a job, lets the next ones start."""
        if self._retire():
            self.spawn(self._serve)

    def drain(self) -> None:
        if self.jobs and not self.runs_here():
            self.submit(lambda: None).result()

    def leave(self, failure: str | None, /) -> None:
        if self.jobs and failure is not None:
            self._group.abort(failure)
        self.step_aside()
        self.drain()
        self._threads.shutdown(wait=False)

    def _serve(self) -> None:
        while True:
            self._runner = threading.get_ident()
            try:
                self.jobs[0]()
            finally:
                has_more = self._retire()
            if not has_more:
                return

    def _retire(self) -> bool:
        """Ends the job of this thread, if it has one. Gives whether it must see to further jobs."""
        if not self.runs_here():
            return False
        with self._lock:
            # A job's tensors are freed only once the lock is.
            self._runner, _job, _future = None, self.jobs.popleft(), self._newest
            self._newest = self._newest if self.jobs else None
            return bool(self.jobs)


def _give_up_after_a_failure() -> None:
    """Python waits for these threads before it calls `atexit`, and they may wait for peers."""
    if error := _lifetime.failure_in(getattr(sys, "last_value", None)):
        for queue in list(_queues):
            queue.leave(_lifetime.describe(error))


threading._register_atexit(_give_up_after_a_failure)  # type: ignore[attr-defined]
