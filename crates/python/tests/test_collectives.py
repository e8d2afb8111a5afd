"""Every collective, type and operator, against NumPy."""

import functools

import allfold
import harness
import numpy as np
import pytest
from allfold import sim

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64"]
OPERATORS = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
MOVED = ["float32", "bool", "complex64", ">f8", "S3", "U2", "longdouble", "i2,f8"]


def data(rank, count, dtype):
    """Small whole numbers, whose sums and products no float rounds."""
    numbers = np.random.default_rng([rank, count]).integers(0, 5, count)
    return (numbers * (1 + 2j) if "complex" in dtype else numbers).astype(dtype)


def same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def reductions(comm):
    cases = [(dtype, {**OPERATORS, **BITWISE}) for dtype in [*INTEGERS, "bool"]]
    cases += [(dtype, OPERATORS) for dtype in FLOATS] + [("complex128", {"sum": np.add})]
    checked = 0
    for dtype, operators in cases:
        inputs = [data(rank, 5 * comm.size, dtype) for rank in range(comm.size)]
        for op, combine in operators.items():
            expected, own = functools.reduce(combine, inputs), inputs[comm.rank]
            out = own.copy()
            comm.all_reduce(out, op)
            same(out, expected)
            out = np.zeros_like(own)
            comm.reduce_async(own, op, root=comm.size - 1, out=out).wait()
            same(out, expected if comm.rank == comm.size - 1 else np.zeros_like(own))
            out = np.zeros(5, dtype)
            comm.reduce_scatter(own, op, out=out)
            same(out, expected.reshape(comm.size, 5)[comm.rank])
            checked += 1

    mean, scaled = np.array([2.0 * comm.rank]), np.array([1.5])
    comm.all_reduce(mean, "average")
    comm.all_reduce(scaled, allfold.ScaledSum(comm.rank))
    assert (mean[0], scaled[0]) == (comm.size - 1, 1.5 * sum(range(comm.size)))
    return checked


def movements(comm):
    ranks, own = range(comm.size), comm.rank
    for dtype in MOVED:
        for counts in (None, [rank * 3 % 4 for rank in ranks]):
            blocks = [data(rank, counts[rank] if counts else 3, dtype) for rank in ranks]
            whole = np.concatenate(blocks).astype(dtype)
            out = np.zeros_like(whole)
            comm.all_gather(blocks[own], out=out, counts=counts)
            same(out, whole)
            out = np.zeros_like(whole)
            comm.gather_async(blocks[own], 0, out=out, counts=counts).wait()
            same(out, whole if own == 0 else np.zeros_like(whole))
            out = np.zeros_like(blocks[own])
            comm.scatter(whole if own == 0 else whole[:0], 0, out=out, counts=counts)
            same(out, blocks[own])

        out = data(own, 7, dtype)
        comm.broadcast(out, root=comm.size - 1)
        same(out, data(comm.size - 1, 7, dtype))

        sent = np.concatenate([data(10 * own + to, to, dtype) for to in ranks]).astype(dtype)
        out = np.zeros(own * comm.size, dtype)
        comm.all_to_all(sent, out=out, counts=list(ranks), receive_counts=[own] * comm.size)
        same(
            out, np.concatenate([data(10 * rank + own, own, dtype) for rank in ranks]).astype(dtype)
        )
    comm.barrier()
    return len(MOVED)


def everything(comm):
    return reductions(comm), movements(comm)


CHECKED = (76, len(MOVED))


@pytest.mark.parametrize(("ranks", "seed"), [(1, 0), (3, 1), (4, 2)])
def test_on_the_simulator(ranks, seed):
    report = sim.run(everything, ranks, seed=seed, ranks_per_node=2)
    assert list(report.results.values()) == [CHECKED] * ranks


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_on_processes(backend):
    assert harness.on_processes(everything, 3, ALLFOLD_BACKEND=backend) == [CHECKED] * 3


def test_a_process_without_a_launcher_is_a_group_of_one():
    with allfold.init() as comm:
        assert (comm.rank, comm.size, everything(comm)) == (0, 1, CHECKED)
    with pytest.raises(allfold.InvalidArgumentError, match="closed"):
        comm.barrier()


def test_shared_buffers_are_reduced_where_they_lie():
    def total(comm):
        array = np.frombuffer(comm.allocate(4 << 20), "float32")
        array[:] = comm.rank + 1
        comm.all_reduce(array)
        return array

    # The arrays outlive their communicators.
    assert [set(array) for array in harness.on_threads(total, 2)] == [{3}, {3}]


def groups(comm):
    row = comm.split(comm.rank % 2 if comm.rank else None, key=-comm.rank, name="row")
    pair = comm.subset([3, 0], algorithm="ring") if comm.rank in (0, 3) else None
    found = []
    for group in filter(None, [row, pair, comm.duplicate()]):
        members = np.zeros(group.size, int)
        group.all_gather(np.array([comm.rank]), out=members)
        assert list(members) == group.job_ranks
        found.append(list(members))
    assert pair is None or pair.last_algorithm == "ring"
    return found


def test_groups():
    whole = [0, 1, 2, 3]
    expected = [[[3, 0], whole], [[3, 1], whole], [[2], whole], [[3, 1], [3, 0], whole]]
    assert list(sim.run(groups, 4).results.values()) == expected
    assert harness.on_threads(groups, 4) == expected


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"timout": 1}, "no option .timout. here; use name, timeout"),
        ({"timeout": -1}, "timeout is wrong: it cannot be -1 seconds"),
        ({"timeout": "soon"}, "timeout is wrong"),
        ({"backend": "pigeon"}, "backend is wrong.*tcp"),
        ({"rank": 0}, "both rank and size"),
    ],
)
def test_a_wrong_option_is_named(options, words):
    with pytest.raises(allfold.InvalidArgumentError, match=words):
        allfold.init(**options)
