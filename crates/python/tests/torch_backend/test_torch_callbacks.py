"""Callbacks of futures that make calls, or that block. On a GPU they run at once, so these do not."""

import concurrent.futures
import random
import threading
import time
import warnings
from datetime import timedelta

import allfold
import torch
import torch.distributed as dist
from test_torch_work import await_signal, signal_to
from torch_ranks import TIMEOUT, on_ranks, raises, same, total, values


def start(tensor, group=None):
    return dist.all_reduce(tensor, group=group, async_op=True).get_future()


def reduce_again(future):
    """All of these calls look alike, so a wrong order gives a wrong sum and no error."""
    return dist.all_reduce(future.value()[0] + 1, async_op=True).get_future().wait()


@on_ranks(3)
def test_the_calls_of_callbacks_have_one_order_however_late_each_rank_is(rank, size):
    dawdling, futures, expected = random.Random(rank), [], []
    for salt in range(150):
        time.sleep(dawdling.choice([0, 0, 0, 0.002]))
        future = dist.all_reduce(values(rank, 4, salt=salt), async_op=True).get_future()
        time.sleep(dawdling.choice([0, 0, 0, 0.001]))
        futures.append(future.then(reduce_again).then(reduce_again))
        expected.append([size * (size * (total(size, 4, salt=salt) + 1) + 1)])
        if salt % 7 == 0:
            dist.all_reduce(found := values(rank, 4))
            same(found, total(size, 4))
    same(torch.futures.wait_all(futures), expected)


@on_ranks(2)
def test_a_callback_that_is_added_late_comes_after_the_calls_made_by_then(rank, size):
    # One rank's futures are complete when it adds the callback, and the other's are not.
    if rank == 1:
        await_signal(0)
    first = dist.all_reduce(values(rank, 4), async_op=True).get_future()
    later = [dist.all_reduce(values(rank, 4, salt=it), async_op=True).get_future() for it in [1, 2]]
    if rank == 1:
        torch.futures.wait_all([first, *later])
    # It may wait for a later future, too.
    chained = first.then(lambda done: [*later[1].wait(), *reduce_again(done)])
    if rank == 0:
        signal_to(1)
    same(chained.wait(), [total(size, 4, salt=2), size * (total(size, 4) + 1)])
    same(later[0].wait(), [total(size, 4, salt=1)])


@on_ranks(2)
def test_futures_do_not_make_groups_wait_for_each_other(rank, size):
    groups = [dist.new_group(), dist.new_group()]
    futures = [
        dist.all_reduce(values(rank, 4), group=group, async_op=True).get_future()
        for group in (groups[::-1] if rank else groups)
        for _ in range(3)
    ]
    same(torch.futures.wait_all(futures), [[total(size, 4)]] * 6)


@on_ranks(2)
def test_callbacks_of_combined_futures_keep_that_order(rank, size):
    def collected():
        return torch.futures.collect_all([start(torch.ones(1)) for _ in range(3)])

    def coalesced():
        with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
            dist.broadcast(torch.ones(1), 0, async_op=True)
            dist.broadcast(torch.ones(1), 1, async_op=True)
        return manager.works[0].get_future()

    def asked_for_twice():
        work = dist.all_reduce(torch.ones(1), async_op=True)
        return [work.get_future(), work.get_future()][0]

    dawdling = random.Random(rank)
    for make in [collected, coalesced, asked_for_twice] * 40:
        time.sleep(dawdling.choice([0, 0.001]))
        inner = make().then(lambda _: start(torch.ones(1)).wait())
        outer = start(torch.tensor([100.0]))
        assert (inner.wait()[0].item(), outer.wait()[0].item()) == (2, 200)


@on_ranks(2)
def test_a_callback_goes_from_group_to_group(rank, size):
    first, second, dawdling = dist.new_group(), dist.new_group(), random.Random(rank)

    def through_both(done):
        return (
            start(done.value()[0], second)
            .then(lambda it: start(it.value()[0], first).wait())
            .wait()
        )

    futures = []
    for number in range(30):
        time.sleep(dawdling.choice([0, 0.001]))
        futures.append(start(torch.tensor([number]), first).then(through_both))
    assert [it[0].item() for it in torch.futures.wait_all(futures)] == list(range(0, 240, 8))


@on_ranks(2)
def test_an_async_call_in_a_callback_does_not_block(rank, size):
    def go_on(done):
        work = dist.all_reduce(done.value()[0], async_op=True)
        signal_to(1)
        work.wait()

    if rank == 0:
        future = start(found := torch.ones(1)).then(go_on)
        signal_to(1)
        future.wait()
    else:
        await_signal(0)
        dist.all_reduce(found := torch.ones(1))
        await_signal(0)
        dist.all_reduce(found)
    assert found.item() == 4


@on_ranks(2)
def test_later_calls_overtake_a_callback_that_waits_for_them(rank, size):
    for makes_a_call in [False, True]:
        group, lock = dist.new_group(), threading.Lock()

        def take_lock(_, group=group, lock=lock, makes_a_call=makes_a_call):
            with lock:
                return makes_a_call and dist.all_reduce(torch.ones(1), group=group)

        if rank == 1:
            await_signal(0)
            dist.all_reduce(torch.ones(1), group=group)
            dist.all_reduce(found := torch.ones(1), group=group)
        else:
            group.set_timeout(timedelta(seconds=2))
            with lock, warnings.catch_warnings(record=True) as caught:
                future = start(torch.ones(1), group).then(take_lock)
                signal_to(1)
                dist.all_reduce(found := torch.ones(1), group=group)
                dist.barrier()
                while not caught:
                    time.sleep(0.01)
            assert "test_torch_callbacks.py" in str(caught[0].message)
        if rank == 1:
            dist.barrier()
        elif makes_a_call:
            with raises(RuntimeError, "same place on all ranks"):
                future.wait()
            with raises(allfold.AbortedError, "a callback was blocked"):
                dist.barrier(group)
        else:
            future.wait()
        assert found.item() == 2


@on_ranks(2)
def test_a_callback_that_is_only_slow_keeps_its_place(rank, size):
    def dawdle(done):
        for _ in range(30):
            time.sleep(0.1)
        return reduce_again(done)

    dist.group.WORLD.set_timeout(timedelta(seconds=5.5) if rank == 0 else TIMEOUT)
    time.sleep(0.1 * rank)
    inner = start(torch.ones(1)).then(dawdle)
    outer = start(torch.tensor([100.0]))
    assert (inner.wait()[0].item(), outer.wait()[0].item()) == (6, 200)


@on_ranks(2)
def test_a_future_that_is_asked_for_as_its_call_ends_keeps_the_order(rank, size):
    set_result = concurrent.futures.Future.set_result

    def set_late(future, value):
        time.sleep(0.1 * rank)
        set_result(future, value)

    concurrent.futures.Future.set_result = set_late
    work = dist.all_reduce(torch.ones(1).to_sparse(), async_op=True)
    time.sleep(0.05)
    inner = work.get_future().then(lambda _: start(torch.ones(1)).wait())
    time.sleep(0.02)
    outer = start(torch.tensor([100.0]))
    assert (inner.wait()[0].item(), outer.wait()[0].item()) == (2, 200)
