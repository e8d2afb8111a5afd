"""The calls that torch makes on a back end, with torch's names and arguments."""

import functools
import math
import reprlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.distributed import ReduceOp

from .._collectives import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BARRIER,
    BROADCAST,
    GATHER,
    REDUCE,
    REDUCE_SCATTER,
    SCATTER,
)
from .._errors import Error, InvalidArgumentError
from .._types import Op, ScaledSum
from ._batch import CPU, REALS, Batch, device_of
from ._captures import is_capturing
from ._dispatch import Dispatch
from ._dynamo import uncompiled
from ._sparse import SparseReduction
from ._work import Work

_OPERATORS: list[tuple[Any, Op, Any]] = [
    (ReduceOp.SUM, "sum", torch.add),
    (ReduceOp.AVG, "average", None),
    (ReduceOp.PRODUCT, "product", torch.mul),
    (ReduceOp.MIN, "min", torch.minimum),
    (ReduceOp.MAX, "max", torch.maximum),
    (ReduceOp.BAND, "and", torch.bitwise_and),
    (ReduceOp.BOR, "or", torch.bitwise_or),
    (ReduceOp.BXOR, "xor", torch.bitwise_xor),
]
# An operator's hash is its number, and any other way to that takes a microsecond.
_OPS = {hash(ReduceOp(kind)): op for kind, op, _ in _OPERATORS}
_FOLDS = {op: fold for _, op, fold in _OPERATORS}
_NO_TIME = timedelta(0)
_NO_DATA = torch.empty(0, device=CPU)

Tensors = list[Tensor]


def _op(opts: Any) -> Op:
    op = opts.reduceOp
    # torch 2.11 has no other way to the factor.
    return _OPS.get(hash(op)) or ScaledSum(float(op.__getstate__()[1]))


def _timeout(opts: Any) -> float | None:
    timeout: timedelta = opts.timeout
    return timeout.total_seconds() if timeout > _NO_TIME else None


def _begin(tensors: Tensors, opts: Any) -> Batch:
    if not tensors:
        raise InvalidArgumentError("a call needs at least one tensor")
    device = device_of(tensors[0])
    return Batch(device, _timeout(opts), device)


def _folded(batch: Batch, tensors: Tensors, op: Op) -> Tensor:
    """A bounce buffer for all of a rank's tensors, which holds their reduction."""
    if not (fold := _FOLDS.get(op)):
        raise InvalidArgumentError("an average or a scaled sum takes one tensor on each rank")
    if tensors[0].is_floating_point() and tensors[0].itemsize == 1:
        raise InvalidArgumentError("a reduction of 8-bit floats takes one tensor on each rank")
    total, *others = (batch.read_all([tensor]) for tensor in tensors)
    batch.before += (functools.partial(fold, total, other, out=total) for other in others)
    for tensor in tensors:
        batch.copy_back(total, [tensor])
    return total


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise InvalidArgumentError(f"a call takes one tensor on each rank, not {len(items)}")
    return items[0]


def _overlap(first: Tensor, second: Tensor) -> bool:
    return -first.nbytes < first.data_ptr() - second.data_ptr() < second.nbytes


def _apart(batch: Batch, array: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
    """An input and an output that share no memory, as torch's may."""
    array, out = batch.read(array), batch.written(output)
    return array, batch.written_all([output]) if _overlap(array, out) else out


@uncompiled
class Calls(Dispatch):
    def try_allreduce(self, tensor: Tensor, opts: Any) -> bool:
        """Makes the commonest call, in half the time of a batch: one that blocks, on plain memory."""
        host = self._host
        if opts.asyncOp or host.queue.jobs or host.queue.overtaken or host.uncopied:
            return False
        name = REALS.get(tensor.dtype)
        if not (name and type(tensor) is Tensor and tensor.is_cpu) or profiler._is_profiler_enabled:
            return False
        if tensor.layout is not torch.strided or not tensor.is_contiguous() or tensor.is_neg():
            return False
        op, address = _OPS.get(hash(opts.reduceOp)), tensor.data_ptr()
        if not (op and address) or opts.timeout > _NO_TIME:
            return False
        self._count += 1
        try:
            self._all_reduce_at(address, tensor.numel(), name, op)
        except Error as error:
            self._errors.prepare(error)
            raise
        return True

    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        batch, op = _begin(tensors, opts), _op(opts)
        if tensors[0].is_sparse:
            batch = SparseReduction(self.communicator, tensors, op, _timeout(opts))
        elif len(tensors) == 1:
            batch.call(ALL_REDUCE, batch.updated(tensors[0]), op=op)
        else:
            batch.call(ALL_REDUCE, _folded(batch, tensors, op), op=op)
        return self._end("all_reduce", batch, opts, tensors)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work:
        batch, op = _begin(tensors, opts), _op(opts)
        # One that is listed twice is reduced once.
        for tensor in {id(it): it for it in tensors}.values():
            batch.call(ALL_REDUCE, batch.updated(tensor), op=op)
        return self._end("all_reduce", batch, opts, tensors)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        batch, root = _begin(tensors, opts), opts.rootRank
        use = batch.updated if root == self.communicator.rank else batch.read
        batch.call(REDUCE, use(_only(tensors)), op=_op(opts), root=root)
        return self._end("reduce", batch, opts, tensors)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        batch, root = _begin(tensors, opts), opts.rootRank
        if not 0 <= (index := opts.rootTensor) < len(tensors):
            raise InvalidArgumentError(f"the root tensor is {index}, but there are {len(tensors)}")
        use = batch.read if root == self.communicator.rank else batch.written
        batch.call(BROADCAST, array := use(tensors[index]), root=root)
        for tensor in tensors[:index] + tensors[index + 1 :]:
            batch.copy_back(array, [tensor])
        return self._end("broadcast", batch, opts, tensors)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        batch = _begin(inputs, opts)
        if len(outputs) != len(inputs):
            raise InvalidArgumentError(f"there are {len(outputs)} lists for {len(inputs)} inputs")
        if len(inputs) == 1:
            array, counts = batch.read(inputs[0]), self._uneven_counts(outputs[0])
        elif all(len(blocks) == len(inputs) * self.communicator.size for blocks in outputs):
            array, counts = batch.read_all(inputs), None
        else:
            raise InvalidArgumentError("each list must have a tensor for each input of each rank")
        batch.call(ALL_GATHER, array, out := batch.written_all(outputs[0]), counts=counts)
        for blocks in outputs[1:]:
            batch.copy_back(out, blocks)
        return self._end("all_gather", batch, opts, outputs if outputs[1:] else outputs[0])

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        batch = _begin(inputs, opts)
        shapes = [tensor.shape for tensor in inputs]
        if len(outputs) != (size := self.communicator.size):
            raise InvalidArgumentError(f"there are {len(outputs)} lists for {size} ranks")
        if any([tensor.shape for tensor in of_rank] != shapes for of_rank in outputs):
            raise InvalidArgumentError("each rank's list must have the shapes of the inputs")
        results = [tensor for of_rank in outputs for tensor in of_rank]
        batch.call(ALL_GATHER, batch.read_all(inputs), batch.written_all(results))
        return self._end("all_gather", batch, opts, outputs)

    def all_gather_single(self, output: Tensor, array: Tensor, opts: Any) -> Work:
        return self.all_gather_single_coalesced([output], [array], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        batch, comm = _begin(inputs, opts), self.communicator
        for output, tensor in zip(outputs, inputs, strict=True):
            array, out = batch.read(tensor), batch.written(output)
            offset = array.data_ptr() - out.data_ptr()
            is_a_block = array.dtype == out.dtype and array.nbytes * comm.size == out.nbytes
            if is_a_block and offset == comm.rank * array.nbytes:
                batch.call(ALL_GATHER, out)
            else:
                is_shared = _overlap(array, out)
                batch.call(ALL_GATHER, batch.read_all([array]) if is_shared else array, out)
        return self._end("all_gather", batch, opts, outputs)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        batch, root = _begin(inputs, opts), opts.rootRank
        array = batch.read(_only(inputs))
        blocks = self._like(array, _only(outputs)) if root == self.communicator.rank else []
        out = batch.written_all(blocks) if blocks else array.new_empty(0)
        batch.call(GATHER, array, out, root=root)
        return self._end("gather", batch, opts, blocks)

    def gather_single(self, output: Tensor, array: Tensor, opts: Any) -> Work:
        batch, root = _begin([array], opts), opts.rootRank
        out = output if root == self.communicator.rank else array.new_empty(0)
        batch.call(GATHER, *_apart(batch, array, out), root=root)
        return self._end("gather", batch, opts, [output])

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        batch, root = _begin(outputs, opts), opts.rootRank
        out = batch.written(_only(outputs))
        blocks = self._like(out, _only(inputs)) if root == self.communicator.rank else []
        array = batch.read_all(blocks) if blocks else out.new_empty(0)
        batch.call(SCATTER, array, out, root=root)
        return self._end("scatter", batch, opts, outputs)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        batch, blocks = _begin(outputs, opts), _only(inputs)
        counts = self._uneven_counts(blocks)
        array, out = batch.read_all(blocks), batch.written(_only(outputs))
        batch.call(REDUCE_SCATTER, array, out, op=_op(opts), counts=counts)
        return self._end("reduce_scatter", batch, opts, outputs)

    def reduce_scatter_single(self, output: Tensor, array: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [array], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        batch, op = _begin(inputs, opts), _op(opts)
        for output, array in zip(outputs, inputs, strict=True):
            batch.call(REDUCE_SCATTER, *_apart(batch, array, output), op=op)
        return self._end("reduce_scatter", batch, opts, outputs)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        batch = _begin(inputs, opts)
        sent, received = self._counts(inputs), self._counts(outputs)
        array, out = batch.read_all(inputs), batch.written_all(outputs)
        batch.call(ALL_TO_ALL, array, out, counts=sent, receive_counts=received)
        return self._end("all_to_all", batch, opts, outputs)

    def all_to_all_single(
        self, output: Tensor, array: Tensor, rows_out: list[int], rows_in: list[int], opts: Any
    ) -> Work:
        batch = _begin([array], opts)
        sent, received = self._row_counts(array, rows_in), self._row_counts(output, rows_out)
        counts: Any = {"counts": sent, "receive_counts": received} if rows_in or rows_out else {}
        array, out = _apart(batch, array, output)
        batch.call(ALL_TO_ALL, array, out, **counts)
        return self._end("all_to_all", batch, opts, [output])

    def barrier(self, opts: Any) -> Work:
        if is_capturing():
            # A graph has no host, so only the ranks' streams meet.
            nothing = torch.empty(0, device="cuda")
            batch = _begin([nothing], opts)
            batch.call(BARRIER, nothing)
            return self._end("barrier", batch, opts, [])
        self._guarded("barrier", [], self._devices.before_barrier, opts.asyncOp)
        batch = Batch(CPU, _timeout(opts), CPU)
        batch.call(BARRIER, _NO_DATA)
        if self._messages.are_expected():
            batch.after.append(self._messages.catch_up)
        return self._end("barrier", batch, opts, [])

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        timeout = self.communicator.timeout
        seconds = opts.timeout.total_seconds() if opts.timeout >= _NO_TIME else timeout
        self._guarded("monitored_barrier", [], self._monitor.barrier, seconds, timeout)

    def send(self, tensors: Tensors, to: int, tag: int) -> Work:
        if self._devices.carries(tensor := _only(tensors), to, tag):
            operation = self._guarded("send", tensors, self._devices.message, tensor, to, True)
        else:
            operation = self._guarded("send", tensors, self._messages.send, tensor, to, tag)
        return self._work(operation, tensors)

    def recv(self, tensors: Tensors, source: int | None, tag: int) -> Work:
        if self._devices.carries(tensor := _only(tensors), source, tag):
            operation = self._guarded("recv", tensors, self._devices.message, tensor, source, False)
        else:
            operation = self._guarded("recv", tensors, self._messages.receive, tensor, source, tag)
        return self._work(operation, tensors)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def _counts(self, blocks: Tensors) -> list[int]:
        if len(blocks) != (size := self.communicator.size):
            raise InvalidArgumentError(f"a list has {len(blocks)} tensors for {size} ranks")
        return [block.numel() for block in blocks]

    def _uneven_counts(self, blocks: Tensors) -> list[int] | None:
        counts = self._counts(blocks)
        return counts if len(set(counts)) > 1 else None

    def _like(self, own: Tensor, blocks: Tensors) -> Tensors:
        if set(counts := self._counts(blocks)) != {own.numel()}:
            raise InvalidArgumentError(f"each tensor must have {own.numel()} elements: {counts}")
        return blocks

    def _row_counts(self, tensor: Tensor, rows: list[int]) -> list[int]:
        size, total = self.communicator.size, len(tensor)
        rows = rows or [total // size] * size
        if len(rows[: size + 1]) != size or sum(rows) != total or min(rows) < 0:
            shown = reprlib.repr(rows)
            raise InvalidArgumentError(f"{total} rows do not split into {shown} for {size} ranks")
        width = math.prod(tensor.shape[1:])
        return [int(count) * width for count in rows]
