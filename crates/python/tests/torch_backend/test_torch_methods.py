"""A group's own methods take what Gloo's take, and their work gives what Gloo's gives."""

import itertools
import time
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch_ranks import DEVICE, TIMEOUT, empty, is_completed, on_ranks, raises, same, total, values


def options(kind, **fields):
    made = getattr(dist.distributed_c10d, f"{kind}Options")()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def blanks(count, length=4):
    return [empty(length) for _ in range(count)]


def gives(work, outputs, expected):
    """The outputs, the future's value and the result all hold what is expected."""
    value = work.get_future().wait()
    assert isinstance(value, list)
    same(value, expected)
    same(outputs, expected)
    assert work.wait() is True and is_completed(work)
    same(work.result(), expected)
    # DDP's hooks write to the value, and expect to find that in their bucket.
    assert [it.data_ptr() for it in value] == [it.data_ptr() for it in outputs]


@on_ranks(3)
def test_methods_in_their_long_and_short_forms(rank, size):
    world, own = dist.group.WORLD, partial(values, rank, 4)
    inputs = [values(each, 4) for each in range(size)]
    summed, least = sum(inputs), torch.stack(inputs).amin(0)

    gives(world.allreduce(found := own()), [found], [summed])
    gives(world.allreduce(found := [own()], ReduceOp.MIN), found, [least])
    gives(world.allreduce(tensor=(found := own()), op=ReduceOp.MIN), [found], [least])
    minimum = options("Allreduce", reduceOp=ReduceOp.MIN)
    gives(world.allreduce(tensors=(found := (own(),)), opts=minimum), found, [least])
    gives(world.broadcast(found := [own()]), found, inputs[:1])
    gives(world.reduce(found := [own()]), found, [summed] if rank == 0 else found)
    gives(world.allgather([found := blanks(size)], [own()]), found, inputs)
    gives(
        world.allgather(output_tensors=(found := blanks(size)), input_tensor=own()), found, inputs
    )
    gives(world.barrier(options("Barrier")), [], [])
    gives(world.barrier(timeout=TIMEOUT), [], [])

    for root in range(size):
        is_root, rooted = rank == root, partial(options, rootRank=root)
        gives(world.broadcast(found := own(), root), [found], [inputs[root]])
        gives(world.broadcast(found := [own()], rooted("Broadcast")), found, [inputs[root]])
        # What a reduction leaves on the other ranks is not defined.
        work = world.reduce(found := own(), root, ReduceOp.MIN)
        gives(work, [found], [least if is_root else found])
        work = world.reduce(found := [own()], rooted("Reduce"))
        gives(work, found, [summed] if is_root else found)

        roots = inputs if is_root else []
        gives(world.gather(found := blanks(len(roots)), own(), root), found, roots)
        found = blanks(len(roots))
        gives(world.gather([found] if is_root else [], [own()], rooted("Gather")), found, roots)
        gives(world.scatter(found := empty(4), roots, root=root), [found], [own()])
        work = world.scatter(found := blanks(1), [roots] if is_root else [], rooted("Scatter"))
        gives(work, found, [own()])

    rows = values(rank, (size, 4))
    everyones = torch.stack([values(each, (size, 4))[rank] for each in range(size)])
    gives(world.alltoall_base(found := empty((size, 4)), rows, [], []), [found], [everyones])
    # Gloo has no futures for these.
    world.reduce_scatter(found := empty(4), list(rows), op=ReduceOp.MIN).wait()
    same(found, everyones.amin(0))
    world.reduce_scatter(found := blanks(1), [list(rows)]).wait()
    same(found, [everyones.sum(0)])
    world._reduce_scatter_base(found := empty(4), rows.view(-1)).wait()
    same(found, everyones.sum(0))


@on_ranks(3)
def test_several_tensors_on_each_rank(rank, size):
    world = dist.group.WORLD

    def pair(of=rank):
        return [values(of, 4, salt=salt) for salt in range(2)]

    everyones = [tensor for each in range(size) for tensor in pair(each)]
    for op, fold in [(ReduceOp.SUM, torch.sum), (ReduceOp.MAX, torch.amax)]:
        gives(world.allreduce(found := pair(), op), found, [fold(torch.stack(everyones), 0)] * 2)
    for root, index in itertools.product(range(size), range(2)):
        work = world.broadcast(
            found := pair(), options("Broadcast", rootRank=root, rootTensor=index)
        )
        gives(work, found, [pair(root)[index]] * 2)
    future = world.allgather(found := [blanks(2 * size), blanks(2 * size)], pair()).get_future()
    same([future.wait(), found], [[everyones] * 2] * 2)


@on_ranks(3)
def test_the_values_of_coalesced_methods(rank, size):
    world, lengths, ranks = dist.group.WORLD, [size, 0, 2 * size], range(size)
    sums = [total(size, length) for length in lengths]

    def inputs(of=rank):
        return [values(of, length) for length in lengths]

    gives(world.allreduce_coalesced(found := inputs()), found, sums)
    maximum = options("AllreduceCoalesced", reduceOp=ReduceOp.MAX)
    greatest = [torch.stack(each).amax(0) for each in zip(*map(inputs, ranks))]
    gives(world.allreduce_coalesced(found := inputs(), maximum), found, greatest)
    # A tensor that is listed twice is summed once.
    gives(world.allreduce_coalesced(found := [values(rank, size)] * 2), found, sums[:1] * 2)

    found = [list(map(empty, lengths)) for _ in ranks]
    same(world.allgather_coalesced(found, inputs()).get_future().wait(), list(map(inputs, ranks)))
    found = [empty(size * length) for length in lengths[::2]]
    world.allgather_into_tensor_coalesced(found, inputs()[::2]).wait()
    same(found, [torch.cat(each) for each in zip(*map(inputs, ranks))][::2])
    world.reduce_scatter_tensor_coalesced(found := [empty(1), empty(2)], inputs()[::2]).wait()
    same(found, [each.chunk(size)[rank] for each in sums[::2]])

    for root in ranks:

        def mixed(of):
            return [values(of, 20, it) for it in [torch.half, torch.int64, torch.bool] * 4]

        dist._broadcast_coalesced(world, found := mixed(rank), 200, root)
        same(found, mixed(root))


@on_ranks(3)
def test_hundreds_of_futures_chain_and_are_collected(rank, size):
    world, futures, expected = dist.group.WORLD, [], []
    for salt in range(100):
        inputs, root = [values(each, 4, salt=salt) for each in range(size)], salt % size
        own, roots = inputs[rank].clone, inputs if rank == root else []
        for work, value in [
            (world.allreduce(own()), [sum(inputs)]),
            (world.broadcast(own(), root), [inputs[root]]),
            (world.allgather(blanks(size), own()), inputs),
            (world.gather(blanks(len(roots)), own(), root), roots),
            (world.scatter(empty(4), roots, root), [own()]),
        ]:
            futures.append(work.get_future().then(lambda done: [it + 1 for it in done.value()]))
            expected.append([it + 1 for it in value])
    same(torch.futures.wait_all(futures), expected)

    # An error in one callback reaches neither the call, nor its other callbacks, nor the group.
    work = world.allreduce(values(rank, 4))
    with raises(RuntimeError, "ZeroDivisionError"):
        work.get_future().then(lambda _: 1 / 0).wait()
    same(work.get_future().then(lambda done: 2 * done.value()[0]).wait(), 2 * total(size, 4))
    gives(world.allreduce(found := values(rank, 4)), [found], [total(size, 4)])


@on_ranks(3)
def test_a_barrier_ends_after_the_calls_before_it(rank, size):
    world = dist.group.WORLD
    found = [values(rank, 20_000, salt=salt) for salt in range(12)]
    expected = torch.stack([total(size, 20_000, salt=salt) for salt in range(12)])
    if rank == 1:
        time.sleep(0.1)
    works = [world.allreduce(tensor) for tensor in found]
    world.barrier().get_future().wait()
    assert torch.equal(torch.stack(found), expected)
    assert all(map(is_completed, works))


@on_ranks(3)
def test_a_groups_methods_for_messages(rank, size):
    world, others = dist.group.WORLD, [each for each in range(size) if each != rank]
    sent, found = [values(rank, 4, salt=other) for other in others], blanks(len(others))
    works = [world.send([tensor], other, 0) for tensor, other in zip(sent, others)]
    works += [world.recv([tensor], other, 0) for tensor, other in zip(found, others)]
    assert all(work.wait() for work in works)
    same(found, [values(other, 4, salt=rank) for other in others])
    assert all(map(is_completed, works))

    send = world.send([values(rank, 4)], (rank + 1) % size, 3)
    receive = world.recv_anysource(found := blanks(1), 3)
    assert receive.wait() and send.wait()
    assert receive._source_rank() == (rank - 1) % size
    same(found, [values((rank - 1) % size, 4)])


@on_ranks(3)
def test_each_collective_advances_its_groups_sequence_number(rank, size):
    groups = [dist.group.WORLD, dist.new_group()]
    before = [group._get_sequence_number_for_group() for group in groups]
    for group in [*groups, groups[1]]:
        dist.all_reduce(found := values(rank, 4), group=group)
        same(found, total(size, 4))
    assert [it._get_sequence_number_for_group() for it in groups] == [before[0] + 1, before[1] + 2]


def sparse(rank, shape, sparse_dims, dtype=torch.float32):
    """Rank 0 has no entries, and the others have unsorted ones, of which some share a place."""
    count = 5 * rank
    places = values(rank, (sparse_dims, count), torch.uint8).long()
    entries = values(rank, (count, *shape[sparse_dims:]), dtype, salt=1)
    return torch.sparse_coo_tensor(places, entries, shape, check_invariants=True)


@on_ranks(3)
def test_sparse_tensors_are_summed(rank, size):
    layouts = [((5,), 1), ((5, 6), 2), ((9, 2, 3), 1), ((5, 5, 2), 2)]
    for layout, dtype in itertools.product(layouts, [torch.float32, torch.float64, torch.int64]):
        case = f"{layout} {dtype}"
        expected = sum(sparse(each, *layout, dtype).to_dense() for each in range(size))
        dist.all_reduce(found := sparse(rank, *layout, dtype))
        assert found.is_coalesced() and found.sparse_dim() == layout[1], case
        same(found.to_dense(), expected, case)

        work = dist.group.WORLD.allreduce(found := [sparse(rank, *layout, dtype) for _ in range(2)])
        work.wait()
        for tensor in [*work.get_future().wait(), *work.result(), *found]:
            assert tensor.is_sparse and tensor.device == DEVICE, case
            same(tensor.to_dense(), 2 * expected, case)

    dist.all_reduce(found := sparse(0, (5, 2), 1))
    assert found._nnz() == 0
    # Such a tensor would not fit in memory if it were made dense.
    dist.all_reduce(found := sparse(rank, (1 << 40,), 1))
    expected = (sparse(1, (1 << 40,), 1) + sparse(2, (1 << 40,), 1)).coalesce()
    same([found.indices(), found.values()], [expected.indices(), expected.values()])


@on_ranks(2)
def test_bad_arguments_are_refused_at_the_call(rank, size):
    world, other = dist.group.WORLD, 1 - rank
    good, double, long, thin = empty(4), empty(4, torch.float64), empty(5), sparse(1, (5,), 1)

    def at(kind, root=rank, **fields):
        return options(kind, rootRank=root, **fields)

    cases = [
        ("allreduce", [long, thin]),
        ("allreduce", [thin, sparse(1, (6,), 1)]),
        ("allreduce", [thin], ReduceOp.MAX),
        ("allreduce_coalesced", [thin]),
        ("reduce", [good, good], at("Reduce")),
        ("allgather", [], [good]),
        ("allgather", [blanks(size)] * 2, [good]),
        ("allgather", [[good, double]], [good]),
        ("allgather_coalesced", [[good]] * (size + 1), [good]),
        ("allgather_coalesced", [[good], [double]], [good]),
        ("allgather_coalesced", [[good], [long]], [good]),
        ("reduce_scatter", [good], [blanks(size + 1)]),
        ("_reduce_scatter_base", good, long),
        ("gather", [blanks(size)], [good, good], at("Gather")),
        ("scatter", [good, good], [blanks(size)], at("Scatter")),
        ("send", [good, good], other, 0),
        ("recv", [good, good], other, 0),
    ]
    for tensors in [[good, double], [good, long]]:
        cases += [("allreduce", tensors), ("broadcast", tensors, at("Broadcast"))]
    for index in [-1, 1]:
        cases += [("broadcast", [good], at("Broadcast", rootTensor=index))]
    for root in [-1, size]:
        cases += [("broadcast", good, root), ("reduce", good, root)]
        cases += [("gather", [], good, root), ("scatter", good, [], root)]
    for lists in [[], [blanks(size)] * 2, [[good]], [[good, double]], [[good, long]]]:
        cases += [
            ("gather", lists, [good], at("Gather")),
            ("scatter", [good], lists, at("Scatter")),
        ]

    for salt, (method, *arguments) in enumerate(cases):
        try:
            getattr(world, method)(*arguments)
        except (RuntimeError, ValueError):
            dist.all_reduce(found := values(rank, 4, salt=salt))
            same([found, good], [total(size, 4, salt=salt), empty(4)], f"after {method}{arguments}")
        else:
            raise AssertionError(f"{method} took {arguments}")
