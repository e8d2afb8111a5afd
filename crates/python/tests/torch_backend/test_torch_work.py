"""Calls in flight, messages and failures."""

import os
import signal
import time
from datetime import timedelta

import allfold
import torch
import torch.distributed as dist
from torch_ranks import DEVICE, TIMEOUT, empty, on_ranks, raises, same, total, values


def signal_to(rank):
    dist.send(torch.zeros(1), rank, tag=99)


def await_signal(rank):
    dist.recv(torch.zeros(1), rank, tag=99)


def attach_gpu():
    """A group's first call on a GPU waits for all its ranks."""
    dist.all_reduce(warm := empty(1))
    warm.cpu()


def fail(call, *arguments, **keywords):
    """On a GPU, only a wait with a timeout is sure to report the failure of its own call."""
    call(*arguments, async_op=True, **keywords).wait(TIMEOUT)


@on_ranks(2)
def test_a_call_outlives_a_wait_that_times_out(rank, size):
    attach_gpu()
    found = values(rank, 100)
    if rank == 0:
        work = dist.all_reduce(found, async_op=True)
        with raises(allfold.DeadlineError, "goes on"):
            work.wait(timedelta(milliseconds=20))
        assert not work.is_completed()
        signal_to(1)
    else:
        await_signal(0)
        work = dist.all_reduce(found, async_op=True)
    while not work.is_completed():
        os.sched_yield()
    same([found, *work.result()], [total(size, 100)] * 2)


@on_ranks(3)
def test_many_calls_in_flight_keep_their_tensors(rank, size):
    outputs, works = [], []
    for salt in range(40):
        outputs.append([empty(5000) for _ in range(size)])
        works.append(dist.all_gather(outputs[-1], values(rank, 5000, salt=salt), async_op=True))
        dist.all_reduce(values(rank, 5000), async_op=True)
    for salt, work in reversed(list(enumerate(works))):
        work.wait()
        same(outputs[salt], [values(each, 5000, salt=salt) for each in range(size)])


@on_ranks(2)
def test_a_callback_of_a_future_can_wait_for_another(rank, size):
    def reduce_again(first):
        return dist.all_reduce(first.value()[0], async_op=True).get_future().wait()[0] + 1

    attach_gpu()
    if rank == 1 and DEVICE.type == "cpu":
        await_signal(0)
    work = dist.all_reduce(values(rank, (3, 4)).t(), async_op=True)
    future = work.get_future().then(reduce_again)
    if rank == 0 and DEVICE.type == "cpu":
        assert not future.done()
        signal_to(1)
    same(future.wait(), size * total(size, (3, 4)).t() + 1)


@on_ranks(3)
def test_messages_have_tags_and_sources(rank, size):
    if rank == 0:
        for tag in [7, -1, 5]:
            sources = []
            for _ in range(2):
                sources.append(dist.recv(found := empty(100_000), tag=tag))
                same(found, values(sources[-1], 100_000, salt=tag + 1))
            assert sorted(sources) == [1, 2]
    else:
        works = [dist.isend(values(rank, 100_000, salt=tag + 1), 0, tag=tag) for tag in [5, -1, 7]]
        for work in works:
            work.wait()

    after, before = (rank + 1) % size, (rank - 1) % size
    receive = dist.P2POp(dist.irecv, found := empty(100_000), before)
    send = dist.P2POp(dist.isend, values(rank, 100_000), after)
    for work in dist.batch_isend_irecv([receive, send]):
        work.wait()
    same(found, values(before, 100_000))


@on_ranks(2)
def test_a_message_of_another_length_names_its_sender(rank, size):
    if rank == 1:
        dist.send(values(rank, 3), 0, tag=1)
        dist.send(values(rank, 5), 0, tag=1)
    else:
        with raises(allfold.MismatchError, "rank 1 sent 3 elements for a tensor of 4"):
            dist.recv(empty(4), 1, tag=1)
        with raises(allfold.Error, "rank 1"):
            dist.recv(empty(4), 1, tag=1)
    dist.barrier()


@on_ranks(3)
def test_a_mismatched_tensor_names_its_rank(rank, size):
    groups = [dist.new_group() for _ in range(2)]
    for group, odd_one in zip(groups, [empty(5), empty(4, torch.int32)]):
        with raises(allfold.MismatchError, r"rank 2 \(.*\) called all_reduce"):
            fail(dist.all_reduce, odd_one if rank == 2 else empty(4), group=group)
    dist.barrier()


@on_ranks(3, dying=[1])
def test_a_killed_rank_is_named_in_every_way(rank, size):
    attach_gpu()
    if rank == 1:
        await_signal(0)
        await_signal(2)
        os.kill(os.getpid(), signal.SIGKILL)
    work = dist.all_reduce(values(rank, 100), async_op=True)
    signal_to(1)
    with raises(allfold.PeerLostError, r"rank 1 \(.*\) was lost"):
        work.wait(TIMEOUT)
    with raises(RuntimeError, r"rank 1 \(.*\) was lost"):
        work.get_future().wait()
    with raises(allfold.PeerLostError, r"rank 1 \(.*\) was lost"):
        dist.all_reduce(values(rank, 100))


@on_ranks(2, dying=[1])
def test_ddp_names_a_killed_rank(rank, size):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to(DEVICE))
    model(values(rank, 4)).sum().backward()
    loss = model(values(rank, 4)).sum()
    dist.barrier()
    if rank == 1:
        await_signal(0)
        os.kill(os.getpid(), signal.SIGKILL)
    signal_to(1)
    with raises(RuntimeError, r"rank 1 \(.*\) was lost"):
        loss.backward()
        if DEVICE.type == "cuda":
            dist.barrier()


@on_ranks(2)
def test_an_abort_ends_the_others_calls(rank, size):
    if rank == 0:
        dist.distributed_c10d._abort_process_group()
    else:
        with raises(allfold.AbortedError, r"rank 0 .*torch aborted"):
            dist.barrier()


@on_ranks(2)
def test_a_groups_timeout_names_the_rank_that_is_late(rank, size):
    group = dist.new_group(timeout=timedelta(milliseconds=300))
    if rank == 0:
        with raises(allfold.DeadlineError, "rank 1"):
            dist.barrier(group)
        signal_to(1)
    else:
        await_signal(0)


@on_ranks(2)
def test_a_receive_times_out_only_once_it_is_waited_for(rank, size):
    group = dist.new_group(timeout=timedelta(milliseconds=300))
    if rank == 1:
        return await_signal(0)
    first, second = (dist.irecv(torch.zeros(1), 1, group, tag) for tag in [1, 2])
    time.sleep(0.6)
    assert not first.is_completed()
    with raises(allfold.DeadlineError, "rank 1"):
        first.wait()
    assert not second.is_completed()
    with raises(RuntimeError, "rank 1"):
        second.get_future().wait()
    signal_to(1)
