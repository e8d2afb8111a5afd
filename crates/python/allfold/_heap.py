"""One-sided calls, in the style of NVSHMEM and OpenSHMEM."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypeVar

from . import _lifetime, _native
from ._errors import InvalidArgumentError
from ._pending import Pending
from ._types import Array, Stream

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

Comparison: TypeAlias = Literal["==", "!=", ">=", "<="]
_Native = TypeVar("_Native", _native.Heap, _native.GpuHeap)

# NumPy lacks these types.
_SHOWN_AS = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}


@dataclass(frozen=True)
class Symmetric:
    """Names an array at the same place in every rank's heap. Index or slice it to name a part."""

    _span: _native.Span
    size: int
    dtype: str

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int | slice) -> "Symmetric":
        chosen = range(self.size)[index]
        if isinstance(chosen, int):
            chosen = range(chosen, chosen + 1)
        if chosen.step != 1:
            raise InvalidArgumentError("a part of a symmetric array cannot have a step")
        span = self._span.slice(chosen.start, chosen.start + len(chosen))
        return Symmetric(span, len(chosen), self.dtype)


@dataclass(frozen=True)
class Signal:
    """Sets the first element of `word`, or adds to it, once a put's data has arrived."""

    word: Symmetric
    value: int = 1
    _: KW_ONLY
    add: bool = False


def _native_signal(signal: Signal | None) -> tuple[_native.Span, int, bool] | None:
    return None if signal is None else (signal.word._span, signal.value, signal.add)


class _Heap(Generic[_Native]):
    def __init__(self, heap: _Native) -> None:
        self._heap: _Native = heap
        _lifetime.track(heap)

    def allocate(self, size: int, dtype: "DTypeLike") -> Symmetric:
        """Sets aside `size` zeros. Every rank must allocate the same arrays in the same order."""
        import numpy

        name = dtype if isinstance(dtype, str) and dtype in _SHOWN_AS else str(numpy.dtype(dtype))
        return Symmetric(self._heap.allocate(size, name), size, name)

    def barrier(self) -> None:
        """Returns once every rank has called it, and all their earlier calls have taken effect."""
        self._heap.barrier()

    def abort(self, reason: str = "no reason was given") -> None:
        """Fails the heap on all its ranks."""
        self._heap.abort(reason)

    def close(self) -> None:
        """Frees the heap once every rank has called this. No `local` view may be left."""
        self._heap.close()


class SymmetricHeap(_Heap[_native.Heap]):
    """Memory on each rank that any rank can reach while its owner does something else.

    Signals and atomic calls work on the first element of an array of uint64.
    """

    def local(self, array: Symmetric) -> "NDArray[Any]":
        """This rank's own copy of `array`, as a view.

        NumPy shows bfloat16 as uint16, and the 8-bit floats as uint8.
        """
        import numpy

        dtype = _SHOWN_AS.get(array.dtype, array.dtype)
        return numpy.frombuffer(memoryview(self._heap.local(array._span)), dtype)

    def put(
        self, array: Array, target: Symmetric, rank: int, *, signal: Signal | None = None
    ) -> None:
        """Copies `array` to the start of `target` on `rank`, and returns once it can be reused.

        It may not have arrived by then, and may be overtaken by later calls. The first put to an
        array can wait for the progress thread of `rank`, which checks that it has the same array.
        """
        self._heap.put(array, target._span, rank, _native_signal(signal), True)

    def put_async(
        self, array: Array, target: Symmetric, rank: int, *, signal: Signal | None = None
    ) -> Pending[None]:
        """Starts `put`."""
        return Pending(self._heap.put(array, target._span, rank, _native_signal(signal), False))

    def get(self, out: Array, source: Symmetric, rank: int) -> None:
        """Fills `out` from the start of `source` on `rank`."""
        self._heap.get(out, source._span, rank, True)

    def get_async(self, out: Array, source: Symmetric, rank: int) -> Pending[None]:
        """Starts `get`."""
        return Pending(self._heap.get(out, source._span, rank, False))

    def fetch_add(self, word: Symmetric, rank: int, amount: int) -> int:
        """Adds `amount` to `word` on `rank`, and returns its earlier value."""
        return int(self._heap.fetch_add(word._span, rank, amount, True))

    def fetch_add_async(self, word: Symmetric, rank: int, amount: int) -> Pending[int]:
        """Starts `fetch_add`."""
        return Pending(self._heap.fetch_add(word._span, rank, amount, False))

    def compare_swap(self, word: Symmetric, rank: int, expected: int, new: int) -> int:
        """Makes `word` on `rank` `new` if it is `expected`, and returns its earlier value."""
        return int(self._heap.compare_swap(word._span, rank, expected, new, True))

    def compare_swap_async(
        self, word: Symmetric, rank: int, expected: int, new: int
    ) -> Pending[int]:
        """Starts `compare_swap`."""
        return Pending(self._heap.compare_swap(word._span, rank, expected, new, False))

    def wait_until(self, word: Symmetric, comparison: Comparison, value: int) -> int:
        """Waits for this rank's `word`, and returns the value that ended the wait."""
        return int(self._heap.wait_until(word._span, comparison, value, True))

    def wait_until_async(self, word: Symmetric, comparison: Comparison, value: int) -> Pending[int]:
        """Starts `wait_until`. Its timeout runs from now, even if nobody waits for it."""
        return Pending(self._heap.wait_until(word._span, comparison, value, False))

    def fence(self) -> None:
        """Has the calls so far take effect on each rank before later ones to that same rank."""
        self._heap.fence()

    def quiet(self) -> None:
        """Returns once all of this rank's calls so far have taken effect."""
        self._heap.quiet(True)

    def quiet_async(self) -> Pending[None]:
        """Starts `quiet`."""
        return Pending(self._heap.quiet(False))


@dataclass(frozen=True)
class _DeviceView:
    __cuda_array_interface__: dict[str, object]
    owner: object


class HeapBatch:
    """Up to 1,024 puts and gets that are put on a stream together. Nothing happens until `enqueue`.

    They take effect in any order, so none should touch what another writes. A signal that follows
    them on the stream vouches for all.
    """

    def __init__(self, heap: _native.GpuHeap, stream: Stream) -> None:
        self._heap, self._stream = heap, stream
        self._copies: list[tuple[bool, Array, _native.Span, int]] = []

    def put(self, array: Array, target: Symmetric, rank: int) -> None:
        """Adds a `put`."""
        self._copies.append((True, array, target._span, rank))

    def get(self, out: Array, source: Symmetric, rank: int) -> None:
        """Adds a `get`."""
        self._copies.append((False, out, source._span, rank))

    def enqueue(self) -> Pending[None]:
        """Puts all on the stream, or none if the arguments of any are wrong. It can be repeated."""
        return Pending(self._heap.batch(self._copies, self._stream))


class GpuHeap(_Heap[_native.GpuHeap]):
    """A symmetric heap for CUDA memory. Its calls are put on a stream, and return at once."""

    def local(self, array: Symmetric) -> Array:
        """This rank's own copy of `array`, as an object with `__cuda_array_interface__`."""
        import numpy

        address, owner = self._heap.local(array._span)
        typestr = numpy.dtype(_SHOWN_AS.get(array.dtype, array.dtype)).str
        interface = {"version": 3, "shape": (array.size,), "typestr": typestr}
        return _DeviceView({**interface, "data": (address, False)}, owner)

    def put(
        self,
        array: Array,
        target: Symmetric,
        rank: int,
        *,
        signal: Signal | None = None,
        stream: Stream = None,
    ) -> Pending[None]:
        """Copies `array` to the start of `target` on `rank`. The result may be ignored."""
        return Pending(self._heap.put(array, target._span, rank, _native_signal(signal), stream))

    def get(
        self, out: Array, source: Symmetric, rank: int, *, stream: Stream = None
    ) -> Pending[None]:
        """Fills `out` from the start of `source` on `rank`. The result may be ignored."""
        return Pending(self._heap.get(out, source._span, rank, stream))

    def batch(self, *, stream: Stream = None) -> HeapBatch:
        """An empty batch of puts and gets."""
        return HeapBatch(self._heap, stream)

    def wait_until(
        self, word: Symmetric, comparison: Comparison, value: int, *, stream: Stream = None
    ) -> None:
        """Holds the stream until this rank's `word` compares so."""
        self._heap.wait_until(word._span, comparison, value, stream)

    def quiet(self) -> None:
        """Returns once all of this rank's calls so far have taken effect."""
        self._heap.quiet()
