"""Ends a rank's calls and groups in good order: when Python exits, or a simulated rank returns."""

import atexit
import functools
import itertools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol

from . import _native
from ._errors import Error

_POLL_SECONDS = 10e-6


class Resource(Protocol):
    def leave(self, failure: str | None, /) -> None:
        """Ends it. After a failure, this waits for no peer."""


class _ThisThread(threading.local):
    # What a simulated rank has made, in order.
    kept: list[Resource] | None = None


this_thread = _ThisThread()
_numbers = itertools.count()
_alive: "weakref.WeakValueDictionary[int, Resource]" = weakref.WeakValueDictionary()


def is_simulated() -> bool:
    return this_thread.kept is not None


def let_others_run() -> None:
    """Virtual time would stand still for a simulated rank that polls in a loop."""
    if is_simulated():
        _native.sleep(_POLL_SECONDS)


def track(resource: Resource) -> None:
    kept = this_thread.kept
    if kept is None:
        _alive[next(_numbers)] = resource
    else:
        kept.append(resource)


def track_group(group: Resource) -> None:
    _prepare_exit(os.getpid())
    track(group)


def failure_in(error: BaseException | None) -> BaseException | None:
    """`error`, unless it only asks to exit with status 0."""
    if isinstance(error, SystemExit) and isinstance(error.code, int | None) and not error.code:
        return None
    return error


def describe(error: BaseException) -> str:
    line = traceback.format_exception_only(error)[0].strip()
    return f"it raised {line.encode(errors='backslashreplace').decode()}"


def leave(resources: Iterable[Resource], error: BaseException | None) -> None:
    """The newest goes first, so a call ends before its group."""
    error = failure_in(error)
    failure = None if error is None else describe(error)
    resources = list(resources)
    for group in resources:
        if isinstance(group, _native.Group):
            group.begin_leaving(error is not None)
    # The timeouts of all sends run at once, and not one after the other.
    for call in resources:
        if isinstance(call, _native.Call):
            call.begin_wait()
            call.done()
    for resource in reversed(resources):
        with suppress(Error):
            resource.leave(failure)


@atexit.register
def _leave_all() -> None:
    _native.end_program()
    leave(_alive.copy().values(), sys.exception() or getattr(sys, "last_value", None))


def _fail_after_a_mismatch() -> None:
    # A child that is failing already keeps its own status.
    if _native.end_jobs() and failure_in(sys.exception()) is None:
        for stream in sys.stdout, sys.stderr:
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        os._exit(1)


@functools.cache
def _prepare_exit(_pid: int) -> None:
    """A forked child of `multiprocessing` ends without `atexit`."""
    if "multiprocessing.util" in sys.modules and sys.modules["multiprocessing"].parent_process():
        finalize = sys.modules["multiprocessing.util"].Finalize
        finalize(None, _leave_all, exitpriority=0)
        # Last, once its queues have been flushed and its children joined.
        finalize(None, _fail_after_a_mismatch, exitpriority=-1000)
