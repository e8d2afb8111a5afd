"""`torch.compile` around DDP and around calls."""

import allfold
import torch
import torch.distributed as dist
from test_torch_training import check_on_ranks
from test_torch_work import attach_gpu, await_signal, signal_to
from torch._C import _distributed_c10d as c10d
from torch.distributed import _functional_collectives as functional
from torch_ranks import (
    DEVICE,
    IS_NEW_TORCH,
    all_gather_single,
    empty,
    on_ranks,
    raises,
    reduce_scatter_single,
    same,
    total,
    values,
)
from torch_training import new_model

# Inductor takes long on the CPU, where it runs a C++ compiler.
COMPILER = "aot_eager" if DEVICE.type == "cpu" else "inductor"


@on_ranks(2)
def test_compiled_ddp_trains(rank, size):
    model = torch.nn.parallel.DistributedDataParallel(new_model(seed=rank))
    check_on_ranks(torch.compile(model, backend=COMPILER), rank, size)


@on_ranks(2)
def test_calls_that_join_the_graph(rank, size):
    def program(own, group):
        summed, gathered, part = (
            2 * own,
            own.new_empty(4 * dist.get_world_size(group)),
            own.new_empty(4 // size),
        )
        swapped, listed = torch.empty_like(own), [torch.empty_like(own) for _ in range(size)]
        dist.all_reduce(summed, group=group)
        all_gather_single(gathered, own, group)
        reduce_scatter_single(part, own, group=group)
        dist.all_to_all_single(swapped, own, group=group)
        dist.all_gather(listed, own, group)
        return [
            summed + 1,
            gathered,
            part + dist.get_process_group_ranks(group or dist.group.WORLD)[rank],
            swapped,
            *listed,
        ]

    compiled = torch.compile(program, backend=COMPILER, fullgraph=True)
    for salt, group in enumerate([None, dist.new_group(), None]):
        own = values(rank, 4, salt=salt)
        same(compiled(own, group), program(own, group))
        same(compiled(own, group)[0], 2 * total(size, 4, salt=salt) + 1)


@on_ranks(2)
def test_calls_that_break_the_graph(rank, size):
    def program(own):
        summed, sent, reduced, received = own + 1, own + 2, own + 3, torch.empty_like(own)
        work = dist.all_reduce(summed, async_op=True)
        future = dist.all_reduce(own * 3, async_op=True).get_future()
        dist.broadcast(sent, 1)
        dist.reduce(reduced, 0)
        dist.barrier()
        sending = dist.isend(own, 1 - rank)
        dist.irecv(received, 1 - rank).wait()
        work.wait()
        sending.wait()
        assert work.is_completed() or own.is_cuda
        return [2 * summed, sent, reduced, received, future.wait()[0] + 1]

    compiled = torch.compile(program, backend="aot_eager")
    for salt in range(3):
        same(found := compiled(own := values(rank, 4, salt=salt)), program(own))
        same(found[0], 2 * (total(size, 4, salt=salt) + size))
    traced = {stats.co_filename for stats in torch._dynamo.utils.get_compilation_metrics()}
    assert not [file for file in traced if "/allfold/" in file]


@on_ranks(2)
def test_a_graph_waits_for_a_call_that_was_started_outside_it(rank, size):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def finish(tensor):
        return torch.ops._c10d_functional.wait_tensor(tensor) + 1

    attach_gpu()
    finish(empty(4))
    with functional.allow_inflight_collective_as_graph_input_ctx():
        if rank == 1:
            await_signal(0)
        dist.all_reduce(found := values(rank, 4), async_op=True)
        assert c10d._get_work_registry_size() == 1
        if rank == 0:
            signal_to(1)
        same(finish(found), total(size, 4) + 1)
        # Calls that are waited for as usual are not kept for a graph.
        dist.all_reduce(found, async_op=True).wait()
        dist.all_reduce(found)
        assert c10d._get_work_registry_size() == 0


@on_ranks(2)
def test_the_calls_that_inductor_emits(rank, size):
    calls, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
    gloo = dist.new_group(backend="gloo").group_name
    own, inputs = values(rank, 4), [values(each, 4) for each in range(size)]
    for found, expected in [
        (calls.all_gather_into_tensor_out(own, size, name, out=empty(8)), torch.cat(inputs)),
        (
            calls.all_gather_into_tensor_out(own.cpu(), size, gloo, out=empty(8).cpu()),
            torch.cat(inputs),
        ),
        (
            calls.reduce_scatter_tensor_out(own, "sum", size, name, out=empty(2)),
            sum(inputs).chunk(size)[rank],
        ),
        (calls.all_reduce_(own.clone(), "max", name), torch.maximum(*inputs)),
        (calls.all_reduce_coalesced_([own.clone()], "sum", name)[0], sum(inputs)),
        (calls.broadcast_(own.clone(), 1, name), inputs[1]),
    ]:
        same(calls.wait_tensor(found), expected)


@on_ranks(2)
def test_tensors_without_values_and_traces(rank, size):
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    def program(own):
        dist.all_reduce(summed := 2 * own)
        return summed

    assert program(torch.ones(4, device="meta")).is_meta
    with FakeTensorMode():
        assert program(torch.ones(4)).shape == (4,)
    if IS_NEW_TORCH:
        assert "allreduce" in make_fx(program)(empty(4)).code
    else:
        for trace in [make_fx(program), lambda own: torch.jit.trace(program, own)]:
            with raises(allfold.UnavailableError, "would leave this call out"):
                trace(empty(4))
    same(program(values(rank, 4)), 2 * total(size, 4))
