"""The all-reduce of sparse tensors: each rank gathers all the entries, and adds them up."""

import math
import zlib

import torch
from torch import Tensor

from .._collectives import ALL_GATHER, RUN
from .._communicator import Communicator
from .._errors import InvalidArgumentError, MismatchError
from .._native import Group, require_memory
from .._types import Op
from ._batch import CPU, Batch, raw
from ._errors import blaming, name_of


def _form(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} with {tensor.sparse_dim()} sparse dimensions"


class SparseReduction(Batch):
    """It goes through host memory, since the host must learn how many entries there are."""

    needs_thread = True

    def __init__(
        self, comm: Communicator, tensors: list[Tensor], op: Op, timeout: float | None
    ) -> None:
        super().__init__(CPU, timeout, CPU)
        first = tensors[0]
        if any(not it.is_sparse or _form(it) != _form(first) for it in tensors):
            raise InvalidArgumentError("a rank's tensors must have the same layout, type and shape")
        # PyTorch would do the rounding, and some of its versions saturate.
        if first.is_floating_point() and first.itemsize == 1:
            raise InvalidArgumentError(
                f"allfold cannot reduce sparse {first.dtype}; convert it first"
            )
        is_integer = not (first.is_floating_point() or first.is_complex())
        if op != "sum" and (op != "average" or is_integer):
            raise InvalidArgumentError("sparse tensors can only be summed, or averaged if floats")
        self.tensors = tensors
        self._comm, self._op = comm, op

    def run(self, group: Group) -> None:
        first = self.tensors[0]
        with torch.no_grad():
            # Halves are added as floats, and rounded once.
            is_half = first.dtype in (torch.float16, torch.bfloat16)
            wide = torch.float32 if is_half else first.dtype
            own = sum((it.to(CPU, wide) for it in self.tensors[1:]), first.to(CPU, wide)).coalesce()
            entries = self._count_entries(group, own)
            indices = self._gather(group, own.indices().t(), entries).t()
            values = self._gather(group, own.values(), entries)
            # On torch 2.11, `sparse_coo_tensor` warns whatever it is told about checks.
            layout = {"dtype": wide, "layout": torch.sparse_coo, "device": CPU}
            total = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(
                own.sparse_dim(), own.dense_dim(), own.shape, indices, values, **layout
            ).coalesce()
            total = (total / group.size if self._op == "average" else total).to(first.dtype)
        for tensor in self.tensors:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(total.to(tensor.device, copy=True))
        if first.is_cuda:
            # So that any stream may use the result.
            torch.cuda.current_stream(first.device).synchronize()

    def _count_entries(self, group: Group, own: Tensor) -> list[int]:
        form = _form(self.tensors[0])
        header = torch.tensor([[own._nnz(), zlib.crc32(f"{form} {self._op}".encode())]], device=CPU)
        entries, forms = self._gather(group, header, [1] * group.size).t().tolist()
        if len(set(forms)) > 1:
            usual = max(forms, key=forms.count)
            is_tie = 2 * forms.count(usual) <= len(forms)
            blamed = [rank for rank, it in enumerate(forms) if is_tie or it != usual]
            comm, odd = self._comm, " and ".join(name_of(self._comm, it) for it in blamed)
            error = MismatchError(
                f'{name_of(comm, comm.rank)}: a sparse all_reduce on group "{comm.name}" failed: its '
                f"operator, type or shape differs on {odd}. Here it is the {self._op} of {form}."
            )
            group.abort(f"the ranks disagree on a sparse all_reduce of {form}")
            raise blaming(error, comm, blamed)
        return list(entries)

    def _gather(self, group: Group, own: Tensor, rows: list[int]) -> Tensor:
        width = math.prod(own.shape[1:])
        require_memory(sum(rows) * width * own.itemsize)
        gathered, counts = own.new_empty((sum(rows), *own.shape[1:])), [it * width for it in rows]
        arrays = raw(own.contiguous()), raw(gathered)
        group.call(RUN, ALL_GATHER, *arrays, None, None, 0, counts, None, self._timeout)
        return gathered
