"""Timeouts, and what errors tell."""

import time
from datetime import timedelta

import allfold.torch
import torch
import torch.distributed as dist
from test_torch_work import await_signal, fail, signal_to
from torch_ranks import DEVICE, IS_NEW_TORCH, TIMEOUT, empty, on_ranks, raises, same, total, values

SHORT = timedelta(milliseconds=200)


def new_group(timeout, **keywords):
    """On a GPU, a group's first call waits for all ranks, for the group's timeout."""
    dist.all_reduce(empty(1), group=(group := dist.new_group(timeout=TIMEOUT, **keywords)))
    dist.barrier(group)
    dist.distributed_c10d._set_pg_timeout(timeout, group)
    return group


def release_others(leader):
    """Ranks that wait in a collective instead would be found to be in a deadlock."""
    if dist.get_rank() != leader:
        return await_signal(leader)
    for other in set(range(dist.get_world_size())) - {leader}:
        signal_to(other)


def error_of(call, *arguments, **keywords):
    try:
        call(*arguments, **keywords)
    except RuntimeError as error:
        return error
    raise AssertionError("it has succeeded")


@on_ranks(2)
def test_a_calls_own_timeout_may_be_shorter(rank, size):
    def blocking(group):
        options = dist.AllreduceOptions()
        options.timeout, options.asyncOp = SHORT, False
        group.allreduce([torch.ones(1)], options).wait()

    for call in [
        blocking,
        lambda group: group.allreduce(empty(4), timeout=SHORT).wait(TIMEOUT),
        lambda group: group.allgather([empty(4), empty(4)], empty(4), SHORT).wait(TIMEOUT),
        lambda group: dist.barrier(group, async_op=True, timeout=SHORT).get_future().wait(),
    ]:
        group = new_group(TIMEOUT)
        if rank == 0:
            with raises(RuntimeError, "after 200ms.*rank 1"):
                call(group)
        release_others(0)


@on_ranks(2)
def test_a_calls_own_timeout_may_be_longer(rank, size):
    group = new_group(SHORT)
    time.sleep(0.6 * rank)
    dist.barrier(group, timeout=TIMEOUT)
    time.sleep(0.6 * rank)
    group.allreduce(found := values(rank, 4), timeout=TIMEOUT).wait()
    same(found, total(size, 4))
    time.sleep(0.6 * rank)
    message = (dist.isend if rank else dist.irecv)(word := torch.full((1,), rank), 1 - rank, group)
    assert message.wait(TIMEOUT) and word.item() == 1
    # Nor do short waits add up to the group's timeout.
    if rank == 0:
        message = dist.irecv(word, 1, group)
        for _ in range(8):
            with raises(allfold.DeadlineError, "goes on"):
                message.wait(SHORT / 2)
        signal_to(1)
        message.wait(TIMEOUT)
    else:
        await_signal(0)
        dist.send(word, 0, group)


@on_ranks(2)
def test_a_groups_timeout_can_be_changed(rank, size):
    group = new_group(SHORT)
    group.set_timeout(TIMEOUT)
    assert group._get_backend(DEVICE).options._timeout == TIMEOUT
    time.sleep(0.6 * rank)
    dist.all_reduce(found := values(rank, 4), group=group)
    same(found, total(size, 4))
    dist.distributed_c10d._set_pg_timeout(SHORT, group)
    if rank == 0:
        with raises(allfold.DeadlineError, "200ms"):
            dist.recv(torch.zeros(1), 1, group)
        with raises(allfold.DeadlineError, "after 200ms"):
            dist.barrier(group)
    release_others(0)


@on_ranks(3)
def test_an_error_has_the_groups_description_and_both_ranks(rank, size):
    group = dist.new_group([1, 2], group_desc="data parallel")
    if rank > 0:
        error = error_of(fail, dist.all_reduce, empty(rank), group=group)
        own = f"rank {rank - 1} (rank {rank} of the job): all_reduce #"
        assert str(error).startswith(own) and 'on group "data parallel" failed' in str(error), error
        assert (error.blamed, error.culprits) == ((0, 1), (1, 2))


@on_ranks(3, backend="gloo")
def test_under_another_default_an_error_has_torchs_ranks(rank, size):
    group = dist.new_group([1, 2], backend="allfold", group_desc="pair")
    if rank == 1:
        error = error_of(group.barrier(timeout=SHORT).wait)
        assert '"pair"' in str(error) and "rank 0 is rank 1 and rank 1 is rank 2" in str(error)
        assert (error.blamed, error.culprits) == ((1,), (2,))
    dist.barrier()


@on_ranks(3)
def test_the_blamed_rank_can_be_had_through_ddp(rank, size):
    group = dist.new_group()
    layers = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
    model = torch.nn.parallel.DistributedDataParallel(layers, process_group=group)
    if rank == 2:
        await_signal(0)
        await_signal(1)
    else:
        loss = model(torch.ones(4)).sum()
        group.set_timeout(SHORT)
        error = error_of(loss.backward)
        cause = allfold.torch.cause(error)
        assert isinstance(cause, allfold.DeadlineError) and cause.blamed == (2,), error
        wrapped = ValueError("a framework's own")
        wrapped.__cause__ = error
        assert allfold.torch.cause(wrapped).blamed == (2,)
        signal_to(2)
    assert allfold.torch.cause(RuntimeError("another's")) is None
    dist.barrier()


@on_ranks(2)
def test_a_work_says_that_it_has_failed(rank, size):
    group = dist.new_group()
    good, bad = (
        dist.all_reduce(torch.ones(it), group=group, async_op=True) for it in [1, 1 + rank]
    )
    while not bad.is_completed():
        time.sleep(0.001)
    assert good.is_success() and not bad.is_success()
    assert isinstance(bad.exception(), allfold.MismatchError)


@on_ranks(4)
def test_a_monitored_barrier_lists_the_ranks_that_are_late(rank, size):
    def barrier(timeout):
        if IS_NEW_TORCH:
            dist.monitored_barrier(timeout=timeout, wait_all_ranks=True)
        else:
            dist.group.WORLD.monitored_barrier(timeout, wait_all_ranks=True)

    # The time counts from when rank 0 comes.
    time.sleep(0 if rank else 1.5)
    barrier(5 * SHORT)
    for turn in range(2):
        # The late ranks come once the others have given up, and the group still works.
        if rank % 2 == turn:
            error = error_of(barrier, 5 * SHORT)
            assert isinstance(error, allfold.DeadlineError) and error.blamed == (1, 3), error
        dist.barrier()
    barrier(TIMEOUT)
    dist.barrier()
    dist.group.WORLD.set_timeout(SHORT if rank else TIMEOUT)
    if rank > 0:
        assert error_of(barrier, SHORT).blamed == (0,)
        signal_to(0)
    else:
        for other in range(1, size):
            await_signal(other)


@on_ranks(2)
def test_the_communicator_of_a_group(rank, size):
    solo, gloo = dist.new_group([1]), dist.new_group(backend="gloo")
    own = allfold.torch.communicator().duplicate()
    own.all_reduce(found := torch.ones(4))
    assert (own.rank, found.tolist()) == (rank, [size] * 4)
    with raises(allfold.InvalidArgumentError, "does not have the back end"):
        allfold.torch.communicator(gloo)
    if rank == 1:
        assert allfold.torch.communicator(solo).job_ranks == [1]
        signal_to(0)
    else:
        with raises(allfold.InvalidArgumentError, "not in the group"):
            allfold.torch.communicator(solo)
        await_signal(1)
