"""Errors on their way through torch."""

import copy
import sys
from collections import deque

from .. import _lifetime, _native
from .._communicator import Communicator
from .._errors import Error, InvalidArgumentError, MismatchError

Numbering = dict[int, int] | None

# When a group fails, so does each of a model's buckets, and DDP raises the first one's error.
_recent: deque[Error] = deque(maxlen=4096)


def cause(error: BaseException) -> Error | None:
    """The error of allfold's behind `error`, if there is one.

    A future, and so DDP, raises a plain `RuntimeError` that has only the text of that error.
    """
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in seen:
        if isinstance(link, Error):
            return link
        text = str(link)
        if found := next((it for it in reversed(_recent.copy()) if str(it) in text), None):
            return copy.copy(found)
        seen.append(link)
        link = link.__cause__ or link.__context__
    return None


def name_of(comm: Communicator, rank: int) -> str:
    """A rank, as the engine's errors name it."""
    in_job = comm.job_ranks[rank]
    return f"rank {rank}" if in_job == rank else f"rank {rank} (rank {in_job} of the job)"


def blaming(error: Error, comm: Communicator, ranks: list[int]) -> Error:
    error.blamed, in_job = tuple(ranks), comm.job_ranks
    error.culprits = tuple(sorted(in_job[rank] for rank in ranks))
    return error


class Errors:
    """Makes a group's errors ready for torch's users.

    `job` gives torch's number for each rank of the job, if the two may differ. They do after a shrink,
    and under another default back end, where a group is a job of its own.
    """

    def __init__(self, comm: Communicator, job: Numbering) -> None:
        self.job = job
        self._comm = comm
        self._job_ranks = comm.job_ranks
        self.has_failed = False
        """Whether it was aborted, or a call has raised anything but a wrong argument."""
        self._has_raised_mismatch = False
        self._unraised: str | None = None
        _lifetime.track(self)

    @property
    def global_ranks(self) -> list[int]:
        return [self.job[rank] for rank in self._job_ranks] if self.job else self._job_ranks

    def note_unraised(self, error: BaseException | None) -> None:
        """For an error that only allfold's own code has seen, so that the engine takes it as raised."""
        if isinstance(error, MismatchError) and not self._has_raised_mismatch:
            self._unraised = self._unraised or str(error)

    def leave(self, failure: str | None, /) -> None:
        if self._unraised:
            print(f"allfold: no call has raised this: {self._unraised}", file=sys.stderr)
            self._unraised = None
            _native.fail_at_exit()

    def prepare(self, error: Error) -> None:
        """For an error that is about to be raised."""
        self.has_failed |= not isinstance(error, InvalidArgumentError)
        if isinstance(error, MismatchError):
            self._has_raised_mismatch, self._unraised = True, None
        if vars(error).get("_is_prepared"):
            return
        vars(error)["_is_prepared"] = True
        if (job := self.job) and any(ours != torchs for ours, torchs in job.items()):
            ranks = sorted({self._comm.rank, *error.blamed})
            pairs = (f"rank {rank} is rank {self.global_ranks[rank]}" for rank in ranks)
            error.args = (f"{error} (Of this group, {' and '.join(pairs)} of torch's job.)",)
            error.culprits = tuple(sorted(job[rank] for rank in error.culprits if rank in job))
        # A copy has no traceback, which would keep tensors alive.
        _recent.append(copy.copy(error))
