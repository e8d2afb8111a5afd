"""Makes what one rank does alone succeed or fail on all of them."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any, Self

import numpy

from .. import (
    Communicator,
    Error,
    InvalidArgumentError,
    MismatchError,
    OutOfMemoryError,
    UnavailableError,
)


class StorageError(Error):
    """A file cannot be written or read, or is not what was saved. The group still works."""

    __module__ = "allfold.arrays"


_KINDS = (StorageError, InvalidArgumentError, UnavailableError, OutOfMemoryError, Error)


class Step:
    """A block of local work, at whose end the ranks meet. It must make no call on the group.

    Ranks talk in JSON here, so that loading has no use for pickle.
    """

    def __init__(self, comm: Communicator, call: str) -> None:
        self._comm = comm
        self._call = call
        self._terms = {"the call": call}
        self._told = b""
        self.heard: list[Any] = []
        """After the block, what each rank told, or None."""

    def tell(self, value: object) -> None:
        """Gives every rank `value`."""
        self._told = json.dumps(value).encode()

    def require_same(self, what: str, value: object) -> None:
        """Fails the step unless every rank's `value` prints alike."""
        self._terms[what] = str(value)

    def require_root(self, root: object) -> None:
        """Fails the step unless every rank names the same rank of the group."""
        if not isinstance(root, Integral) or not 0 <= int(root) < self._comm.size:
            last = self._comm.size - 1
            raise InvalidArgumentError(f"the root is {root!r}, but must be from 0 to {last}")
        self.require_same("the root", int(root))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        comm = self._comm
        if error is not None and not isinstance(error, Exception):
            comm.abort(f"{self._call} was interrupted by {type(error).__name__}")
            return
        terms = json.dumps(self._terms).encode()
        told = self._told if error is None else encode_failure(error)
        digest = int.from_bytes(hashlib.sha256(terms).digest()[:7])
        own = numpy.array([error is not None, len(told), digest, len(terms)], "int64")
        heads = numpy.empty((comm.size, len(own)), "int64")
        comm.all_gather(own, out=heads)
        failures, lengths, digests, term_lengths = heads.T.tolist()

        if failed := [rank for rank, failure in enumerate(failures) if failure]:
            first = [length * (rank == failed[0]) for rank, length in enumerate(lengths)]
            failure = self._exchange(told[: first[comm.rank]], first)[failed[0]]
            raise decode_failure(comm, self._call, failure, failed) from error
        if len(set(digests)) > 1:
            raise self._mismatch(self._exchange(terms, term_lengths))
        self.heard = self._exchange(told, lengths)

    def _exchange(self, own: bytes, lengths: list[int]) -> list[Any]:
        texts = bytearray(sum(lengths))
        if texts:
            self._comm.all_gather(own, out=texts, counts=lengths)
        bounds = pairwise(accumulate(lengths, initial=0))
        return [json.loads(texts[start:end]) if end > start else None for start, end in bounds]

    def _mismatch(self, terms: list[dict[str, str]]) -> Error:
        what = next(key for key in terms[0] if len({each.get(key) for each in terms}) > 1)
        values = [each.get(what) for each in terms]
        usual = Counter(values).most_common(1)[0][0]
        odd = [rank for rank, value in enumerate(values) if value != usual]
        message = (
            f"ranks disagree on {what}: rank {odd[0]} has {values[odd[0]]}, "
            f"where rank {values.index(usual)} has {usual}"
        )
        if what != "the call":
            message = f"{self._call} failed: {message}"
        return _blame(self._comm, MismatchError(message), odd)


def encode_failure(error: Exception) -> bytes:
    """The kind and the cause of `error`, for other ranks."""
    if isinstance(error, OSError):
        error = StorageError(str(error))
    elif isinstance(error, MemoryError):
        error = OutOfMemoryError(str(error) or "there is not enough memory")
    elif not isinstance(error, Error):
        error = Error(describe(error))
    kind = next(index for index, kind in enumerate(_KINDS) if isinstance(error, kind))
    return json.dumps([kind, str(error)]).encode()


def decode_failure(comm: Communicator, call: str, failure: Any, ranks: Sequence[int]) -> Error:
    """The error to raise for the parsed failure of the first of `ranks`."""
    kind, cause = failure
    others = f" and {len(ranks) - 1} more" if len(ranks) > 1 else ""
    return _blame(comm, _KINDS[kind](f"{call} failed on rank {ranks[0]}{others}: {cause}"), ranks)


def describe(error: BaseException) -> str:
    """The type and the message of an exception that is not allfold's."""
    return f"{type(error).__name__}: {error}"


def _blame(comm: Communicator, error: Error, ranks: Sequence[int]) -> Error:
    job_ranks = comm.job_ranks
    error.blamed = tuple(ranks)
    error.culprits = tuple(job_ranks[rank] for rank in ranks)
    return error
