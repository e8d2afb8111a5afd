"""Saves that stop at each of their file operations."""

import errno
import itertools
import os
import shutil
import stat

import numpy
import pytest
from allfold import arrays
from allfold.arrays import save, save_shards
from arrays_support import file_names, fingerprint, listing, loaded, outcome, sample, store

# Of one shape, so that only their values could tell a mix.
OLD, NEW, NEWER = (sample((6, 3), seed=seed) for seed in range(3))

OPERATIONS = ("open", "pwrite", "fsync", "replace", "unlink", "mkdir", "rmdir")


def numpy_shards(comm, name, rows):
    numpy.save(f"{name}-{comm.rank:05}-of-{comm.size:05}.npy", rows)


def numpy_file(comm, name, rows):
    numpy.save(name, rows)


def nothing(comm, name, rows):
    pass


overwrites = pytest.mark.parametrize(
    ("first", "first_ranks", "second"),
    [
        (save_shards, 2, save_shards),
        (save_shards, 3, save_shards),
        (save_shards, 2, save),
        (save, 3, save_shards),
        (save, 2, save),
        (numpy_shards, 2, save_shards),
        (numpy_shards, 3, save),
        (numpy_file, 1, save),
        (numpy_file, 1, save_shards),
        (nothing, 1, save_shards),
    ],
)


def intercept(patch, wrapper):
    """Has `wrapper(operation, real, *arguments)` stand in for each file operation."""
    for operation in OPERATIONS:
        real = getattr(os, operation)
        patch.setattr(os, operation, lambda *rest, o=operation, r=real: wrapper(o, r, *rest))


def restore(folder, files):
    shutil.rmtree(folder)
    folder.mkdir()
    for name, content in sorted(files):
        if content is None:
            (folder / name).mkdir()
        elif (folder / name).parent.exists():
            (folder / name).write_bytes(content)


def paths(folder):
    return {str(path.relative_to(folder)): path for path in folder.rglob("*")}


def content_of(path):
    return None if path.is_dir() else path.read_bytes()


def contents(folder):
    return frozenset((name, content_of(path)) for name, path in paths(folder).items())


def which(folder):
    """The number of the array that loads, or None if nothing is saved."""
    try:
        found = fingerprint(loaded(folder / "x", 1)[0])
    except arrays.StorageError as error:
        assert "nothing is saved" in str(error)
        return None
    return [fingerprint(array) for array in (OLD, NEW, NEWER)].index(found)


def states_after_a_kill(folder, action):
    """What the folder holds before and after each operation, and half way through each write."""
    states = [contents(folder)]

    def record(operation, real, *arguments):
        if operation == "pwrite":
            file, data, offset = arguments
            real(file, data[: len(data) // 2], offset)
            states.append(contents(folder))
        result = real(*arguments)
        states.append(contents(folder))
        return result

    with pytest.MonkeyPatch.context() as patch:
        intercept(patch, record)
        action()
    return list(dict.fromkeys(states))


def states_after_a_power_cut(folder, action):
    """Only synced bytes survive, with any of the changes to the folder since it was synced.

    It gives all such states, and the only one that is possible once `action` has returned.
    """

    def entries():
        return {name: path.stat().st_ino for name, path in paths(folder).items()}

    synced = entries()
    data = {inode: (folder / name).read_bytes() for name, inode in synced.items()}
    changes, states = [], set()

    def possible():
        for kept in itertools.product([False, True], repeat=len(changes)):
            names = dict(synced)
            for change in itertools.compress(changes, kept):
                names |= change
            yield frozenset(
                (name, None if name.endswith(".trash") else data.get(inode, b""))
                for name, inode in names.items()
                if inode
            )

    def record(operation, real, *arguments):
        nonlocal synced
        before = entries()
        result = real(*arguments)
        after = entries()
        if after != before:
            names = before | after
            changes.append({n: after.get(n) for n in names if before.get(n) != after.get(n)})
        if operation == "fsync" and stat.S_ISDIR((status := os.fstat(*arguments)).st_mode):
            synced = after
            changes.clear()
        elif operation == "fsync":
            (name,) = (name for name, inode in after.items() if inode == status.st_ino)
            data[status.st_ino] = (folder / name).read_bytes()
        states.update(possible())
        return result

    with pytest.MonkeyPatch.context() as patch:
        intercept(patch, record)
        action()
    (last,) = possible()
    return states, last


@overwrites
def test_a_killed_save_leaves_the_earlier_array_or_the_new(tmp_path, first, first_ranks, second):
    store(first, tmp_path / "x", OLD, first_ranks)
    earlier = which(tmp_path)
    found = []
    for state in states_after_a_kill(tmp_path, lambda: store(second, tmp_path / "x", NEW, 2)):
        restore(tmp_path, state)
        found.append(which(tmp_path))
        rows = [row for path in tmp_path.glob("*.npy") for row in numpy.load(path).tolist()]
        assert any(all(row in array.tolist() for row in rows) for array in (OLD, NEW))
    assert [key for key, _ in itertools.groupby(found)] == [earlier, 1]
    assert listing(tmp_path) == file_names("x", second, 2)


@overwrites
def test_so_does_a_power_cut(tmp_path, first, first_ranks, second):
    store(first, tmp_path / "x", OLD, first_ranks)
    earlier = which(tmp_path)
    states, last = states_after_a_power_cut(tmp_path, lambda: store(second, tmp_path / "x", NEW, 2))
    assert last == contents(tmp_path)
    found = set()
    for state in states:
        restore(tmp_path, state)
        found.add(which(tmp_path))
    assert found == {earlier, 1}


@pytest.mark.parametrize("third", [save, save_shards])
def test_a_save_over_a_killed_one_may_be_killed_too(tmp_path, third):
    name = tmp_path / "x"
    store(save_shards, name, OLD, 2)
    states = states_after_a_kill(tmp_path, lambda: store(save_shards, name, NEW, 2))
    # One for each set of names, as the first test covers files that are half written.
    for state in {frozenset(dict(state)): state for state in states}.values():
        restore(tmp_path, state)
        earlier = which(tmp_path)
        later = states_after_a_kill(tmp_path, lambda: store(third, name, NEWER, 2))
        assert listing(tmp_path) == file_names("x", third, 2)
        for again in {frozenset(dict(state)): state for state in later}.values():
            restore(tmp_path, again)
            assert which(tmp_path) in (earlier, 2)


@pytest.mark.parametrize("second", [save, save_shards])
def test_a_full_disk_at_any_operation_fails_every_rank(tmp_path, second):
    store(save_shards, tmp_path / "x", OLD, 2)
    earlier = contents(tmp_path)
    found = set()
    for failing in itertools.count():
        count = itertools.count()

        def fail_once(operation, real, *arguments, failing=failing, count=count):
            if next(count) == failing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            intercept(patch, fail_once)
            error = outcome(2, lambda c: second(c, tmp_path / "x", NEW[arrays.share(c, 6)]))
        if next(count) <= failing:
            break
        assert isinstance(error, arrays.StorageError) and "No space left" in str(error)
        if "loads, but is not all in place" in str(error):
            assert which(tmp_path) == 1
        else:
            assert contents(tmp_path) == earlier
        found.add((which(tmp_path), *error.blamed))
        restore(tmp_path, earlier)
    assert error is None
    assert found == {(0, 0), (0, 1), (1, 0)}


def test_short_reads_and_writes_are_continued(tmp_path, monkeypatch):
    pwrite, preadv = os.pwrite, os.preadv
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: pwrite(file, data[:7], at))
    monkeypatch.setattr(os, "preadv", lambda file, into, at: preadv(file, [into[0][:5]], at))
    store(save, tmp_path / "x", NEW, 2)
    assert which(tmp_path) == 1
