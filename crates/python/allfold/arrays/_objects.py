"""Python objects between ranks, and decisions that all ranks share."""

import copyreg
import hashlib
import io
import json
import pickle
import secrets
from collections.abc import Callable
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any, TypeVar, overload

import numpy

from .. import Communicator, InvalidArgumentError, OutOfMemoryError, sim
from .._native import require_memory
from ._rows import Bytes, empty_bytes
from ._step import Step, decode_failure, describe, encode_failure

T = TypeVar("T")

# What a message from `send_object` begins with.
_OBJECT = b"allfold+"
_FAILURE = b"allfold-"
# A pickle with more bytes of arrays is measured before it is made.
_UNMEASURED_BYTES = 64 << 20


def broadcast_object(comm: Communicator, value: Any = None, root: int = 0) -> Any:
    """Gives every rank the `value` of `root`, which gets its own back uncopied."""
    return _broadcast(comm, "broadcast_object", lambda: value, root)


@overload
def agree(comm: Communicator, decision: Callable[[], T], root: int = 0) -> T: ...
@overload
def agree(comm: Communicator, decision: T, root: int = 0) -> T: ...
def agree(comm: Communicator, decision: Any, root: int = 0) -> Any:
    """Gives every rank the `decision` of `root`, so that all take the same branch.

    If it is a function, only the root calls it, and an exception is an error on every rank. The
    function must make no call on the group.
    """
    return _broadcast(comm, "agree", decision if callable(decision) else lambda: decision, root)


def elect(comm: Communicator, *, seed: int | None = None) -> int:
    """Gives every rank the same random rank.

    With a `seed`, it depends only on that and the group's size. A simulation repeats without one.
    """
    with Step(comm, "elect") as step:
        if seed is not None and not isinstance(seed, Integral):
            raise InvalidArgumentError(f"the seed must be an integer, not {seed!r}")
        step.require_same("the seed", seed)
        if comm.rank == 0:
            chance = sim.now() if comm.backend == "sim" else secrets.randbits(64)
            step.tell(str(chance if seed is None else int(seed)))
    return int.from_bytes(hashlib.sha256(step.heard[0].encode()).digest()) % comm.size


@overload
def gather_objects(comm: Communicator, value: T, root: None) -> list[T]: ...
@overload
def gather_objects(comm: Communicator, value: T, root: int = 0) -> list[T] | None: ...
def gather_objects(comm: Communicator, value: T, root: int | None = 0) -> list[T] | None:
    """Gives `root` each rank's `value` in rank order, and the others None.

    With a root of None, every rank gets the list. A rank's own value is not copied.
    """
    with Step(comm, "gather_objects") as step:
        require_root_or_all(step, root)
        own = pickled(value)
        step.tell(len(own))
    return gather_pickles(comm, "gather_objects", value, own, step.heard, root)


def send_object(comm: Communicator, value: object, to: int, tag: int = 0) -> None:
    """Sends `value` to `receive_object` on rank `to`. If it cannot be pickled, both raise."""
    # A long send waits for its receive, which this rank could never reach.
    send = comm.send_async if to == comm.rank else comm.send
    try:
        message = pickled(value, _OBJECT)
    except (InvalidArgumentError, MemoryError, OutOfMemoryError) as error:
        failure = encode_failure(error)
        send(_FAILURE + failure, to, tag)
        raise decode_failure(comm, "send_object", json.loads(failure), [comm.rank]) from error
    send(message, to, tag)


def receive_object(comm: Communicator, source: int | None = None, tag: int | None = 0) -> Any:
    """Receives the first object that matches. A `source` or `tag` of None matches any."""
    message, envelope = comm.receive_bytes(source, tag)
    if message.startswith(_FAILURE):
        failure = json.loads(message[len(_FAILURE) :])
        raise decode_failure(comm, "send_object", failure, [envelope.rank])
    if not message.startswith(_OBJECT):
        raise InvalidArgumentError(
            f"the message of rank {envelope.rank} with tag {envelope.tag} is not from send_object"
        )
    return unpickled(numpy.frombuffer(message, numpy.uint8)[len(_OBJECT) :], envelope.rank)


def require_root_or_all(step: Step, root: int | None) -> None:
    if root is None:
        step.require_same("the root", None)
    else:
        step.require_root(root)


def gather_bytes(
    comm: Communicator, own: Bytes, out: Bytes, lengths: list[int], root: int | None
) -> None:
    if root is None:
        comm.all_gather(own, out=out, counts=lengths)
    else:
        comm.gather(own, root, out=out, counts=lengths)


def gather_pickles(
    comm: Communicator,
    call: str,
    value: T,
    own: Bytes,
    lengths: list[int],
    root: int | None,
    extra_bytes: int = 0,
) -> list[T] | None:
    """Ends a gather of values whose pickles have `lengths`. `own` is that of `value`.

    Those who receive them must have room for `extra_bytes` too.
    """
    receives = root is None or root == comm.rank
    with Step(comm, call):
        require_memory(extra_bytes if receives else 0)
        everything = empty_bytes(sum(lengths) if receives else 0)
    gather_bytes(comm, own, everything, lengths, root)
    values = None
    with Step(comm, call):
        if receives:
            values = [
                value if rank == comm.rank else unpickled(everything[start:end], rank)
                for rank, (start, end) in enumerate(pairwise(accumulate(lengths, initial=0)))
            ]
    return values


def _dump(value: object, stream: Any, reduce_array: Callable[[Any], Any]) -> None:
    pickler = pickle.Pickler(stream, protocol=5)
    pickler.dispatch_table = {**copyreg.dispatch_table, numpy.ndarray: reduce_array}
    pickler.dump(value)


class _Measure:
    """The length of a pickle, found without copying any array. A broadcast view can hide terabytes."""

    def __init__(self, value: object) -> None:
        self.bytes = 0
        _dump(value, self, self._skip)

    def write(self, data: Any) -> None:
        self.bytes += memoryview(data).nbytes

    def _skip(self, array: Any) -> Any:
        self.bytes += array.nbytes
        return int, ()


def pickled(value: object, prefix: bytes = b"") -> Bytes:
    array_bytes = 0

    def reduce_array(array: Any) -> Any:
        nonlocal array_bytes
        if array_bytes <= _UNMEASURED_BYTES < array_bytes + array.nbytes:
            require_memory(_Measure(value).bytes)
        array_bytes += array.nbytes
        return array.__reduce_ex__(5)

    stream = io.BytesIO()
    stream.write(prefix)
    try:
        _dump(value, stream, reduce_array)
    except (MemoryError, OutOfMemoryError):
        raise
    except Exception as error:
        raise InvalidArgumentError(f"its object cannot be pickled ({describe(error)})") from error
    return numpy.frombuffer(stream.getbuffer(), numpy.uint8)


def unpickled(data: Bytes, source: int) -> Any:
    try:
        return pickle.loads(data.data)
    except MemoryError:
        raise
    except Exception as error:
        cause = f"the object of rank {source} cannot be unpickled ({describe(error)})"
        raise InvalidArgumentError(cause) from error


def _broadcast(comm: Communicator, call: str, make: Callable[[], Any], root: int) -> Any:
    with Step(comm, call) as step:
        step.require_root(root)
        if comm.rank == root:
            value = make()
            own = pickled(value)
            step.tell(len(own))
    with Step(comm, call):
        data = own if comm.rank == root else empty_bytes(step.heard[root])
    comm.broadcast(data, root)
    with Step(comm, call):
        if comm.rank != root:
            value = unpickled(data, root)
    return value
