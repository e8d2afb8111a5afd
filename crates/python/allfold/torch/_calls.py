"""The methods that torch calls on a back end. Their names and arguments are torch's."""

import math
import reprlib
import warnings
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._communicator import Communicator
from .._errors import InvalidArgumentError
from .._gpus import Registration
from .._types import GpuOptions, Op, ScaledSum
from ._batch import Batch, Message, raw
from ._gpu import Gpu, GpuBatch
from ._pairs import HAS_QUEUES, GpuMessage, Pair
from ._work import Work

NAME = "allfold"
DEVICE_TYPES = ("cpu", "cuda")

_CPU = torch.device("cpu")
_OPS: dict[object, Op] = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "average",
    ReduceOp.PRODUCT: "product",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "and",
    ReduceOp.BOR: "or",
    ReduceOp.BXOR: "xor",
}
_TAG_BITS = 0xFFFF_FFFF  # torch's tags are signed.

Tensors = list[Tensor]


def _op(opts: Any) -> Op:
    # torch 2.11 has no other way to the factor.
    kind, factor = opts.reduceOp.__getstate__()
    return _OPS.get(kind) or ScaledSum(float(factor))


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise InvalidArgumentError(f"a call takes one tensor on each rank, not {len(items)}")
    return items[0]


def _device_of(tensor: Tensor) -> torch.device:
    if tensor.is_cpu or tensor.is_cuda:
        return tensor.device
    raise InvalidArgumentError(f"allfold takes CPU and CUDA tensors, not one on {tensor.device}")


def _overlap(first: Tensor, second: Tensor) -> bool:
    return -first.nbytes < first.data_ptr() - second.data_ptr() < second.nbytes


def _apart(batch: Batch, array: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
    """An input and an output that share no memory, as torch's may."""
    array, out = batch.read(array), batch.written(output)
    return array, batch.written_all([output]) if _overlap(array, out) else out


class Calls:
    def __init__(self, communicator: Communicator, gpu_options: GpuOptions) -> None:
        self.communicator = communicator
        self._gpu_options = gpu_options
        # Pairs are made at any time, so their parent must never gain a GPU.
        self._parent_of_pairs = communicator.duplicate(
            name=communicator.name, offload="off", algorithm="auto"
        )
        self._pairs: dict[int, Pair] = {}
        self._gpu: Gpu | None = None
        self._coalesced: list[Batch] | None = None

    def getBackendName(self) -> str:
        return NAME

    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        batch = self._begin(tensors, opts)
        batch.call("all_reduce", batch.updated(_only(tensors)), op=_op(opts))
        return self._end(batch, tensors)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work:
        batch, op = self._begin(tensors, opts), _op(opts)
        for tensor in tensors:
            batch.call("all_reduce", batch.updated(tensor), op=op)
        return self._end(batch, tensors)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        batch, root = self._begin(tensors, opts), opts.rootRank
        use = batch.updated if root == self.communicator.rank else batch.read
        batch.call("reduce", use(_only(tensors)), op=_op(opts), root=root)
        return self._end(batch, tensors)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        batch, root = self._begin(tensors, opts), opts.rootRank
        use = batch.read if root == self.communicator.rank else batch.written
        batch.call("broadcast", use(_only(tensors)), root=root)
        return self._end(batch, tensors)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        batch, blocks = self._begin(inputs, opts), _only(outputs)
        counts = self._uneven_counts(blocks)
        array, out = batch.read(_only(inputs)), batch.written_all(blocks)
        batch.call("all_gather", array, out, counts=counts)
        return self._end(batch, blocks)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        batch = self._begin(inputs, opts)
        shapes = [tensor.shape for tensor in inputs]
        if any([tensor.shape for tensor in of_rank] != shapes for of_rank in outputs):
            raise InvalidArgumentError("each rank's list must have the shapes of the inputs")
        results = [tensor for of_rank in outputs for tensor in of_rank]
        batch.call("all_gather", batch.read_all(inputs), batch.written_all(results))
        return self._end(batch, results)

    def all_gather_single(self, output: Tensor, array: Tensor, opts: Any) -> Work:
        return self.all_gather_single_coalesced([output], [array], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        batch, comm = self._begin(inputs, opts), self.communicator
        for output, tensor in zip(outputs, inputs, strict=True):
            array, out = batch.read(tensor), batch.written(output)
            offset = array.data_ptr() - out.data_ptr()
            is_a_block = array.dtype == out.dtype and array.nbytes * comm.size == out.nbytes
            if is_a_block and offset == comm.rank * array.nbytes:
                batch.call("all_gather", out)
            else:
                is_shared = _overlap(array, out)
                batch.call("all_gather", batch.read_all([array]) if is_shared else array, out)
        return self._end(batch, outputs)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        batch, root = self._begin(inputs, opts), opts.rootRank
        array = batch.read(_only(inputs))
        blocks = self._like(array, _only(outputs)) if root == self.communicator.rank else []
        out = batch.written_all(blocks) if blocks else array.new_empty(0)
        batch.call("gather", array, out, root=root)
        return self._end(batch, blocks)

    def gather_single(self, output: Tensor, array: Tensor, opts: Any) -> Work:
        batch, root = self._begin([array], opts), opts.rootRank
        out = output if root == self.communicator.rank else array.new_empty(0)
        batch.call("gather", *_apart(batch, array, out), root=root)
        return self._end(batch, [output])

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        batch, root = self._begin(outputs, opts), opts.rootRank
        out = batch.written(_only(outputs))
        blocks = self._like(out, _only(inputs)) if root == self.communicator.rank else []
        array = batch.read_all(blocks) if blocks else out.new_empty(0)
        batch.call("scatter", array, out, root=root)
        return self._end(batch, outputs)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        batch, blocks = self._begin(outputs, opts), _only(inputs)
        counts = self._uneven_counts(blocks)
        array, out = batch.read_all(blocks), batch.written(_only(outputs))
        batch.call("reduce_scatter", array, out, op=_op(opts), counts=counts)
        return self._end(batch, outputs)

    def reduce_scatter_single(self, output: Tensor, array: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [array], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        batch, op = self._begin(inputs, opts), _op(opts)
        for output, array in zip(outputs, inputs, strict=True):
            batch.call("reduce_scatter", *_apart(batch, array, output), op=op)
        return self._end(batch, outputs)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        batch = self._begin(inputs, opts)
        sent, received = self._counts(inputs), self._counts(outputs)
        array, out = batch.read_all(inputs), batch.written_all(outputs)
        batch.call("all_to_all", array, out, counts=sent, receive_counts=received)
        return self._end(batch, outputs)

    def all_to_all_single(
        self, output: Tensor, array: Tensor, rows_out: list[int], rows_in: list[int], opts: Any
    ) -> Work:
        batch = self._begin([array], opts)
        sent, received = self._row_counts(array, rows_in), self._row_counts(output, rows_out)
        counts = {"counts": sent, "receive_counts": received} if rows_in or rows_out else {}
        array, out = _apart(batch, array, output)
        batch.call("all_to_all", array, out, **counts)
        return self._end(batch, [output])

    def barrier(self, opts: Any) -> Work:
        for pair in list(self._pairs.values()):
            pair.raise_any_failure(waits=not opts.asyncOp)
        if self._gpu and not opts.asyncOp:
            # Code that was written for NCCL counts on this. A failed call would hold the stream.
            self._gpu.wait()
            torch.cuda.current_stream(self._gpu.device).synchronize()
        is_timed = opts.timeout > timedelta(0)
        batch = Batch(self.communicator, _CPU, opts.asyncOp or is_timed)
        batch.barrier()
        work = self._end(batch, [])
        if is_timed and not opts.asyncOp:
            work.wait(opts.timeout)
        return work

    def send(self, tensors: Tensors, to: int, tag: int) -> Work:
        if self._stays_on_gpu(_only(tensors), to, tag):
            return self._end(GpuMessage(self._pair(to, tensors[0]), tensors[0], True), tensors)
        message = Message(self.communicator, _device_of(tensors[0]))
        message.send(tensors[0], to, tag & _TAG_BITS)
        return self._end(message, tensors)

    def recv(self, tensors: Tensors, source: int | None, tag: int) -> Work:
        if self._stays_on_gpu(_only(tensors), source, tag):
            if source is None:
                raise InvalidArgumentError(
                    "a recv into a CUDA tensor needs a source, or a tag other than 0"
                )
            return self._end(GpuMessage(self._pair(source, tensors[0]), tensors[0], False), tensors)
        message = Message(self.communicator, _device_of(tensors[0]))
        message.receive(tensors[0], source, tag & _TAG_BITS)
        return self._end(message, tensors)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def register(self, tensor: Tensor) -> Registration:
        if not (tensor.is_cuda and tensor.is_contiguous()):
            raise InvalidArgumentError("only a contiguous CUDA tensor can be registered")
        self._use_gpu(tensor.device)
        return self.communicator.register_gpu(raw(tensor))

    def start_coalescing(self, device: torch.device | None = None) -> None:
        self._coalesced = []

    def end_coalescing(self, device: torch.device | None = None) -> Work:
        batches, self._coalesced = self._coalesced, None
        return Work(batches or [], [])

    def set_timeout(self, timeout: timedelta) -> None:
        warnings.warn("an allfold group keeps the timeout that it was made with", stacklevel=2)

    def abort(self) -> None:
        for comm in [self.communicator, *(pair.comm for pair in self._pairs.values())]:
            comm.abort("torch aborted its process group")
        self._gpu = None
        self.shutdown()

    def shutdown(self) -> None:
        # No barrier: programs also get here after an error, and on some ranks only.
        self.communicator._group.release()
        if self._gpu:
            self._gpu.drain()
        while self._pairs:
            self._pairs.popitem()[1].close()
        self._parent_of_pairs._group.release()

    def _stays_on_gpu(self, tensor: Tensor, peer: int | None, tag: int) -> bool:
        return tensor.is_cuda and tag == 0 and peer != self.communicator.rank and HAS_QUEUES

    def _pair(self, peer: int, tensor: Tensor) -> Pair:
        self._raise_any_failure()
        if peer not in self._pairs or self._pairs[peer].is_spent():
            self._pairs[peer] = Pair(self._parent_of_pairs, peer, tensor.device, self._gpu_options)
        return self._pairs[peer]

    def _begin(self, tensors: Tensors, opts: Any) -> Batch:
        device = _device_of(tensors[0]) if tensors else _CPU
        if device == _CPU:
            return Batch(self.communicator, device, opts.asyncOp)
        return GpuBatch(self.communicator, self._use_gpu(device), opts.asyncOp)

    def _use_gpu(self, device: torch.device) -> Gpu:
        if self._gpu is None:
            if self.communicator._group.gpu() is None:
                self.communicator.attach_gpu(device.index, **self._gpu_options)
            self._gpu = Gpu(device)
        self._raise_any_failure()
        return self._gpu

    def _raise_any_failure(self) -> None:
        if self._gpu:
            self._gpu.raise_any_failure()
        for pair in list(self._pairs.values()):
            pair.raise_any_failure(waits=False)

    def _end(self, batch: Batch, results: Tensors) -> Work:
        batch.end()
        if self._coalesced is not None:
            self._coalesced.append(batch)
        return Work((batch,), results)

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
