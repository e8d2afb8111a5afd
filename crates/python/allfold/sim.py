"""Runs a plain function on simulated ranks, with a seed and faults.

>>> def total(comm):
...     data = numpy.array([comm.rank])
...     comm.all_reduce(data)
...     return int(data[0])
>>> allfold.sim.run(total, ranks=4, seed=7).results
{0: 6, 1: 6, 2: 6, 3: 6}

Each rank is a thread, but only one runs at a time, and the seed decides which. So the same seed
gives the same run, as long as the function waits for nothing but allfold and `sleep`.
"""

import gc
import inspect
import os
import threading
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar, Unpack, cast

from . import _lifetime, _native
from ._communicator import Communicator
from ._errors import InvalidArgumentError
from ._native import Fault, inject, now, sleep
from ._types import GroupOptions

__all__ = ["Fault", "Report", "inject", "now", "run", "sleep"]

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Report(Generic[T]):
    """What a simulation did."""

    results: dict[int, T]
    """What the function returned, by rank, without the ranks in `stopped`.

    A rank that has restarted is listed by its first number, with the result of its last run.
    """
    stopped: list[int]
    """The ranks that a fault stopped for good, or that nobody admitted after a restart."""
    elapsed: float
    """The virtual time, in seconds, at which the last rank returned or stopped."""
    trace_digest: int
    """A hash of every event on the fabric. Two runs with the same one went the same way."""


def run(
    function: Callable[[Communicator], Coroutine[Any, Any, T]] | Callable[[Communicator], T],
    ranks: int,
    *,
    seed: int = 0,
    faults: Iterable[Fault] = (),
    fabric: str | os.PathLike[str] | None = None,
    ranks_per_node: int | None = None,
    time_limit: float | None = None,
    **options: Unpack[GroupOptions],
) -> Report[T]:
    """Calls `function` with each rank's communicator, and returns once all have ended.

    After a crash that lasts only a while, it is called again for that rank, once `grow` admits it.

    The first exception of any rank is raised here, with a note of the rank and the seed. `fabric`
    names a preset or a file, and `time_limit` is the virtual seconds after which the run counts as
    hung. No `ALLFOLD_*` variable affects a simulation.
    """
    if fabric is not None:
        fabric = os.fspath(Path(fabric))
    simulation = _native.Simulation(
        ranks, seed, faults, fabric, ranks_per_node, time_limit, options
    )
    processes: list[_Process] = []
    errors: list[tuple[_Process, BaseException]] = []

    def start(rank: int, handle: _native.RankThread) -> int:
        processes.append(process := _Process(function, rank, handle, errors))
        process.thread.start()
        return len(processes) - 1

    # When the collector drops a receive would otherwise change the run.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        numbers, elapsed, trace_digest = simulation.run(start)
        returned = {processes[number]: rank for rank, number in numbers}
    except Exception:
        # A rank's own error says more than the hang that it caused.
        if not errors:
            raise
        returned = {process: process.rank for process in processes}
    finally:
        raised = list(errors)
        for process in processes:
            process.end()
        if was_collecting:
            gc.enable()
    for process, error in raised:
        if process in returned:
            error.add_note(f"on simulated rank {returned[process]} of {ranks}, with seed {seed}")
            raise error
    results = {rank: cast(T, process.result) for process, rank in returned.items()}
    stopped = [rank for rank in range(ranks) if rank not in results]
    return Report(results=results, stopped=stopped, elapsed=elapsed, trace_digest=trace_digest)


class _Process:
    """One run of the function, on a thread. Its exception goes to `errors`."""

    def __init__(
        self,
        function: Callable[[Communicator], object],
        rank: int,
        handle: _native.RankThread,
        errors: "list[tuple[_Process, BaseException]]",
    ) -> None:
        self.rank, self._handle = rank, handle
        self.result: object = None
        self.thread = threading.Thread(target=self._run, args=(function, errors), daemon=True)

    def end(self) -> None:
        self._handle.end()
        if self.thread.is_alive():
            self.thread.join(1)

    def _run(self, function: Callable[[Communicator], object], errors: list[Any]) -> None:
        kept = _lifetime.this_thread.kept = []
        failure = None
        with suppress(_native.Stopped):
            try:
                self.result = _finish(function(Communicator(self._handle.take())))
            except _native.Stopped:
                raise
            except BaseException as error:  # noqa: BLE001 - `run` raises it
                failure = error
                errors.append((self, error))
            finally:
                try:
                    _lifetime.leave(kept, failure)
                finally:
                    self._handle.leave()


def _finish(result: object) -> object:
    """Runs a coroutine. In a simulation, awaiting a call never suspends it."""
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise InvalidArgumentError("the function is a generator, so none of it has run")
    if not inspect.iscoroutine(result):
        return result
    try:
        result.send(None)
    except StopIteration as end:
        return end.value
    result.close()
    raise InvalidArgumentError("a simulated rank can await only allfold's calls")
