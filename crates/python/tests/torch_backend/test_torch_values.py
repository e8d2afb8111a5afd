"""Every collective, type and operator against a plain reference."""

import functools
import itertools
from functools import partial

import allfold
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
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

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
BYTE_FLOATS = [torch.float8_e4m3fn, torch.float8_e5m2]
FOLDS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
BITWISE = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]


def blocking(call, *arguments, **keywords):
    call(*arguments, **keywords)


def awaited(call, *arguments, **keywords):
    call(*arguments, async_op=True, **keywords).wait()


def as_it_is(tensor):
    return tensor


def strided(tensor):
    spread = tensor.new_empty((*tensor.shape, 2))[..., 0]
    return spread.copy_(tensor)


def transposed(tensor):
    return tensor.t().contiguous().t()


def negated(tensor):
    return torch._neg_view(-tensor)


def conjugated(tensor):
    return tensor.conj_physical().conj()


def check_reductions(rank, size, run, op, dtype, fold, lay=as_it_is):
    case = f"{run.__name__} {op} {dtype} {lay.__name__}"
    inputs = [values(each, (2 * size, 5), dtype) for each in range(size)]
    expected = fold(inputs)

    def own():
        return lay(inputs[rank].clone())

    run(dist.all_reduce, found := own(), op=op)
    same(found, expected, f"all_reduce {case}")
    run(dist.reduce, found := own(), 1, op=op)
    same(found, expected if rank == 1 else inputs[rank], f"reduce {case}")
    run(reduce_scatter_single, found := lay(empty((2, 5), dtype)), given := own(), op=op)
    same([found, given], [expected.chunk(size)[rank], inputs[rank]], f"reduce_scatter {case}")
    run(dist.reduce_scatter, found := lay(empty((2, 5), dtype)), list(own().chunk(size)), op=op)
    same(found, expected.chunk(size)[rank], f"reduce_scatter of a list {case}")


def check_movements(rank, size, run, dtype, lay=as_it_is, rows=2):
    case = f"{run.__name__} {dtype} {lay.__name__}"
    ranks, root = range(size), size - 1

    def block(sender, receiver=0):
        return values(sender, (rows, 3), dtype, salt=receiver)

    def room(blocks=1):
        return lay(empty((blocks * rows, 3), dtype))

    def joined(blocks):
        return torch.cat([each.cpu() for each in blocks]).to(DEVICE)

    run(dist.broadcast, found := lay(block(rank)), root)
    same(found, block(root), f"broadcast {case}")
    everyones = [block(each) for each in ranks]
    run(dist.all_gather, found := [room() for _ in ranks], lay(block(rank)))
    same(found, everyones, f"all_gather of a list {case}")
    run(all_gather_single, found := room(size), lay(block(rank)))
    same(found, joined(everyones), f"all_gather {case}")
    found = [room() for _ in ranks if rank == root]
    run(dist.gather, lay(block(rank)), found or None, root)
    same(found, everyones if rank == root else [], f"gather {case}")
    # torch 2.14 and 2.15 have it, but pass it to no back end in Python.
    if torch.__version__ >= "2.16.0.dev":
        run(dist.gather_single, lay(block(rank)), found := room(size), root)
        same(found, joined(everyones) if rank == root else room(size), f"gather_single {case}")
    sent, received = [block(rank, each) for each in ranks], [block(each, rank) for each in ranks]
    run(dist.scatter, found := room(), list(map(lay, sent)) if rank == root else None, root)
    same(found, received[root], f"scatter {case}")
    run(dist.all_to_all, found := [room() for _ in ranks], list(map(lay, sent)))
    same(found, received, f"all_to_all of lists {case}")
    run(dist.all_to_all_single, found := room(size), lay(joined(sent)))
    same(found, joined(received), f"all_to_all {case}")
    sending = dist.isend(lay(block(rank)), (rank + 1) % size)
    dist.recv(found := room(), (rank - 1) % size)
    sending.wait()
    same(found, block((rank - 1) % size), f"message {case}")


@on_ranks(3)
def test_every_operator_on_every_type(rank, size):
    runs = itertools.cycle([blocking, awaited])
    for (op, combine), dtype in itertools.product(FOLDS.items(), [*INTEGERS, torch.bool, *FLOATS]):
        if op not in BITWISE or dtype not in FLOATS:
            check_reductions(rank, size, next(runs), op, dtype, partial(functools.reduce, combine))
    for dtype in COMPLEX:
        check_reductions(rank, size, next(runs), ReduceOp.SUM, dtype, sum)
    for dtype in UNSIGNED:

        def wide_sum(inputs, dtype=dtype):
            return sum(each.cpu().long() for each in inputs).to(dtype)

        check_reductions(rank, size, next(runs), ReduceOp.SUM, dtype, wide_sum)


@on_ranks(4)
def test_averages_and_scaled_sums(rank, size):
    def average(inputs):
        whole = sum(inputs)
        is_exact = whole.is_floating_point() or whole.is_complex()
        return whole / size if is_exact else whole.div(size, rounding_mode="trunc")

    def scaled(inputs):
        return sum(each * (0.5 + index) for index, each in enumerate(inputs))

    for dtype in [*FLOATS, *COMPLEX, *INTEGERS]:
        check_reductions(rank, size, blocking, ReduceOp.AVG, dtype, average)
    for dtype in FLOATS:
        for factor in [0.5 + rank, torch.tensor([0.5 + rank], dtype=dtype, device=DEVICE)]:
            check_reductions(rank, size, awaited, dist._make_nccl_premul_sum(factor), dtype, scaled)


@on_ranks(3)
def test_8_bit_floats_are_reduced_in_float32(rank, size):
    folds = {op: partial(functools.reduce, it) for op, it in FOLDS.items() if op not in BITWISE}
    folds[ReduceOp.AVG] = lambda inputs: sum(inputs) / size
    folds[dist._make_nccl_premul_sum(0.75)] = lambda inputs: sum(inputs) * 0.75
    runs = itertools.cycle([blocking, awaited])
    for dtype, (op, fold) in itertools.product(BYTE_FLOATS, folds.items()):

        def rounded_once(inputs, dtype=dtype, fold=fold):
            return fold([each.float() for each in inputs]).to(dtype)

        check_reductions(rank, size, next(runs), op, dtype, rounded_once)


@on_ranks(3)
def test_every_type_moves(rank, size):
    types = [
        *INTEGERS,
        *UNSIGNED,
        torch.bool,
        *FLOATS,
        *COMPLEX,
        *BYTE_FLOATS,
        torch.float8_e5m2fnuz,
    ]
    for dtype, run in zip(types, itertools.cycle([blocking, awaited])):
        check_movements(rank, size, run, dtype)


@on_ranks(3)
def test_tensors_that_are_not_plain_memory(rank, size):
    # The newer torch hands every back end a copy of a lazy view, and drops what is written there.
    layouts = [strided, transposed] if IS_NEW_TORCH else [strided, transposed, negated]
    for lay, run in itertools.product(layouts, [blocking, awaited]):
        check_movements(rank, size, run, torch.float32, lay)
        check_reductions(rank, size, run, ReduceOp.SUM, torch.float32, sum, lay)
    for lay in [negated, conjugated]:
        reduce_scatter_single(found := empty(1, COMPLEX[0]), lay(values(rank, size, COMPLEX[0])))
        same(found[0], total(size, size, dtype=COMPLEX[0])[rank])

    # The call must not spoil a tensor that autograd has saved.
    saved = transposed(values(rank, (2, 3))).requires_grad_().exp()
    dist.broadcast(saved.detach(), 0)
    saved.sum().backward()

    expected = total(size, (2, 3))
    dist.all_reduce(parameter := torch.nn.Parameter(transposed(values(rank, (2, 3)))))
    same(parameter, expected)
    with torch.inference_mode():
        work = dist.all_reduce(inferred := strided(values(rank, (2, 3))), async_op=True)
    work.wait()
    same(inferred, expected)


@on_ranks(3)
def test_empty_scalar_and_long_tensors(rank, size):
    check_movements(rank, size, blocking, torch.float32, rows=0)
    for shape, run in itertools.product([(), (0,), (1_000_003,)], [blocking, awaited]):
        run(dist.all_reduce, found := values(rank, shape))
        assert torch.equal(found, total(size, shape))


@on_ranks(1)
def test_a_group_of_one(rank, size):
    dist.all_reduce(found := values(rank, 5), ReduceOp.AVG)
    all_gather_single(gathered := empty(5), found)
    same(gathered, values(rank, 5))


@on_ranks(3)
def test_the_values_are_those_of_gloo(rank, size):
    gloo = dist.new_group(backend="gloo")
    generator = torch.Generator().manual_seed(rank)
    for op, dtype in itertools.product(FOLDS, [torch.int32, torch.uint8, torch.float32]):
        if op not in BITWISE or dtype not in FLOATS:
            theirs = (100 * torch.rand(1000, generator=generator)).to(dtype)
            dist.all_reduce(ours := theirs.to(DEVICE, copy=True), op)
            dist.all_reduce(theirs, op, gloo)
            torch.testing.assert_close(ours.cpu(), theirs)


@on_ranks(3)
def test_uneven_blocks(rank, size):
    ranks = range(size)
    for dtype, run in [(torch.float32, blocking), (torch.complex64, awaited)]:
        blocks = [values(each, (2 * each, 3), dtype) for each in ranks]
        run(dist.all_gather, found := [empty(each.shape, dtype) for each in blocks], blocks[rank])
        same(found, blocks)
        given = [values(rank, (2 * each, 3), dtype, each) for each in ranks]
        run(dist.reduce_scatter, found := empty((2 * rank, 3), dtype), given)
        same(found, total(size, (2 * rank, 3), dtype=dtype, salt=rank))

        # Rank 1 sends the same to all, and the others do not.
        def block(sender, receiver, dtype=dtype):
            return values(sender, (1 + (sender - 1) * (receiver - 1), 3), dtype, receiver)

        sent, received = [block(rank, it) for it in ranks], [block(it, rank) for it in ranks]
        run(dist.all_to_all, found := [empty(each.shape, dtype) for each in received], sent)
        same(found, received)
        rows_in, rows_out = list(map(len, sent)), list(map(len, received))
        found = empty((sum(rows_out), 3), dtype)
        run(dist.all_to_all_single, found, torch.cat(sent), rows_out, rows_in)
        same(found, torch.cat(received))


@on_ranks(3)
def test_inputs_that_lie_in_outputs(rank, size):
    everyones = torch.stack([values(each, 4) for each in range(size)])
    for run, row in itertools.product([blocking, awaited], [rank, 0]):
        whole = empty((size, 4))
        run(all_gather_single, whole.view(-1), whole[row].copy_(everyones[rank]))
        same(whole, everyones)

        whole, expected = values(rank, (size, 4)), values(rank, (size, 4))
        run(reduce_scatter_single, whole[row], whole.view(-1))
        expected[row] = total(size, (size, 4))[rank]
        same(whole, expected)

        run(dist.all_to_all_single, whole := values(rank, (size, 4)), whole)
        same(whole, torch.stack([values(each, (size, 4))[rank] for each in range(size)]))


@on_ranks(3)
def test_coalesced_calls(rank, size):
    shapes, ranks = [(size,), (2 * size, 4)], range(size)
    sums = [total(size, shape) for shape in shapes]

    def inputs(of=rank):
        return [values(of, shape) for shape in shapes]

    dist.all_reduce_coalesced(found := inputs(), async_op=True).wait()
    same(found, sums)
    dist.all_gather_coalesced(found := [list(map(empty, shapes)) for _ in ranks], inputs())
    same(found, [inputs(each) for each in ranks])

    gathered = [torch.cat([values(each, shape) for each in ranks]) for shape in shapes]
    scattered = [each.chunk(size)[rank] for each in sums]
    for device, is_async in itertools.product([None, DEVICE], [False, True]):
        coalescing = partial(dist._coalescing_manager, device=device, async_ops=is_async)
        with coalescing() as manager:
            for tensor in (found := inputs()):
                dist.all_reduce(tensor)
        manager.wait()
        same(found, sums)
        for call, expected in [(all_gather_single, gathered), (reduce_scatter_single, scattered)]:
            found = [empty(each.shape) for each in expected]
            with coalescing() as manager:
                for pair in zip(found, inputs()):
                    call(*pair)
            manager.wait()
            same(found, expected)


@on_ranks(3)
def test_functional_collectives(rank, size):
    world, own = dist.group.WORLD, values(rank, (size, 2))
    inputs = [values(each, (size, 2)) for each in range(size)]
    whole = sum(inputs)
    for found, expected in [
        (functional.all_reduce(own, "sum", world), whole),
        (functional.broadcast(own, 1, world), inputs[1]),
        (functional.all_gather_tensor(own, 0, world), torch.cat(inputs)),
        (functional.reduce_scatter_tensor(own, "sum", 0, world), whole[rank : rank + 1]),
        (functional.all_to_all_single(own, None, None, world), torch.stack(inputs)[:, rank]),
        (functional.all_reduce_coalesced([own, 2 * own], "sum", world)[1], 2 * whole),
    ]:
        same(found + 0, expected)
    # Such a result has no memory of its own.
    dist.all_reduce(unwaited := functional.all_reduce(own, "sum", world))
    same(unwaited + 0, size * whole)


@on_ranks(3)
def test_objects(rank, size):
    things = [{"rank": each, "text": "x" * 1000 * each} for each in range(size)]
    dist.all_gather_object(found := [None] * size, things[rank])
    assert found == things
    dist.gather_object(things[rank], found := [None] * size if rank == 1 else None, 1)
    assert found == (things if rank == 1 else None)
    dist.broadcast_object_list(found := things if rank == 2 else [None] * size, 2)
    assert found == things
    dist.scatter_object_list(found := [None], things if rank == 0 else None, 0)
    assert found == [things[rank]]
    if rank == 0:
        dist.send_object_list(things, 1)
    elif rank == 1:
        assert dist.recv_object_list(found := [None] * size, 0) == 0
        assert found == things


@on_ranks(2)
def test_the_short_forms_of_a_groups_methods(rank, size):
    world = dist.group.WORLD
    inputs = [values(each, 4) for each in range(size)]
    world.allreduce([found := values(rank, 4)]).wait()
    same(found, sum(inputs))
    world.allreduce(found := values(rank, 4), ReduceOp.MAX).wait()
    same(found, torch.maximum(*inputs))
    world.broadcast(found := values(rank, 4), root=1).wait()
    same(found, inputs[1])
    world.allgather(found := [empty(4), empty(4)], inputs[rank]).wait()
    same(found, inputs)
    world._allgather_base(found := empty(8), inputs[rank]).wait()
    same(found, torch.cat(inputs))
    assert world.barrier().wait()


@on_ranks(2)
def test_refusals_leave_the_group_working(rank, size):
    refused = partial(raises, allfold.InvalidArgumentError)
    with refused("only dense tensors"):
        dist.all_gather([empty(4), empty(4).to_sparse()], values(rank, 4))
    with refused("cannot reduce torch.float8_e5m2fnuz"):
        dist.all_reduce(values(rank, 4, torch.float8_e5m2fnuz))
    with refused("cannot reduce sparse torch.float8_e5m2"):
        dist.all_reduce(values(rank, 4).to_sparse().to(torch.float8_e5m2))
    with refused("8-bit floats takes one tensor"):
        dist.group.WORLD.allreduce([values(rank, 4, torch.float8_e5m2) for _ in range(2)])
    with refused("cannot be averaged"):
        dist.all_reduce(values(rank, 4, torch.bool), ReduceOp.AVG)
    with refused("integers"):
        dist.all_reduce(values(rank, 4), ReduceOp.BAND)
    with refused("cannot turn torch.float32 into torch.int32"):
        all_gather_single(empty(8, torch.int32), values(rank, 4))
    with refused("9"):
        all_gather_single(empty(9), values(rank, 4))
    with refused("3 tensors for 2 ranks"):
        dist.all_gather([empty(4)] * 3, values(rank, 4))
    with refused(r"5 rows do not split into \[2, 2\]"):
        dist.all_to_all_single(empty(5), values(rank, 5))
    for rows in ([2**62, 4 - 2**62], [0] * 10**6):
        with refused("4 rows do not split into .{,60} for 2 ranks"):
            dist.all_to_all_single(empty(4), values(rank, 4), [2, 2], rows)
    # A GPU never overcommits, so there torch's own allocator refuses.
    on_cpu = torch.device(DEVICE).type == "cpu"
    with raises(allfold.OutOfMemoryError if on_cpu else torch.OutOfMemoryError, "allocate"):
        dist.all_reduce(values(rank, 1).expand(1 << 50))
    with refused("expanded"):
        dist.all_reduce(values(rank, 1).expand(4), async_op=True)
    (freed := values(rank, 4)).untyped_storage().resize_(0)
    with refused("freed"):
        dist.all_reduce(freed)
    dist.all_reduce(found := values(rank, 4))
    same(found, total(size, 4))
