"""The allfold calls behind one call of torch's, and the copies that its tensors need."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .._communicator import Communicator
from .._errors import Error, InvalidArgumentError, MismatchError
from .._native import Raw, require_memory
from .._pending import Pending

_NUMBERS = {
    getattr(torch, name): name
    for name in (
        *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("bool", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    )
}
# Other subclasses may have no memory of their own.
_CLASSES = (Tensor, torch.nn.Parameter)


def raw(tensor: Tensor, is_reduced: bool = False, is_kept: bool = True) -> Raw:
    name = _NUMBERS.get(tensor.dtype)
    if name is None:
        if is_reduced or tensor.is_quantized:
            verb = "reduce" if is_reduced else "move"
            raise InvalidArgumentError(f"allfold cannot {verb} {tensor.dtype}; convert it first")
        name = f"uint{8 * tensor.itemsize}"
    address, size = tensor.data_ptr(), tensor.numel()
    if size and not address:
        raise InvalidArgumentError("the tensor's storage has been freed")
    # The tensor itself may be given other storage while the call runs.
    owner = tensor.untyped_storage() if is_kept else None
    return Raw(owner, address, size, name, tensor.get_device())


def _blocks(whole: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    blocks = whole.split_with_sizes([tensor.numel() for tensor in tensors])
    return [block.view(tensor.shape) for block, tensor in zip(blocks, tensors)]


class Batch:
    """Calls on host memory.

    allfold takes contiguous memory that holds the values as they are. Any other tensor, and a list
    of them, gets a stand-in, which is copied back once the calls have ended.
    """

    def __init__(self, comm: Communicator, device: torch.device, is_async: bool) -> None:
        self.gpus: list[torch.device] = []
        """The devices on whose streams the results are ordered."""
        self._comm = comm
        self._device = device
        self._is_async = is_async
        self._pending: list[Pending[Any]] = []
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._copying = threading.Lock()

    def read(self, tensor: Tensor) -> Tensor:
        """What a call reads in place of `tensor`."""
        return tensor if self._is_usable(tensor) else self.read_all([tensor])

    def written(self, tensor: Tensor) -> Tensor:
        """What a call writes in place of `tensor`."""
        return tensor if self._is_usable(tensor) else self.written_all([tensor])

    def updated(self, tensor: Tensor) -> Tensor:
        """What a call reads and writes in place of `tensor`."""
        if self._is_usable(tensor):
            return tensor
        stand_in = self.read_all([tensor])
        self._copies.append((tensor, stand_in.view(tensor.shape)))
        return stand_in

    def read_all(self, tensors: Sequence[Tensor]) -> Tensor:
        """A copy of `tensors`, end to end."""
        whole = self._room_for(tensors)
        with torch.no_grad():
            for block, tensor in zip(_blocks(whole, tensors), tensors):
                block.copy_(tensor)
        return whole

    def written_all(self, tensors: Sequence[Tensor]) -> Tensor:
        """Room for `tensors`, end to end."""
        whole = self._room_for(tensors)
        self._copies += zip(tensors, _blocks(whole, tensors))
        return whole

    def call(self, name: str, array: Tensor, out: Tensor | None = None, **arguments: Any) -> None:
        """Makes the collective call `name` of the communicator."""
        if out is not None:
            if out.dtype != array.dtype:
                raise InvalidArgumentError(f"{name} cannot turn {array.dtype} into {out.dtype}")
            arguments["out"] = self._pass(out, False)
        self._make(name, self._pass(array, "op" in arguments), arguments)

    def barrier(self) -> None:
        if self._is_async:
            self._pending.append(self._comm.barrier_async())
        else:
            self._comm.barrier()

    def end(self) -> None:
        """Follows the last call."""
        if self._copies and not self._is_async:
            self._copy_back()

    def is_done(self) -> bool:
        return all(pending.done() for pending in self._pending)

    def has_failed(self) -> bool:
        """Unlike an error that is raised, this lets no stream go on."""
        return any(pending._call.failed() for pending in self._pending)

    def settle(self) -> None:
        """Makes the results of calls that are done usable, and raises nothing."""
        if not self.has_failed():
            with suppress(Error):
                self.wait(None)

    def wait(self, deadline: float | None) -> None:
        """Makes the results usable, or raises. Any number of threads may call it."""
        for pending in self._pending:
            pending.wait(None if deadline is None else max(deadline - time.monotonic(), 0))
        if self._copies:
            self._copy_back()

    def when_ready(self, callback: Callable[[], object]) -> None:
        """Calls `callback` once `wait` would not block."""
        for pending in self._pending:
            if not pending.done():
                return pending.add_done_callback(lambda _: self.when_ready(callback))
        callback()

    def _pass(self, tensor: Tensor, is_reduced: bool) -> Raw:
        return raw(tensor, is_reduced)

    def _make(self, name: str, array: Raw, arguments: dict[str, Any]) -> None:
        if self._is_async:
            self._pending.append(getattr(self._comm, f"{name}_async")(array, **arguments))
        else:
            getattr(self._comm, name)(array, **arguments)

    def _check(self, tensor: Tensor) -> None:
        if tensor.layout is not torch.strided or tensor.is_nested:
            kind = "nested" if tensor.is_nested else tensor.layout
            raise InvalidArgumentError(f"allfold takes only dense tensors, and this is {kind}")
        if tensor.device != self._device:
            raise InvalidArgumentError(f"a call has tensors on {self._device} and {tensor.device}")

    def _is_usable(self, tensor: Tensor) -> bool:
        self._check(tensor)
        is_lazy = tensor.is_conj() or tensor.is_neg()
        return type(tensor) in _CLASSES and tensor.is_contiguous() and not is_lazy

    def _room_for(self, tensors: Sequence[Tensor]) -> Tensor:
        dtype = tensors[0].dtype
        for tensor in tensors:
            self._check(tensor)
            if tensor.dtype != dtype:
                raise InvalidArgumentError(f"a list has tensors of {dtype} and {tensor.dtype}")
        return self._allocate(sum(tensor.numel() for tensor in tensors), dtype)

    def _allocate(self, size: int, dtype: torch.dtype) -> Tensor:
        if self._device.type == "cpu":
            # An expanded tensor may have any size.
            require_memory(size * dtype.itemsize)
        return torch.empty(size, dtype=dtype, device=self._device)

    def _copy_back(self) -> None:
        # This mode may write to parameters and to inference tensors, on any thread.
        with self._copying, torch.inference_mode():
            for tensor, stand_in in self._copies:
                tensor.copy_(stand_in)
            self._copies.clear()


class Message(Batch):
    """A send or a receive in host memory. A CUDA tensor goes through it to have a tag."""

    def __init__(self, comm: Communicator, device: torch.device) -> None:
        super().__init__(comm, device, True)
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._expected: int | None = None

    def send(self, tensor: Tensor, to: int, tag: int) -> None:
        self._pending.append(self._comm.send_async(raw(self.read(tensor)), to, tag))

    def receive(self, tensor: Tensor, source: int | None, tag: int) -> None:
        self._expected = tensor.numel() * (2 if tensor.is_complex() else 1)
        self._pending.append(self._comm.receive_async(raw(self.written(tensor)), source, tag))

    def source(self) -> int:
        return int(self._pending[0].wait().rank)

    def wait(self, deadline: float | None) -> None:
        timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
        envelope = self._pending[0].wait(timeout)
        if self._expected is not None and envelope.size != self._expected:
            error = MismatchError(
                f'rank {self._comm.rank}: recv on group "{self._comm.name}" failed: rank '
                f"{envelope.rank} sent {envelope.size} elements for a tensor of {self._expected}"
            )
            error.blamed = (envelope.rank,)
            raise error
        if self._stream is None:
            super().wait(deadline)
        else:
            # The copy blocks the host, so any stream may use the tensor afterwards.
            with torch.cuda.stream(self._stream):
                super().wait(deadline)

    def when_ready(self, callback: Callable[[], object]) -> None:
        # Nothing tells when torch's future is waited for, so its timeout runs from now.
        self._pending[0]._call.begin_wait()
        super().when_ready(callback)

    def _is_usable(self, tensor: Tensor) -> bool:
        return self._stream is None and super()._is_usable(tensor)

    def _allocate(self, size: int, dtype: torch.dtype) -> Tensor:
        require_memory(size * dtype.itemsize)
        return torch.empty(size, dtype=dtype, device="cpu")
