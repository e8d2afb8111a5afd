"""Calls in CUDA graphs. Ranks that share the GPU are proxied, and a rank alone is device-driven."""

import os
import signal

import allfold.torch
import torch
import torch.distributed as dist
from test_torch_cuda import on_gpus
from test_torch_work import attach_gpu, await_signal, signal_to
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch_ranks import (
    DEVICE,
    all_gather_single,
    empty,
    raises,
    reduce_scatter_single,
    same,
    total,
    values,
)

REPLAYS = 100


def captured(program):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = program()
    return graph, result


def check_ddp(rank):
    def trainer():
        torch.manual_seed(rank)
        layers = nn.Linear(32, 600), nn.Tanh(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 1)
        model = nn.parallel.DistributedDataParallel(
            nn.Sequential(*layers).to(DEVICE), bucket_cap_mb=0.05
        )
        optimiser = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.5)

        def step():
            optimiser.zero_grad()
            loss = (model(inputs) - inputs[:, :1]).square().mean()
            loss.backward()
            optimiser.step()
            return loss.detach()

        # DDP times its first ten steps with events.
        for _ in range(11):
            step()
        return model, step

    inputs, side = values(rank, (16, 32)), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        (eager, eager_step), (graphed, step) = trainer(), trainer()
    graph, loss = captured(step)
    losses = set()
    for salt in range(REPLAYS):
        inputs.copy_(values(rank, (16, 32), salt=salt))
        graph.replay()
        same(loss, eager_step(), salt)
        losses.add(loss.item())
    assert len(losses) > REPLAYS // 2
    same(list(graphed.parameters()), list(eager.parameters()))


def check_compiled(rank, size):
    def program(own):
        return functional.all_reduce(2 * own, "sum", dist.group.WORLD) + 1

    compiled, replay, replays = (
        torch.compile(program, mode="reduce-overhead", fullgraph=True),
        torch.cuda.CUDAGraph.replay,
        [],
    )
    torch.cuda.CUDAGraph.replay = lambda graph: replays.append(replay(graph))
    for salt in range(REPLAYS + 2):
        same(compiled(values(rank, 1000, salt=salt)), 2 * total(size, 1000, salt=salt) + 1)
    assert len(replays) >= REPLAYS


def check_collectives(rank, size):
    def program(is_async):
        def make(call, *arguments):
            if work := call(*arguments, async_op=is_async):
                work.wait()

        def blocks():
            return [torch.zeros_like(own) for _ in range(size)]

        summed, strided, reduced, spread = 1 * own, (1 * own).t(), 1 * own, 1 * own
        whole, part, swapped = torch.cat(blocks()), torch.zeros_like(own[:1]), 0 * own
        listed, gathered, exchanged, (scattered, *_), (block, *_) = (blocks() for _ in range(5))
        make(dist.all_reduce, summed)
        make(dist.all_reduce, strided)
        make(dist.reduce, reduced, 0)
        make(dist.broadcast, spread, size - 1)
        make(dist.barrier)
        make(all_gather_single, whole, own)
        make(reduce_scatter_single, part, own)
        make(dist.all_to_all_single, swapped, own)
        make(dist.all_gather, listed, own)
        make(dist.gather, own, None if rank else gathered, 0)
        make(dist.scatter, scattered, None if rank else listed, 0)
        make(dist.reduce_scatter, block, listed)
        make(dist.all_to_all, exchanged, listed)
        make(dist.all_reduce_coalesced, coalesced := [1 * own, 2 * own])
        doubled = dist.all_reduce(2 * own, async_op=True).get_future().wait()[0]
        work = dist.all_reduce(forgotten := 3 * own, async_op=True)
        results = [summed, strided, spread, whole, part, swapped, scattered, block, doubled]
        results += [*listed, *gathered, *exchanged, *coalesced, *([] if rank else [reduced])]
        return work, [*results, forgotten]

    attach_gpu()
    own = values(rank, (size, 50))
    for is_async in [False, True]:
        graph, (work, found) = captured(lambda is_async=is_async: program(is_async))
        assert work.is_completed() and work.wait()
        for salt in range(5):
            own.copy_(values(rank, (size, 50), salt=salt))
            graph.replay()
            dist.barrier()
            work, expected = program(is_async)
            work.wait()
            same(found, expected, (is_async, salt))
            same(found[-1], 3 * total(size, (size, 50), salt=salt))


@on_gpus(1)
def test_a_captured_ddp_step_alone(rank, size):
    check_ddp(rank)


@on_gpus(2)
def test_a_captured_ddp_step_on_two_ranks(rank, size):
    check_ddp(rank)


@on_gpus(1)
def test_reduce_overhead_alone(rank, size):
    check_compiled(rank, size)


@on_gpus(2)
def test_reduce_overhead_on_two_ranks(rank, size):
    check_compiled(rank, size)


@on_gpus(1)
def test_every_collective_is_captured_alone(rank, size):
    check_collectives(rank, size)


@on_gpus(2)
def test_every_collective_is_captured_on_two_ranks(rank, size):
    check_collectives(rank, size)


@on_gpus(3)
def test_messages_are_captured(rank, size):
    def program():
        found = [torch.zeros_like(own) for _ in range(3)]
        for work in [dist.isend(own, after), dist.irecv(found[0], before)]:
            work.wait()
        ring = [dist.P2POp(dist.isend, 2 * own, after), dist.P2POp(dist.irecv, found[1], before)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        if rank < 2:
            dist.recv(found[2], 0) if rank else dist.send(3 * own, 1)
        return found

    own, after, before = values(rank, 1000), (rank + 1) % size, (rank - 1) % size
    # These two keep a group of their own.
    if rank < 2:
        dist.recv(empty(1), 0) if rank else dist.send(empty(1), 1)
    attach_gpu()
    graph, found = captured(program)
    for salt in range(10):
        own.copy_(values(rank, 1000, salt=salt))
        graph.replay()
        dist.barrier()
        sent = values(before, 1000, salt=salt)
        same(found, [sent, 2 * sent, (3 if rank == 1 else 0) * sent])


@on_gpus(2)
def test_what_cannot_be_captured_is_refused_and_spoils_nothing(rank, size):
    def program():
        with raises(allfold.InvalidArgumentError, "first collective.*before the capture"):
            dist.all_reduce(own)
        with raises(allfold.InvalidArgumentError, "first message.*before the capture"):
            dist.isend(own, 1 - rank)
        with raises(allfold.InvalidArgumentError, "through host memory"):
            dist.isend(own, 1 - rank, tag=1)
        with raises(allfold.InvalidArgumentError, "sparse"):
            dist.all_reduce(sparse)
        return own + 1

    own, sparse = values(rank, 10), values(rank, 10).to_sparse()
    graph, found = captured(program)
    graph.replay()
    dist.all_reduce(found)
    same(found, total(size, 10) + size)


def fail_a_replay(rank, program):
    graph, _ = captured(program)
    graph.replay()
    dist.barrier()
    if rank == 1:
        await_signal(0)
        os.kill(os.getpid(), signal.SIGKILL)
    graph.replay()
    signal_to(1)
    return graph


@on_gpus(2, dying=[1])
def test_a_failed_replay_raises_at_a_barrier(rank, size):
    attach_gpu()
    own = empty(100)
    _graph = fail_a_replay(rank, lambda: dist.all_reduce(own))
    with raises(allfold.PeerLostError, "rank 1"):
        dist.barrier()
    torch.cuda.synchronize()


@on_gpus(2, dying=[1])
def test_a_failed_replay_raises_at_the_next_call(rank, size):
    attach_gpu()
    own = empty(100)
    _graph = fail_a_replay(rank, lambda: dist.all_reduce(own))
    with raises(allfold.PeerLostError, "rank 1"):
        dist.all_reduce(own, async_op=True).wait(dist.default_pg_timeout)
    torch.cuda.synchronize()


@on_gpus(2, dying=[1])
def test_a_failed_replay_of_a_pair_raises_at_a_barrier(rank, size):
    def program():
        dist.send(own, 0) if rank else dist.recv(own, 1)

    own = empty(100)
    program()
    _graph = fail_a_replay(rank, program)
    with raises(allfold.PeerLostError, "rank 1"):
        dist.barrier()
    torch.cuda.synchronize()


@on_gpus(2)
def test_a_group_is_destroyed_under_a_running_graph(rank, size):
    attach_gpu()
    own = values(rank, 100)
    graph, _ = captured(lambda: dist.all_reduce(own, dist.ReduceOp.MAX))
    torch.cuda._sleep(rank * 10**8)
    for _ in range(10):
        graph.replay()
    dist.destroy_process_group()
    same(own, values(0, 100).maximum(values(1, 100)))
    del graph
    torch.cuda.synchronize()
