"""A rank's handle on its group."""

from collections.abc import Sequence
from types import TracebackType
from typing import Self, Unpack

from . import _lifetime, _native, _torch_store
from ._collectives import Collectives
from ._gpus import Gpus
from ._heap import GpuHeap, SymmetricHeap
from ._messages import Messages
from ._types import GroupOptions, JobOptions, LinkOptions, OffloadStatus


class Communicator(Collectives, Messages, Gpus):
    """One rank's handle on a group of ranks. `init` gives the first.

    Every rank of a group must make the same collective calls in the same order. As a context
    manager it is closed at the end, or aborted if an exception other than `sys.exit(0)` ends the
    block.
    """

    def __init__(self, group: _native.Group) -> None:
        self._group = group
        self.rank = group.rank
        """This rank's number in the group, from 0."""
        self.size = group.size
        """The number of ranks in the group."""
        self.name = group.name
        """What errors call the group."""
        self.backend = group.backend
        """What carries the job's data, such as "shm", "tcp", "shm+tcp" or "sim"."""
        self._is_replaced = False
        _lifetime.track_group(group)

    def __repr__(self) -> str:
        return f"<allfold rank {self.rank} of {self.size} in {self.name!r}, on {self.backend}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        error = _lifetime.failure_in(error)
        if error is not None:
            self.abort(_lifetime.describe(error))
        elif not self._is_replaced:
            self.close()
        self._group.release()

    def _replace_with(self, group: _native.Group) -> "Communicator":
        """Ranks of this group may be lost from now on, so the end of a `with` waits for none."""
        self._is_replaced = True
        return Communicator(group)

    @property
    def job_ranks(self) -> list[int]:
        """Each rank's number in the whole job."""
        return self._group.job_ranks()

    @property
    def timeout(self) -> float:
        """How many seconds a call may go without progress."""
        return self._group.timeout()

    def set_timeout(self, seconds: float) -> None:
        """Changes the timeout on this rank, for the calls in flight too."""
        self._group.set_timeout(seconds)

    @property
    def last_algorithm(self) -> str | None:
        """The algorithm that ran the last collective to succeed."""
        return self._group.last_algorithm()

    @property
    def offload(self) -> OffloadStatus:
        """Whether the group has been granted the offload that it asked for, and if not, why."""
        state, reason = self._group.offload()
        return OffloadStatus(state=state, reason=reason)

    def recent_calls(self) -> list[str]:
        """The last 64 collectives that have started, and then those that wait."""
        return self._group.recent_calls()

    def split(
        self, colour: int | None, key: int = 0, **options: Unpack[GroupOptions]
    ) -> "Communicator | None":
        """Splits the group into one for each `colour`. Every rank must call it.

        New ranks are in the order of their `key`. A rank whose colour is None gets no group.
        """
        group = self._group.split(colour, key, options)
        return None if group is None else Communicator(group)

    def subset(self, ranks: Sequence[int], **options: Unpack[GroupOptions]) -> "Communicator":
        """A group of `ranks`, in the order given. Only they call it, and nobody is waited for."""
        return Communicator(self._group.subset(ranks, options))

    def duplicate(self, **options: Unpack[GroupOptions]) -> "Communicator":
        """A group of the same ranks, whose calls and messages never meet this one's."""
        return self.subset(range(self.size), **options)

    def shrink(
        self, *, without: Sequence[int] = (), **options: Unpack[GroupOptions]
    ) -> "Communicator":
        """Agrees with the other survivors on a new group, and fails this one if it has not failed.

        The ranks in `without` are left out, and are not waited for. If it raises, it can be retried.
        """
        return self._replace_with(self._group.shrink(without, options))

    @property
    def last_common_call(self) -> int | None:
        """After a `shrink`, the number of the old group's last collective that all survivors finished."""
        return self._group.last_common_call()

    def grow(self, newcomers: int, **options: Unpack[JobOptions]) -> "Communicator":
        """Starts a job of this group's ranks and that many newcomers. Every rank must call it.

        A newcomer calls `init` with `newcomer=True` or ALLFOLD_NEWCOMER=1. This group stays usable,
        also if none comes within the timeout.
        """
        return self._replace_with(self._group.grow(newcomers, options))

    @property
    def newcomers(self) -> list[int]:
        """The ranks that were new when `grow` made this job. It is empty after an ordinary start."""
        return self._group.newcomers()

    @property
    def is_newcomer(self) -> bool:
        """Whether this rank is one of the `newcomers`."""
        return self.rank in self.newcomers

    def allocate(self, size: int) -> memoryview:
        """`size` zeroed bytes that this host's ranks can map, so that calls copy nothing.

        Make an array of them with `numpy.frombuffer` or `torch.frombuffer`.
        """
        return memoryview(self._group.allocate(size))

    def symmetric_heap(self, size: int) -> SymmetricHeap:
        """Makes a heap of `size` bytes on each rank, for one-sided calls. All ranks must call it."""
        return SymmetricHeap(_native.Heap(self._group, size))

    def gpu_heap(self, size: int) -> GpuHeap:
        """A `symmetric_heap` for CUDA memory, after `attach_gpu`."""
        return GpuHeap(_native.GpuHeap(self._group, size))

    def abort(self, reason: str = "no reason was given") -> None:
        """Fails the group on all its ranks. Any thread may call it, and it waits for no peer."""
        self._group.abort(reason)

    def close(self) -> None:
        """Closes the group once all its ranks have called this, and agree on every call before.

        It is a collective, so all ranks call it or none. Without it, a group ends when it is
        collected, or when Python exits.
        """
        try:
            if not self._group.is_released():
                self.barrier()
        finally:
            self._group.release()


def init(**options: Unpack[JobOptions]) -> Communicator:
    """Joins the job that the launcher's variables describe. With none, it is a group of one.

    The keywords are the options of the configuration page, with `timeout` in seconds. After torch's
    `init_process_group`, the ranks need no launcher, and no port of their own.
    """
    return Communicator(_torch_store.join(options))


def threads(ranks: int, **options: Unpack[LinkOptions]) -> list[Communicator]:
    """Starts a job within this process. Give each rank to a thread or an asyncio task."""
    return [Communicator(group) for group in _native.threads(ranks, options)]
