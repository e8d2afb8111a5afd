"""What counts as an array."""

import array
import ctypes
import gc
import time
import weakref

import allfold
import harness
import numpy as np
import pytest


class OnlyDLPack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


class OldDLPack(OnlyDLPack):
    def __init__(self, inner):
        super().__init__(inner)
        self.__dlpack__ = lambda stream=None: inner.__dlpack__()


class NewerDLPack(OnlyDLPack):
    def __init__(self, inner):
        super().__init__(inner)
        capsule = inner.__dlpack__(max_version=(1, 0))
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        pointer_of = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
        ctypes.c_uint32.from_address(pointer_of(capsule, b"dltensor_versioned")).value = 2
        self.__dlpack__ = lambda **_: capsule


def read_only(values):
    values = np.array(values)
    values.flags.writeable = False
    return values


@pytest.mark.parametrize(
    "wrap",
    [
        lambda it: it,
        memoryview,
        np.ctypeslib.as_ctypes,
        OnlyDLPack,
        OldDLPack,
        lambda it: OnlyDLPack(it.reshape(3, 1, 2)),
        lambda it: it.reshape(3, 1, 2),
    ],
)
def test_each_protocol_is_written_in_place(wrap):
    def total(comm):
        values = np.arange(8, dtype="int32")
        comm.all_reduce(wrap(values[1:7]))
        return values.tolist()

    assert harness.on_threads(total, 2) == [[0, 2, 4, 6, 8, 10, 12, 7]] * 2


def test_scalars_and_the_standard_library_s_buffers():
    def total(comm):
        buffers = np.array(2.5), ctypes.c_short(3), array.array("d", [4]), bytearray(b"\x05")
        for buffer in (*buffers, np.zeros((0, 3))[:, ::2], OnlyDLPack(np.zeros(0))):
            comm.all_reduce(buffer)
        return buffers[0], buffers[1].value, buffers[2][0], buffers[3][0]

    assert harness.on_threads(total, 2) == [(5, 6, 8, 10)] * 2


def test_a_read_only_array_can_be_an_input():
    out = np.zeros(2, int)
    allfold.init().all_reduce(read_only([1, 2]), out=out)
    assert out.tolist() == [1, 2]


class OnGpu:
    def __init__(self, **changes):
        interface = {"shape": (2, 2), "typestr": "<f4", "data": (0, False), "version": 3}
        self.__cuda_array_interface__ = interface | changes


SQUARE = np.ones((4, 4))


@pytest.mark.parametrize(
    ("values", "keywords", "words"),
    [
        (SQUARE[:, 1], {}, "strided"),
        (SQUARE.T, {}, "transposed"),
        (SQUARE[::-1], {}, "strided"),
        (np.broadcast_to(1.0, 4), {"out": np.ones(4)}, "strided"),
        (OnlyDLPack(SQUARE[:, ::2]), {}, "strided"),
        (NewerDLPack(SQUARE), {}, "version 2 of DLPack"),
        (OnGpu(strides=(4, 8)), {}, "strided"),
        (OnGpu(mask=SQUARE), {}, "mask"),
        (OnGpu(typestr="|O"), {}, "no type"),
        (OnGpu(shape=(-1,)), {}, "shape"),
        (np.ma.ones(2), {}, "mask"),
        (read_only([1]), {}, "read-only"),
        (OnlyDLPack(read_only([1])), {}, "read-only"),
        (b"text", {}, "read-only"),
        (np.ones(2, np.dtype("f4").newbyteorder()), {}, "byte order"),
        (np.ones(2, object), {}, "Python objects"),
        (np.ones(2, "i4,O"), {}, "Python objects"),
        (np.ones(2, "datetime64[s]"), {}, "does not share its memory"),
        (np.ones(2, "S2"), {}, "can be reduced"),
        (np.ones(2, complex), {"op": "max"}, "complex"),
        (np.ones(2, bool), {"op": "average"}, "booleans"),
        (np.ones(2), {"op": "xor"}, "integers"),
        (np.ones(2), {"op": "median"}, "'median'; use sum"),
        (np.ones(9, "u1")[1:].view("f4"), {}, "aligned"),
        (np.ones(2), {"out": np.ones(2, "f4")}, "different types"),
        (np.ones(2), {"out": np.ones(3)}, "3"),
        (SQUARE[:2], {"out": SQUARE[1:3]}, "overlap"),
        (np.ones(2), {"stream": 0}, "no stream"),
        ([1, 2], {}, "a list is no array"),
    ],
)
def test_what_cannot_be_reduced_is_refused_and_the_group_goes_on(values, keywords, words):
    comm = allfold.init()
    for call in (comm.all_reduce, comm.all_reduce_async):
        with pytest.raises(allfold.InvalidArgumentError, match=words):
            call(values, **keywords).wait()
    comm.barrier()


def test_a_dropped_call_keeps_its_array_until_it_ends():
    first, second = allfold.threads(2)
    values = np.ones(1 << 20)
    alive = weakref.ref(values)
    first.all_reduce_async(values)
    del values
    gc.collect()
    assert alive() is not None

    values = np.ones(1 << 20)
    second.all_reduce(values)
    assert set(values) == {2}
    give_up = time.monotonic() + harness.HANG_SECONDS
    while alive() is not None:
        assert time.monotonic() < give_up
        time.sleep(0.01)


def test_a_buffer_in_use_cannot_be_resized():
    comm, buffer = allfold.init(), bytearray(4)
    receiving = comm.receive_async(buffer)
    with pytest.raises(BufferError):
        buffer.clear()
    assert receiving.cancel()
    buffer.clear()


@pytest.mark.parametrize(("name", "overflow"), [("float8_e4m3fn", "nan"), ("float8_e5m2", "inf")])
def test_8_bit_floats_go_by_dlpack_and_do_not_saturate(name, overflow):
    torch = pytest.importorskip("torch")
    dtype = getattr(torch, name)
    first, second = allfold.threads(2)
    own, other = (torch.tensor([-1.5, torch.finfo(dtype).max]).to(dtype) for _ in range(2))
    pending = first.all_reduce_async(own)
    second.all_reduce(other)
    pending.wait()
    assert str(own.tolist()) == str(other.tolist()) == f"[-3.0, {overflow}]"


def test_tensors_go_by_dlpack():
    torch = pytest.importorskip("torch")
    first, second = allfold.threads(2)
    own, other = (torch.ones(1 << 22, dtype=torch.bfloat16) for _ in range(2))
    first.all_reduce_async(own)
    own.data = torch.zeros(1)  # The call must keep the storage that it was given.
    second.all_reduce(other)
    assert other.unique().tolist() == [2]
    for tensor, words in [
        (torch.tensor(1 + 2j).conj().imag, "negated"),
        (torch.ones(1, requires_grad=True), "detach"),
    ]:
        with pytest.raises(allfold.InvalidArgumentError, match=words):
            second.all_reduce(tensor)
