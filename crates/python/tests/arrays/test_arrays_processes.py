"""Real processes, and real kills."""

import os
import resource
import signal
import sys
from pathlib import Path

import harness
import numpy
import pytest
from allfold import arrays
from arrays_support import assert_same, file_names, listing, loaded, sample, store

OLD, NEW = sample((9, 40_000), ">u2", 1), sample((9, 40_000), ">u2", 2)

DIE_WHILE_SAVING = """
    import itertools, os, signal, sys
    import allfold, numpy
    from allfold import arrays

    source, name, save, victim, operation, call = sys.argv[1:]
    real, calls = getattr(os, operation), itertools.count(1)

    def fatal(*arguments):
        if next(calls) == int(call):
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments)

    comm = allfold.init()
    rows = arrays.load(comm, source)
    if comm.rank == int(victim):
        setattr(os, operation, fatal)
    getattr(arrays, save)(comm, name, rows)
"""

SAVE_AGAIN_AND_AGAIN = """
    import sys
    import allfold, numpy
    from allfold import arrays

    name, first = sys.argv[1], int(sys.argv[2])
    comm = allfold.init()
    for value in range(first, first + 25):
        rows = numpy.full(3000, value)[arrays.share(comm, 3000)]
        [arrays.save, arrays.save_shards][value % 3 > 0](comm, name, rows)
        whole = arrays.collect(comm, arrays.load(comm, name), None)
        assert len(whole) == 3000 and len(set(whole.tolist())) == 1
"""

STOP_WHILE_SAVING = """
    import itertools, os, signal, sys
    import allfold, numpy
    from allfold import arrays

    real, calls = os.replace, itertools.count(1)

    def stopping(*arguments):
        if next(calls) == int(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGSTOP)
        return real(*arguments)

    os.replace = stopping
    arrays.save_shards(allfold.init(), sys.argv[1], numpy.arange(5))
"""


def use_everything(comm, name):
    rows = arrays.spread(comm, NEW if comm.rank == 0 else None)
    for save in (arrays.save_shards, arrays.save):
        save(comm, name, rows)
        assert_same(arrays.collect(comm, arrays.load(comm, name), None), NEW)
    leader = arrays.elect(comm)
    assert arrays.gather_objects(comm, leader, None) == [leader] * comm.size
    assert arrays.agree(comm, comm.rank, leader) == leader
    assert arrays.broadcast_object(comm, [comm.rank], leader) == [leader]
    arrays.send_object(comm, comm.rank, (comm.rank + 1) % comm.size)
    assert arrays.receive_object(comm) == (comm.rank - 1) % comm.size
    assert "h5py" not in sys.modules


def run_out_of_room(comm, name):
    if comm.rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    with pytest.raises(arrays.StorageError, match="on rank 1: cannot write .*File too large"):
        arrays.save_shards(comm, name, NEW)
    assert_same(arrays.collect(comm, arrays.load(comm, name), None), OLD)


def pass_4_gib(comm, name):
    """One row, on one rank, is longer than 32 bits can count."""
    length = (1 << 29) + 1001

    def check(rows):
        assert rows.shape == (1, length)
        for start in range(0, length, 1 << 22):
            block = rows[0, start : start + (1 << 22)]
            assert (block == numpy.arange(start, start + len(block))).all()

    rows = arrays.spread(comm, numpy.arange(length)[None] if comm.rank == 1 else None, 1)
    arrays.save(comm, name, rows)
    del rows
    whole = arrays.collect(comm, arrays.load(comm, name), 1)
    if comm.rank == 1:
        check(whole)
        check(numpy.load(f"{name}.npy", mmap_mode="r"))
    del whole
    long = arrays.broadcast_object(comm, bytes(1 << 31) + b"end" if comm.rank == 0 else None)
    assert (len(long), long[-3:]) == ((1 << 31) + 3, b"end")


@pytest.mark.parametrize("ranks", [1, 3])
def test_every_function_works(tmp_path, ranks):
    harness.on_processes(use_everything, ranks, tmp_path / "x")
    assert_same(numpy.load(tmp_path / "x.npy"), NEW)


def test_a_write_that_the_kernel_refuses_fails_every_rank(tmp_path):
    store(arrays.save_shards, tmp_path / "x", OLD, 2)
    harness.on_processes(run_out_of_room, 2, tmp_path / "x")
    assert listing(tmp_path) == file_names("x", arrays.save_shards, 2)


@pytest.mark.parametrize(
    ("save", "victim", "operation", "call", "expected"),
    [
        (arrays.save_shards, 1, "pwrite", 2, OLD),
        (arrays.save_shards, 0, "replace", 3, NEW),
        pytest.param(arrays.save, 0, "replace", 1, OLD, marks=harness.full),
        pytest.param(arrays.save, 0, "unlink", 2, NEW, marks=harness.full),
    ],
)
def test_a_killed_rank_leaves_a_whole_array(tmp_path, save, victim, operation, call, expected):
    name, source = tmp_path / "x", tmp_path / "source.npy"
    store(arrays.save_shards, name, OLD, 2)
    numpy.save(source, NEW)
    arguments = (source, name, save.__name__, victim, operation, call)
    with harness.started(DIE_WHILE_SAVING, 2, *arguments) as job:
        ends = harness.outputs(job)
    assert ends[victim][0] == -signal.SIGKILL
    assert "PeerLostError" in ends[1 - victim][2]
    assert_same(loaded(name, 1)[0], expected)
    source.unlink()
    store(save, name, NEW, 3)
    assert listing(tmp_path) == file_names("x", save, 3)


def test_jobs_save_and_load_one_name_at_once(tmp_path):
    with (
        harness.started(SAVE_AGAIN_AND_AGAIN, 1, tmp_path / "x", 100) as first,
        harness.started(SAVE_AGAIN_AND_AGAIN, 2, tmp_path / "x", 200) as second,
        harness.started(SAVE_AGAIN_AND_AGAIN, 2, tmp_path / "x", 300) as third,
    ):
        ends = harness.outputs(first + second + third)
    assert [(status, error) for status, _, error in ends] == [(0, "")] * 5
    (whole,) = loaded(tmp_path / "x", 1)
    assert whole[0] in (124, 224, 324)
    plain = [numpy.load(path) for path in sorted(tmp_path.glob("*.npy"))]
    assert_same(numpy.concatenate(plain), whole)
    assert len(listing(tmp_path)) == len(plain) + 1


# The renames commit, clear the earlier shard away in two steps, and publish.
@pytest.mark.parametrize(("call", "expected"), [(1, numpy.arange(5)), (2, NEW), (4, NEW)])
def test_a_stopped_save_holds_up_no_other_and_harms_none(tmp_path, call, expected):
    name = tmp_path / "x"
    store(arrays.save_shards, name, OLD, 1)
    with harness.started(STOP_WHILE_SAVING, 1, name, call) as job:
        assert os.WIFSTOPPED(os.waitpid(job[0].pid, os.WUNTRACED)[1])
        store(arrays.save_shards, name, NEW, 1)
        assert_same(loaded(name, 1)[0], NEW)
        job[0].send_signal(signal.SIGCONT)
        assert harness.outputs(job) == [(0, "", "")]
    assert_same(loaded(name, 1)[0], expected)
    assert listing(tmp_path) == file_names("x", arrays.save_shards, 1)


@harness.full
def test_nothing_is_limited_to_32_bits(tmp_path):
    available = Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]
    if int(available) < 11 << 20:
        pytest.skip("it needs 11 GiB of memory")
    try:
        harness.on_processes(pass_4_gib, 2, tmp_path / "x")
    finally:
        (tmp_path / "x.npy").unlink(missing_ok=True)
