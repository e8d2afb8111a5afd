"""Arrays in CUDA memory, with both ranks on the first GPU."""

import asyncio
import ctypes.util
import os
import signal

import allfold
import harness
import pytest

pytestmark = pytest.mark.skipif(not ctypes.util.find_library("cuda"), reason="there is no GPU")


class OnlyInterface:
    def __init__(self, tensor, **changes):
        self.tensor = tensor
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__ | changes


def on_streams(comm):
    import torch

    def own(dtype=torch.float32):
        return torch.full([1 << 20], comm.rank + 1, dtype=dtype, device="cuda")

    def values(tensor):
        return tensor.float().unique().tolist()

    with pytest.raises(allfold.InvalidArgumentError, match="slot_bytes must be"):
        comm.attach_gpu(0, slot_bytes=1)
    comm.attach_gpu(0, slot_bytes=1 << 20, error_grace=30, gpu_direct=False, shared_launch=None)
    assert comm.gpu_route(1 - comm.rank) == "peer memory"
    with pytest.raises(allfold.UnavailableError, match="one node"):
        comm.gpu_direct()
    with comm.register_gpu(tensor := own()):
        comm.all_reduce(tensor[8:])
        assert comm.last_algorithm == "shared-window" and values(tensor[8:]) == [3]
    comm.trim_gpu()

    for wrap, dtype in [(OnlyInterface, torch.int32), (lambda it: it, torch.bfloat16)]:
        tensor = own(dtype)
        comm.all_reduce(wrap(tensor))
        assert values(tensor) == [3]

    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        tensor, out = own(), own()
        summing = comm.all_reduce_async(tensor, stream=side)
        comm.all_reduce(OnlyInterface(tensor, stream=side.cuda_stream), "max", out=out)
        assert values(out) == [3] and summing.done()
    with pytest.raises(allfold.InvalidArgumentError, match="another stream"):
        comm.all_reduce(OnlyInterface(tensor, stream=side.cuda_stream), stream=0)
    asyncio.run(asyncio.wait_for(comm.broadcast_async(tensor := own(), 1), None))
    assert values(tensor) == [2]

    other = 1 - comm.rank
    assert comm.send_receive(own(), other, out, other).size == 1 << 20
    assert values(out) == [other + 1]

    heap = comm.gpu_heap(8 << 20)
    inbox, arrived = heap.allocate(1 << 20, "float32"), heap.allocate(1, "uint64")
    heap.put(own(), inbox, other, signal=allfold.Signal(arrived))
    heap.wait_until(arrived, "==", 1)
    assert values(torch.as_tensor(heap.local(inbox), device="cuda")) == [other + 1]
    heap.barrier()
    heap.get(out, inbox, other).wait()
    assert values(out) == [comm.rank + 1]
    heap.close()
    return True


def through_a_loss(comm):
    import torch

    def check(comm):
        tensor = torch.full([1 << 20], comm.rank + 1.0, device="cuda")
        comm.all_reduce_async(tensor).wait()
        assert tensor.unique().tolist() == [comm.size * (comm.size + 1) / 2]
        comm.barrier()

    if not comm.is_newcomer:
        with pytest.raises(allfold.PeerLostError):
            check(comm)
            if comm.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            check(comm)
        comm = comm.shrink()
        assert comm.gpu_route(1 - comm.rank) == "peer memory"
        check(comm)
        comm = comm.grow(1)
    check(comm)
    return comm.newcomers


def test_cuda_arrays_after_a_shrink_and_a_grow():
    pytest.importorskip("torch")
    assert harness.with_respawn(through_a_loss, 3) == [[1]] * 3


def test_collectives_messages_and_one_sided_calls():
    pytest.importorskip("torch")
    assert harness.on_processes(on_streams, 2) == [True, True]
