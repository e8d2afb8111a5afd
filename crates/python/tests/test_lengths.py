"""Absurd lengths are refused before memory is taken for them, and the group still works."""

import itertools
import os
import resource

import allfold
import harness
import numpy
import pytest
from allfold import InvalidArgumentError, OutOfMemoryError, arrays, sim

VAST = 10**12
BEYOND_64_BITS = (1 << 63, 10**30, -(10**30), 10**5000)

# More than the process may have, and little enough for a kernel to grant.
LIMIT_BYTES, TOO_MANY_BYTES = 6 << 30, 7 << 30


class Endless:
    """A sequence that lies about its length."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return 0


def long_lists():
    return [range(VAST), range(10**9), range(10**30), Endless(), numpy.broadcast_to(0, VAST)]


def refused(kind, function, *arguments, **keywords):
    with pytest.raises(kind) as caught:
        function(*arguments, **keywords)
    assert len(str(caught.value)) < 500
    return str(caught.value)


def sizes(comm, folder):
    with_heap = comm.symmetric_heap(1024)
    for make in (comm.allocate, comm.symmetric_heap, lambda n: with_heap.allocate(n, "uint64")):
        for size in (TOO_MANY_BYTES, VAST, 1 << 61, (1 << 63) - 1):
            refused(OutOfMemoryError, make, size)
        for size in (-1, *BEYOND_64_BITS):
            assert "the size" in refused(InvalidArgumentError, make, size)
    with_heap.close()


def ranks_and_counts(comm, folder):
    data, heap = numpy.zeros(2), comm.symmetric_heap(1024)
    word = heap.allocate(2, "float64")
    for rank in (VAST, *BEYOND_64_BITS):
        refused(InvalidArgumentError, comm.broadcast, data, rank)
        refused(InvalidArgumentError, comm.send, data, rank)
        refused(InvalidArgumentError, comm.send, data, 0, rank)
        refused(InvalidArgumentError, comm.receive, data, rank)
        refused(InvalidArgumentError, comm.receive_bytes, rank)
        refused(InvalidArgumentError, comm.subset, [comm.rank, rank])
        refused(InvalidArgumentError, comm.all_gather, data, counts=[rank, rank])
        refused(InvalidArgumentError, heap.put, data, word, rank)
        refused(InvalidArgumentError, allfold.threads, rank)
        refused(InvalidArgumentError, allfold.init, rank=0, size=rank)
    for many in long_lists():
        assert "counts" in refused(InvalidArgumentError, comm.all_gather, data, counts=many)
        refused(
            InvalidArgumentError, comm.all_to_all_async, data, counts=[1, 1], receive_counts=many
        )
        refused(InvalidArgumentError, comm.subset, many)
        refused(InvalidArgumentError, allfold.init, token=many)
        interface = {"version": 3, "shape": many, "typestr": "<f4", "data": (0, False)}
        on_gpu = type("OnGpu", (), {"__cuda_array_interface__": interface})()
        refused(InvalidArgumentError, comm.all_reduce, on_gpu)
    refused(InvalidArgumentError, comm.subset, itertools.count())
    heap.close()


def simulations(comm, folder):
    for ranks in (VAST, *BEYOND_64_BITS):
        refused(InvalidArgumentError, sim.run, print, ranks)
    for ranks in BEYOND_64_BITS:
        refused(InvalidArgumentError, sim.run, print, 2, ranks_per_node=ranks)
        refused(InvalidArgumentError, sim.Fault.crash, ranks)
    for many in long_lists():
        refused(InvalidArgumentError, sim.Fault.partition, many)
    refused(InvalidArgumentError, sim.run, print, 2, faults=itertools.repeat(sim.Fault.crash(0)))
    for seed in range(30):
        refused(InvalidArgumentError, sim.run, print, 2, faults=[sim.Fault.seeded(seed, VAST, 1)])
    refused(InvalidArgumentError, sim.run, print, 2, fabric=sparse(folder / f"{comm.rank}.toml"))
    refused(OutOfMemoryError, sim.run, lambda it: it.allocate(VAST), 2, ranks_per_node=2)


def sparse(path, start=b"", length=TOO_MANY_BYTES):
    path.write_bytes(start)
    os.truncate(path, len(start) + length)
    return path


def rows_and_files(comm, folder):
    name = folder / "x"
    repeated = [[[0] * 10**4] * 10**4] * 10**4
    for many in (range(VAST), range(10**9), range(10**30)):
        refused(OutOfMemoryError, arrays.spread, comm, many)
        refused(OutOfMemoryError, arrays.collect, comm, many)
    for many in (range(10**9), [range(10**9)], repeated):
        refused(OutOfMemoryError, arrays.save, comm, name, many)
    broadcast = numpy.broadcast_to(numpy.uint8(0), 1 << 60)
    refused(OutOfMemoryError, arrays.spread, comm, broadcast)
    refused(OutOfMemoryError, arrays.collect, comm, broadcast)
    assert "file system" in refused(arrays.StorageError, arrays.save, comm, name, broadcast)
    refused(InvalidArgumentError, arrays.save, comm, name, numpy.empty((1 << 62, 0), "u1"))
    refused(InvalidArgumentError, arrays.load_hdf5, comm, itertools.repeat("x.h5"), "x")
    assert not os.listdir(folder)

    def claim(shape, length):
        sparse(folder / "x.npy", arrays._npy.encode_header("'|u1'", shape), length)

    for prepare, kind in [
        (lambda: claim((2, TOO_MANY_BYTES), 2 * TOO_MANY_BYTES), OutOfMemoryError),
        (lambda: claim((VAST, VAST), 0), arrays.StorageError),
        (lambda: claim((10**30, 0), 0), arrays.StorageError),
        (lambda: claim((1,) * 10_000, 1), arrays.StorageError),
        (lambda: sparse(folder / "x.allfold-manifest.json"), arrays.StorageError),
    ]:
        comm.barrier()
        arrays.agree(comm, lambda prepare=prepare: str(prepare()))
        refused(kind, arrays.load, comm, name)


CASES = {it.__name__: it for it in (sizes, ranks_and_counts, simulations, rows_and_files)}


def peak_bytes():
    with open("/proc/self/status") as status:
        return 1024 * int(status.read().split("VmHWM:")[1].split()[0])


def watched(comm, case, folder):
    resource.setrlimit(resource.RLIMIT_AS, (LIMIT_BYTES, LIMIT_BYTES))
    before = peak_bytes()
    CASES[case](comm, folder)
    assert arrays.gather_objects(comm, comm.rank, None) == [0, 1]
    return peak_bytes() - before


@pytest.mark.parametrize("case", CASES)
def test_absurd_lengths_are_refused(tmp_path, case):
    growth = harness.on_processes(watched, 2, case, tmp_path, OPENBLAS_NUM_THREADS="1")
    assert max(growth) < 256 << 20


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_no_more_is_granted_than_the_machine_has(backend):
    (comm,) = allfold.threads(1, backend=backend)
    assert "in all" in refused(OutOfMemoryError, comm.allocate, 1 << 46)
