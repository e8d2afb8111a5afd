"""What a work object needs of a call in flight."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._errors import InvalidArgumentError
from .._pending import Pending


def seconds_until(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0)


def when_all_done(calls: Sequence[Pending[Any]], callback: Callable[[], object]) -> None:
    """`calls` are of one group, so they end in order."""
    if calls:
        calls[-1].add_done_callback(lambda _: callback())
    else:
        callback()


class Operation(ABC):
    """Any number of threads may use it at once."""

    is_on_stream = False
    """A `wait` without a deadline only orders streams, so a future need not wait for its end."""

    @abstractmethod
    def is_done(self) -> bool:
        """Whether it has failed, or its results are usable."""

    @abstractmethod
    def wait(self, deadline: float | None) -> None:
        """Makes the results usable, or raises. At the `deadline` that is a `TimeoutError`."""

    @abstractmethod
    def when_done(self, callback: Callable[[], object]) -> None:
        """Calls `callback`, which must not block, once it has ended."""

    @abstractmethod
    def complete(
        self, open_gate: Callable[[], object], future: "torch.futures.Future[Any]"
    ) -> None:
        """Calls `open_gate` once `wait` would not block. That runs the callbacks of `future`."""

    @abstractmethod
    def has_failed(self) -> bool:
        """For one that has ended. Unlike an error that is raised, this lets no stream go on."""

    def source(self) -> int:
        raise InvalidArgumentError("only a receive has a source")
