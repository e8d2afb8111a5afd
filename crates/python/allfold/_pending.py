"""Calls in flight."""

from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from . import _lifetime, _native, _watcher

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")


class Pending(Generic[T]):
    """A call in flight. Await it, or `wait` for it, to get its result.

    It took its place in its group's order when it was made, and advances by itself. If it is dropped
    or its await is cancelled, a receive is withdrawn. Any other call runs to its end,
    because the peers need it, and keeps its arrays alive until then.

    The group's timeout for a send or a receive runs only during a `wait` or an await. Neither `done`
    nor a callback counts as waiting.
    """

    __slots__ = ("_call",)

    def __init__(self, call: "_native.Call[T]") -> None:
        self._call = call
        _lifetime.track(call)

    def __del__(self) -> None:
        if self._call.detach():
            _watcher.keep(self._call)

    def done(self) -> bool:
        """Whether the call has ended. A receive that has can no longer be withdrawn."""
        _lifetime.let_others_run()
        return self._call.done()

    def wait(self, timeout: float | None = None) -> T:
        """Gives the call's result, or raises its error.

        After `timeout` seconds this raises `TimeoutError`. The call then goes on, as it does after
        Ctrl-C, and can be waited for again.
        """
        return self._call.wait(timeout)

    def cancel(self) -> bool:
        """Withdraws a receive or a probe that has not been seen to end, and says whether it did."""
        return self._call.cancel()

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Calls `callback` with this once it has ended: at once, or on a thread of allfold's.

        One thread runs all callbacks and wakes all awaiting tasks, so keep it short.
        """
        _watcher.when_done(self._call, partial(callback, self))

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio  # It takes longer to import than all of allfold.

        self._call.begin_wait()
        try:
            # A simulated rank has no event loop that knows of virtual time.
            while not _lifetime.is_simulated() and not self._call.done():
                woken = asyncio.get_running_loop().create_future()
                # Only this task polls the call, so a message is never taken for a cancelled one.
                _watcher.when_woken(self._call, partial(_resolve_from_thread, woken))
                yield from woken
        except asyncio.CancelledError:
            self.cancel()
            raise
        finally:
            self._call.end_wait()
        return self.wait()


def _resolve_from_thread(future: "asyncio.Future[None]") -> None:
    def resolve() -> None:
        if not future.done():
            future.set_result(None)

    with suppress(RuntimeError):  # The loop has closed.
        future.get_loop().call_soon_threadsafe(resolve)
