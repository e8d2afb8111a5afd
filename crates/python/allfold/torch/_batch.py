"""The allfold calls behind one call of torch's, and the copies that its tensors need."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._collectives import RECEIVE, RUN, SEND
from .._errors import InvalidArgumentError
from .._native import Group, Raw, require_memory
from .._types import Op

Step = Callable[[], object]

CPU = torch.device("cpu")

_NUMBERS = {
    getattr(torch, name): name
    for name in (
        *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("bool", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
        *("float8_e4m3fn", "float8_e5m2"),
    )
}
REALS = {dtype: name for dtype, name in _NUMBERS.items() if not dtype.is_complex}
# Other subclasses may have no memory of their own.
_CLASSES = (Tensor, torch.nn.Parameter)


def device_of(tensor: Tensor) -> torch.device:
    if tensor.is_cpu:
        return CPU
    if tensor.is_cuda:
        return tensor.device
    raise InvalidArgumentError(f"allfold takes CPU and CUDA tensors, not one on {tensor.device}")


def _is_plain(tensor: Tensor) -> bool:
    """Whether it is contiguous memory that holds the values as they are."""
    return (
        type(tensor) in _CLASSES
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
    )


def raw(tensor: Tensor, is_reduced: bool = False, is_kept: bool = True) -> Raw:
    name = _NUMBERS.get(tensor.dtype)
    if name is None:
        if is_reduced or tensor.is_quantized:
            verb = "reduce" if is_reduced else "move"
            raise InvalidArgumentError(f"allfold cannot {verb} {tensor.dtype}; convert it first")
        name = f"uint{8 * tensor.itemsize}"
    address, size = tensor.data_ptr(), tensor.numel()
    if size and not address:
        raise InvalidArgumentError(
            "the tensor has no memory: it has been freed, or is being traced"
        )
    # The tensor itself may be given other storage while the call runs.
    owner = tensor.untyped_storage() if is_kept else None
    return Raw(owner, address, size, name, tensor.get_device())


def take(steps: list[Step]) -> None:
    """Takes each of `steps`, and forgets them."""
    if steps:
        # This mode may write to parameters and to inference tensors, on any thread.
        with torch.inference_mode():
            for step in steps:
                step()
        steps.clear()


class Batch:
    """Notes what must be done, and does none of it.

    A tensor that is not plain, and a list of them, gets a bounce buffer on the device `memory`.
    That is filled by the steps `before` the calls, and copied back by those `after` them.
    """

    needs_thread = False
    """Its later calls depend on the results of earlier ones, so it can only be `run`."""

    def __init__(self, device: torch.device, timeout: float | None, memory: torch.device) -> None:
        self.device = device
        self.before: list[Step] = []
        self.calls: list[tuple[Any, ...]] = []
        """The arguments of `Group.call`, after its mode."""
        self.after: list[Step] = []
        self.tensors: list[Tensor] = []
        """All that the calls and the steps use."""
        self._timeout = timeout
        self._memory = memory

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
        bounce = self.read_all([tensor])
        self.copy_back(bounce, [tensor])
        return bounce

    def read_all(self, tensors: Sequence[Tensor]) -> Tensor:
        """A copy of `tensors`, end to end."""
        packed = self._room_for(tensors)
        self.before += (partial(block.copy_, it) for it, block in self._blocks(packed, tensors))
        return packed

    def written_all(self, tensors: Sequence[Tensor]) -> Tensor:
        """Room for `tensors`, end to end."""
        packed = self._room_for(tensors)
        self.copy_back(packed, tensors)
        return packed

    def copy_back(self, packed: Tensor, tensors: Sequence[Tensor]) -> None:
        """Has `tensors` filled from `packed`, in which they lie end to end."""
        if self._measure(tensors) != packed.numel() or tensors[0].dtype != packed.dtype:
            raise InvalidArgumentError("a rank's tensors must have the same type and length")
        for tensor in tensors:
            if not tensor.is_contiguous() and any(
                step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape)
            ):
                raise InvalidArgumentError("a call cannot write an expanded tensor; clone it first")
        for tensor, block in self._blocks(packed, tensors):
            # Through `data`, autograd sees no change, as with a tensor that a call writes itself.
            self.after.append(partial(tensor.data.copy_, block))

    def call(
        self,
        collective: int,
        array: Tensor,
        out: Tensor | None = None,
        *,
        op: Op | None = None,
        root: int = 0,
        counts: list[int] | None = None,
        receive_counts: list[int] | None = None,
    ) -> None:
        if out is not None and out.dtype != array.dtype:
            raise InvalidArgumentError(f"a call cannot turn {array.dtype} into {out.dtype}")
        arrays = self.use(array, op is not None), None if out is None else self.use(out, False)
        self.calls.append(
            (collective, *arrays, None, op, root, counts, receive_counts, self._timeout)
        )

    def message(self, tensor: Tensor, peer: int, is_sent: bool) -> None:
        """Only for a GPU."""
        array = self.use(self.read(tensor) if is_sent else self.written(tensor), False)
        kind = SEND if is_sent else RECEIVE
        self.calls.append((kind, array, None, None, None, peer, None, None, None))

    def can_take(self, later: "Batch") -> bool:
        """Whether it is the same if the calls of both lie between the steps of both."""
        if not (self.after or later.before):
            return True
        own = {it.untyped_storage().data_ptr() for it in self.tensors}
        return all(it.untyped_storage().data_ptr() not in own for it in later.tensors)

    def extend(self, later: "Batch") -> None:
        self.before += later.before
        self.calls += later.calls
        self.after += later.after
        self.tensors += later.tensors

    def use(self, tensor: Tensor, is_reduced: bool) -> Raw:
        self.tensors.append(tensor)
        # To keep GPU memory would hold every layer of a model while the host runs ahead.
        return raw(tensor, is_reduced, self._memory is CPU)

    def run(self, group: Group) -> None:
        """Does it all on this thread, in host memory."""
        take(self.before)
        for call in self.calls:
            group.call(RUN, *call)
        take(self.after)

    def _is_usable(self, tensor: Tensor) -> bool:
        return _is_plain(tensor) and tensor.device == self._memory

    def _measure(self, tensors: Sequence[Tensor]) -> int:
        if not tensors:
            raise InvalidArgumentError("a list has no tensors")
        for tensor in tensors:
            if tensor.layout is not torch.strided or tensor.is_nested:
                kind = "nested" if tensor.is_nested else tensor.layout
                raise InvalidArgumentError(f"this call takes only dense tensors, not {kind}")
            if tensor.device != self.device:
                both = f"{self.device} and {tensor.device}"
                raise InvalidArgumentError(f"a call has tensors on {both}")
            if tensor.dtype != tensors[0].dtype:
                both = f"{tensors[0].dtype} and {tensor.dtype}"
                raise InvalidArgumentError(f"a list has tensors of {both}")
        return sum(tensor.numel() for tensor in tensors)

    def _room_for(self, tensors: Sequence[Tensor]) -> Tensor:
        size = self._measure(tensors)
        if self._memory is CPU:
            # An expanded tensor may have any size.
            require_memory(size * tensors[0].itemsize)
        return torch.empty(size, dtype=tensors[0].dtype, device=self._memory)

    def _blocks(self, packed: Tensor, tensors: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        blocks = packed.detach().view(-1).split_with_sizes([it.numel() for it in tensors])
        # Only this thread can wait for the result of its functional collective.
        ready = [it.trigger_wait() if hasattr(it, "trigger_wait") else it for it in tensors]
        self.tensors += [*ready, packed]
        return [(tensor, block.view(tensor.shape)) for tensor, block in zip(ready, blocks)]
