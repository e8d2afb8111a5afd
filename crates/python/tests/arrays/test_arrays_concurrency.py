"""Saves and loads under one name at once, interleaved at each of their file operations."""

import errno
import fcntl
import itertools
import os
import random
import resource
import shutil

import allfold
import numpy
import pytest
from allfold import arrays
from allfold.arrays import _folder, _manifest, save, save_shards
from arrays_support import assert_fails, file_names, listing, loaded, store
from arrays_turns import Job, Killed, take_turns

ROWS = 6


def version(number):
    """All have one shape, so that only their values could tell a mix."""
    return numpy.arange(ROWS) + 100 * number


def number_of(parts):
    whole = numpy.concatenate(parts)
    assert whole.tolist() == version(whole[0] // 100).tolist()
    return int(whole[0] // 100)


def numpy_shards(comm, name, rows):
    numpy.save(f"{name}-{comm.rank:05}-of-{comm.size:05}.npy", rows)


class Folder:
    def __init__(self, path, comm):
        self.path, self.name, self._comm = path, path / "x", comm

    def reset(self, first=None, ranks=2):
        shutil.rmtree(self.path)
        self.path.mkdir()
        if first:
            store(first, self.name, version(0), ranks)

    def saving(self, how, ranks, number):
        return Job(ranks, lambda c: how(c, self.name, version(number)[arrays.share(c, ROWS)]))

    def loading(self, ranks):
        return Job(ranks, lambda comm: arrays.load(comm, self.name))

    def plain_files(self):
        return [numpy.load(path) for path in sorted(self.path.glob("*.npy"))]

    def current(self):
        """The version that loads, or None if nothing is saved."""
        assert len({row // 100 for part in self.plain_files() for row in part}) <= 1
        try:
            return number_of([arrays.load(self._comm, self.name)])
        except arrays.StorageError as error:
            assert "nothing is saved" in str(error)
            return None

    def assert_tidy(self, how, ranks, number):
        assert listing(self.path) == file_names("x", how, ranks)
        assert number_of(self.plain_files()) == self.current() == number


@pytest.fixture
def folder(tmp_path, monkeypatch):
    # Nothing here cuts the power, and a disk can be slow.
    monkeypatch.setattr(os, "fsync", lambda file: None)
    take_turns(monkeypatch)
    with allfold.threads(1)[0] as comm:
        yield Folder(tmp_path, comm)


def refuse_locks(file, mode):
    raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))


@pytest.mark.parametrize(
    ("earlier", "frozen", "other"),
    [
        (save_shards, save_shards, save_shards),
        (save_shards, save, save_shards),
        (save, save_shards, save),
        (None, save, save),
    ],
)
def test_a_save_may_freeze_anywhere_while_another_runs(folder, earlier, frozen, other):
    last = []
    for steps in itertools.count():
        folder.reset(earlier)
        job = folder.saving(frozen, 2, 1)
        job.advance(steps)
        if job.has_ended:
            break
        had_committed = folder.current() == 1
        store(other, folder.name, version(2), 2)
        assert number_of(folder.plain_files()) == folder.current() == 2
        job.advance()
        assert job.results == [None, None], job.error
        folder.assert_tidy(*((other, 2, 2) if had_committed else (frozen, 2, 1)))
        last.append(folder.current())
    assert set(last) == {1, 2}


@pytest.mark.parametrize("locks", ["work", "fail", "stay on their host"])
def test_any_order_of_many_jobs_keeps_a_whole_version(folder, monkeypatch, locks):
    if locks != "work":
        monkeypatch.setattr(fcntl, "flock", refuse_locks if locks == "fail" else lambda *_: None)
    for seed in range(500 if os.environ.get("FULL_TESTS") else 12):
        try:
            interleave(folder, random.Random(f"{locks} {seed}"), locks == "work")
        except AssertionError as error:
            error.add_note(f"with seed {seed}")
            raise


def interleave(folder, chance, has_locks):
    folder.reset(chance.choice([save, save_shards, numpy_shards, None]), chance.randint(1, 2))
    forms = {n: (chance.choice([save, save_shards]), chance.randint(1, 2)) for n in (1, 2, 3)}
    saves = {number: folder.saving(*form, number) for number, form in forms.items()}
    history, loads, kills = [folder.current()], {}, chance.choice([0, 0, 1, 2])
    while running := [job for job in [*saves.values(), *loads] if not job.has_ended]:
        job = chance.choice(running)
        for _ in range(chance.choice([1, 2, 5, 20])):
            job.advance(1)
            if job not in loads and (now := folder.current()) != history[-1]:
                assert now is not None and now not in history
                history.append(now)
        if kills and job not in loads and chance.random() < 0.1:
            kills -= 1
            job.kill()
        if history[-1] is not None and len(loads) < 3 and chance.random() < 0.15:
            loads[folder.loading(chance.randint(1, 3))] = len(history) - 1

    for job, start in loads.items():
        assert job.error is None
        assert number_of(job.results) in history[start:]
    for number, job in saves.items():
        if job.results:
            assert number in history
        elif not isinstance(job.error, Killed):
            assert not has_locks and "save again" in str(job.error) and number not in history
    if all(job.results for job in saves.values()):
        folder.assert_tidy(*forms[history[-1]], history[-1])
    elif not any(isinstance(job.error, Killed) for job in saves.values()):
        assert any(job.results for job in saves.values())
    store(save_shards, folder.name, version(4), 2)
    folder.assert_tidy(save_shards, 2, 4)


@pytest.mark.parametrize("may_hold_files", [True, False])
@pytest.mark.parametrize("earlier", [save, save_shards, numpy_shards])
def test_a_load_may_be_overtaken_anywhere(folder, monkeypatch, earlier, may_hold_files):
    # No checksum may be what tells the versions apart.
    monkeypatch.setattr(_manifest.zlib, "crc32", lambda *_: 0)
    if not may_hold_files:
        monkeypatch.setattr(resource, "getrlimit", lambda _: (0, 0))
    found = set()
    for steps in itertools.count():
        folder.reset(earlier, 5)
        job = folder.loading(2)
        job.advance(steps)
        if job.has_ended:
            break
        store(earlier if earlier is save else save_shards, folder.name, version(1), 5)
        job.advance()
        assert job.error is None
        found.add(number_of(job.results))
    assert 1 in found


def test_a_load_that_has_begun_to_read_needs_no_pause_in_the_saves(folder, monkeypatch):
    store(save_shards, folder.name, version(0), 3)
    real, numbers = arrays._load._read_summing, itertools.count(1)

    def read_after_a_save(*arguments):
        store(save_shards, folder.name, version(next(numbers)), 3)
        real(*arguments)

    monkeypatch.setattr(arrays._load, "_read_summing", read_after_a_save)
    assert number_of([arrays.load(folder._comm, folder.name)]) == 0
    assert next(numbers) > 3


def test_a_load_writes_nothing_even_after_a_killed_save(folder, monkeypatch):
    folder.reset(save_shards)
    job = folder.saving(save_shards, 2, 1)
    while folder.current() == 0:
        job.step()
    job.kill()
    real = os.open

    def open_to_read(path, flags, *rest):
        assert flags & (os.O_ACCMODE | os.O_CREAT) == os.O_RDONLY
        return real(path, flags, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_to_read)
        patch.delattr(fcntl, "flock")
        for name in ("replace", "unlink", "mkdir", "rmdir", "fsync"):
            patch.delattr(os, name)
        assert number_of(loaded(folder.name, 3)) == 1


def test_a_manifest_that_goes_stale_on_nfs_is_read_again(folder, monkeypatch):
    folder.reset(save)
    real, calls = os.preadv, itertools.count()

    def stale_at_first(*arguments):
        if next(calls) < 3:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return real(*arguments)

    monkeypatch.setattr(os, "preadv", stale_at_first)
    assert number_of(loaded(folder.name, 2)) == 0


def test_ranks_whose_writes_undo_each_other_commit_nothing(folder, monkeypatch):
    folder.reset(save)
    real = os.pwrite

    def write_whole_pages(file, data, offset):
        if offset and len(data) == version(1).nbytes // 2:
            real(file, bytes(version(1).nbytes), 128)
        return real(file, data, offset)

    def play(comm):
        save(comm, folder.name, version(1)[arrays.share(comm, ROWS)])

    monkeypatch.setattr(os, "pwrite", write_whole_pages)
    assert_fails(2, play, arrays.StorageError, "Use save_shards")
    folder.assert_tidy(save, 2, 0)


@pytest.mark.parametrize(
    ("mount", "refusal"),
    [
        ("nfs4 server:/ rw,vers=4.2,nocto,hard", "nocto"),
        ("fuse.s3fs s3fs rw", "not atomic"),
        ("nfs server:/ rw,vers=3,nolock", None),
        ("lustre 10.0.0.1@tcp:/fs rw,localflock", None),
    ],
)
def test_only_mounts_that_could_lose_a_save_are_refused(
    folder, tmp_path_factory, monkeypatch, mount, refusal
):
    folder.reset(save)
    device, table = folder.path.stat().st_dev, tmp_path_factory.mktemp("proc") / "mountinfo"
    table.write_text(
        "1 0 999:1 / /other rw - nfs server:/ rw,nocto\n"
        f"2 0 {os.major(device)}:{os.minor(device)} / /data rw shared:1 - {mount}\n"
    )
    monkeypatch.setattr(_folder, "_MOUNTS", table)
    if refusal:
        assert_fails(2, lambda c: save(c, folder.name, [1]), arrays.StorageError, refusal)
    else:
        store(save, folder.name, version(1), 2)
    folder.assert_tidy(save, 2, 0 if refusal else 1)
