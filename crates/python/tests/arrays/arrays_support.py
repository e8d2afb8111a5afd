"""What the tests of `allfold.arrays` share."""

import allfold
import numpy
import pytest
from allfold import arrays, sim

PADDED = numpy.dtype([("flag", "?"), ("weight", ">f8"), ("pair", "<i2", (2,))], align=True)
NESTED = numpy.dtype([(("A title", "名前"), "U2"), ("inner", [("when", "M8[s]"), ("raw", "V3")])])
DTYPES = [
    *("?", "i1", "<u2", ">i4", "u8", "f2", ">f8", "g", "c8", ">c16"),
    *("M8[ns]", ">m8[D]", "S5", "U3", ">U2", "V7"),
    *(PADDED, NESTED, numpy.dtype([])),
]


def sample(shape, dtype="<i4", seed=0):
    """An array of arbitrary bytes."""
    array = numpy.ndarray(shape, dtype)
    if array.nbytes:
        raw = array.reshape(-1).view("u1")
        raw[:] = numpy.random.default_rng(seed).integers(0, 2 if dtype == "?" else 256, len(raw))
    return array


def layouts():
    """Arrays of every shape and order in memory, by name."""
    whole = sample((14, 3, 4))
    read_only = sample((5, 2))
    read_only.flags.writeable = False
    return {
        "one dimension": sample(11),
        "one row": sample((1, 5)),
        "no rows": sample((0, 3)),
        "empty rows": sample((7, 0, 2)),
        "empty strings": numpy.ndarray(5, "S0"),
        "fortran": numpy.asfortranarray(whole),
        "strided": whole[::-2, 1:, ::3],
        "strided records": sample((9, 2), PADDED)[::2],
        "one field": sample(9, PADDED)["weight"],
        "repeated": numpy.broadcast_to(sample(3), (8, 3)),
        "read-only": read_only,
    }


def every_array():
    typed = {str(numpy.dtype(dtype)): sample((7, 2), dtype) for dtype in DTYPES}
    return [pytest.param(array, id=name) for name, array in (typed | layouts()).items()]


def fingerprint(array):
    """Equal for arrays of the same type, shape and bits."""
    if array.dtype.names:
        return array.dtype, array.shape, [fingerprint(array[name]) for name in array.dtype.names]
    return array.dtype, array.shape, array.tobytes()


def assert_same(found, expected):
    assert fingerprint(found) == fingerprint(expected)


def assert_shares(found, whole):
    for rows, expected in zip(found, numpy.array_split(whole, len(found)), strict=True):
        assert_same(rows, expected)


def on_ranks(ranks, function, seed=1):
    """What `function` returns on each simulated rank."""
    return list(sim.run(function, ranks, seed=seed).results.values())


def store(save, name, whole, ranks):
    on_ranks(ranks, lambda comm: save(comm, name, whole[arrays.share(comm, len(whole))]))


def loaded(name, ranks):
    return on_ranks(ranks, lambda comm: arrays.load(comm, name))


def outcome(ranks, function):
    """The error that all ranks raise alike, or None. Either way, the group must still work."""

    def attempt(comm):
        error = None
        try:
            function(comm)
        except allfold.Error as raised:
            error = raised
        assert arrays.gather_objects(comm, comm.rank, None) == list(range(ranks))
        return error

    errors = on_ranks(ranks, attempt)
    assert len({error and (type(error), str(error), error.blamed) for error in errors}) == 1
    return errors[0]


def assert_fails(ranks, function, kind, *phrases):
    error = outcome(ranks, function)
    assert type(error) is kind, error
    for phrase in phrases:
        assert phrase in str(error)
    return error


def assert_load_fails(name, *phrases):
    assert_fails(3, lambda comm: arrays.load(comm, name), arrays.StorageError, *phrases)


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def file_names(stem, save, ranks):
    """All that a finished save leaves."""
    shards = [f"{stem}-{rank:05}-of-{ranks:05}.npy" for rank in range(ranks)]
    return sorted(
        [f"{stem}.allfold-manifest.json", *([f"{stem}.npy"] if save is arrays.save else shards)]
    )


def bytes_read(function):
    """The result of `function`, and how much the kernel read for this thread meanwhile."""

    def counter():
        with open("/proc/thread-self/io") as counters:
            return int(counters.readline().split()[1])

    before = counter()
    return function(), counter() - before
