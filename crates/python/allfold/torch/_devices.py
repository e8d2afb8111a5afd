"""A group's GPU, and the communicators that carry its messages between GPUs."""

# mypy: allow-untyped-calls

import threading

import torch
from torch import Tensor

from .. import _lifetime
from .._communicator import Communicator
from .._errors import InvalidArgumentError
from .._types import GpuOptions
from ._batch import Batch
from ._captures import refuse_in_capture
from ._coalescing import Coalescing
from ._gpu import COLLECTIVE_PRIORITY, Gpu, GpuCalls
from ._gpu_messages import GpuMessages, Message
from ._operation import Operation
from ._pairs import HAS_QUEUES, Carrier, Pair

# How often a barrier that waits for replays asks whether a pair's has failed.
_ASK_SECONDS = 0.05


class Devices:
    def __init__(
        self, comm: Communicator, parent_of_pairs: Communicator, options: GpuOptions
    ) -> None:
        self._comm, self._parent_of_pairs, self._options = comm, parent_of_pairs, options
        self._gpu: Gpu | None = None
        self._has_captured = False
        self._own_carrier: Carrier | None = None
        self._pairs: dict[int, Pair] = {}
        self._paired = None if comm._group.gpu() is None else bytearray(comm.size)
        """Once the group has GPUs: for each rank, whether it is in a pair."""
        self._pairing = threading.Lock()
        self._coalescing: Coalescing | None = None
        _lifetime.track(self)

    def use(self, device: torch.device) -> Gpu:
        if self._gpu is None:
            if self._comm._group.gpu() is None:
                refuse_in_capture(
                    f'the first collective of group "{self._comm.name}", which attaches its GPUs',
                    "make one before the capture",
                )
                self._comm.attach_gpu(device.index, **self._options)
            if self._paired is None:
                self._agree_on_pairs()
            self._gpu = Gpu(device, COLLECTIVE_PRIORITY)
        self._raise_any_failure()
        return self._gpu

    def start(self, batch: Batch, is_async: bool) -> Operation:
        if self._coalescing and (coalescing := self.coalescing()):
            return coalescing.add_collectives(batch, is_async)
        return self._start(batch, is_async)

    def carries(self, tensor: Tensor, peer: int | None, tag: int) -> bool:
        """Whether a message goes from device to device."""
        if tensor.is_cuda and not (tag == 0 and peer != self._comm.rank and HAS_QUEUES):
            refuse_in_capture(
                "a message that goes through host memory",
                "use tag 0, another rank, and a CUDA_DEVICE_MAX_CONNECTIONS of at least 4",
            )
            return False
        return tensor.is_cuda

    def message(self, tensor: Tensor, peer: int | None, is_sent: bool) -> Operation:
        if peer is None:
            raise InvalidArgumentError(
                "a recv into a CUDA tensor needs a source, or a tag other than 0"
            )
        if not 0 <= peer < self._comm.size:
            raise InvalidArgumentError(f"there is no rank {peer} in a group of {self._comm.size}")
        self._raise_any_failure()
        message = Message.of(self._carrier_to(peer, tensor.device), tensor, peer, is_sent)
        coalescing = self.coalescing()
        return coalescing.add_message(message) if coalescing else GpuMessages([message])

    def coalescing(self) -> Coalescing | None:
        """What holds back this thread's calls."""
        found = self._coalescing
        return found if found and found.thread == threading.get_ident() else None

    def start_coalescing(self) -> bool:
        """Gives False if some thread has done so already."""
        if self._coalescing:
            return False
        self._coalescing = Coalescing(self._start)
        return True

    def flush(self) -> None:
        if coalescing := self.coalescing():
            coalescing.flush()

    def end_coalescing(self) -> None:
        if coalescing := self.coalescing():
            self._coalescing = None
            coalescing.flush()

    def before_barrier(self, is_async: bool) -> None:
        self.flush()
        if not is_async:
            self._wait_for_replays()
        for carrier in self._carriers():
            carrier.raise_any_failure(waits=not is_async)
        if self._gpu:
            current = torch.cuda.current_stream(self._gpu.device)
            current.wait_stream(self._gpu.side_stream)
            if not is_async:
                # Code that was written for NCCL counts on this. A failed call would hold the stream.
                self._gpu.wait()
                current.synchronize()

    def set_timeout(self, seconds: float) -> None:
        for pair in list(self._pairs.values()):
            pair.comm.set_timeout(seconds)

    def abort(self, reason: str) -> None:
        for pair in self._pairs.values():
            pair.comm.abort(reason)
        self._gpu, self._has_captured, self._own_carrier = None, False, None

    def leave(self, failure: str | None, /) -> None:
        """Lets the replays on the current stream finish, as calls in flight do."""
        # A forked child has no CUDA.
        if failure is None and (replaying := self._replaying()) and torch.cuda.is_initialized():
            stream = torch.cuda.current_stream(replaying.device)
            if not replaying.comm._group.is_released():
                replaying.comm._group.pass_stream(stream)

    def close(self) -> None:
        if self._gpu:
            self._gpu.drain()
        carriers, self._own_carrier, self._pairs = self._carriers(), None, {}
        self._has_captured = False
        for carrier in carriers:
            carrier.close()

    def _start(self, batch: Batch, is_async: bool) -> Operation:
        calls = GpuCalls(self.use(batch.device), batch, is_async)
        self._has_captured |= calls.is_captured
        calls.enqueue(self._comm._group, batch)
        return calls

    def _agree_on_pairs(self) -> None:
        """A pair that either rank has begun must stay, since a message may wait in it."""
        with self._pairing:
            paired = bytearray(self._comm.size)
            for peer in self._pairs:
                paired[peer] = paired[self._comm.rank] = 1
            self._comm.all_reduce(paired, "max")
            self._paired = paired

    def _carrier_to(self, peer: int, device: torch.device) -> Carrier:
        with self._pairing:
            if self._paired and not (self._paired[peer] and self._paired[self._comm.rank]):
                self._own_carrier = self._own_carrier or Carrier(self._comm, device)
                return self._own_carrier
            pair = self._pairs.get(peer)
            if not (pair and pair.is_ready()):
                refuse_in_capture(
                    f"the first message with rank {peer}, which attaches the GPUs of both",
                    "finish one before the capture",
                )
            if not pair or pair.is_spent():
                arguments = self._parent_of_pairs, peer, device
                pair = self._pairs[peer] = Pair(*arguments, self._options, self._comm.timeout)
            return pair

    def _carriers(self) -> list[Carrier]:
        return [*filter(None, [self._own_carrier]), *self._pairs.values()]

    def _replaying(self) -> Carrier | None:
        """Any communicator whose calls may be replayed, and its device."""
        if self._gpu and self._has_captured:
            return Carrier(self._comm, self._gpu.device)
        return next((it for it in self._carriers() if it.has_captured), None)

    def _wait_for_replays(self) -> None:
        """Only a call can tell of a failed replay, which would hold the stream for ever."""
        if replaying := self._replaying():
            with replaying.renumbering():
                stream = torch.cuda.current_stream(replaying.device)
                check = replaying.comm.check_stream_async(stream)
            while not check.done():
                check._call.pass_time(_ASK_SECONDS)
                self._raise_any_failure()
            with replaying.renumbering():
                check.wait()

    def _raise_any_failure(self) -> None:
        if self._gpu:
            self._gpu.raise_any_failure()
        if self._own_carrier or self._pairs:
            for carrier in self._carriers():
                carrier.raise_any_failure(waits=False)
