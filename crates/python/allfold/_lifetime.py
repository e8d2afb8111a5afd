"""Ends a rank's calls and groups in good order: when Python exits, or a simulated rank returns."""

import atexit
import itertools
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Protocol

from . import _native

_POLL_SECONDS = 10e-6


class Resource(Protocol):
    def leave(self, failure: str | None, /) -> None:
        """Ends it. After a failure, this waits for no peer."""


class _ThisThread(threading.local):
    # A simulated rank keeps all that it has made, so that the collector cannot change the run.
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


def describe(error: BaseException) -> str:
    return f"it raised {type(error).__name__}: {error}"


def leave(resources: Iterable[Resource], error: BaseException | None) -> None:
    """The newest goes first, so a call ends before its group."""
    failure = None if error is None else describe(error)
    for resource in reversed(list(resources)):
        resource.leave(failure)


@atexit.register
def _leave_all() -> None:
    leave(_alive.copy().values(), getattr(sys, "last_value", None))
