"""Saving and loading sound files."""

import pickle
import tracemalloc
from pathlib import Path

import numpy
import pytest
from allfold import InvalidArgumentError, MismatchError, arrays
from allfold.arrays import _load, _npy, _rows
from arrays_support import (
    NESTED,
    PADDED,
    assert_fails,
    assert_same,
    assert_shares,
    bytes_read,
    every_array,
    file_names,
    listing,
    loaded,
    on_ranks,
    sample,
    store,
)

both_forms = pytest.mark.parametrize("save", [arrays.save, arrays.save_shards])


@both_forms
@pytest.mark.parametrize("whole", every_array())
def test_an_array_loads_unchanged_here_and_in_numpy(tmp_path, save, whole):
    store(save, tmp_path / "x", whole, 3)
    assert listing(tmp_path) == file_names("x", save, 3)
    assert_shares(loaded(tmp_path / "x", 2), whole)
    assert_shares([numpy.load(path) for path in sorted(tmp_path.glob("*.npy"))], whole)


@both_forms
@pytest.mark.parametrize("ranks", [1, 2, 5, 13])
def test_uneven_parts_load_onto_any_number_of_ranks(tmp_path, save, ranks):
    whole = sample((11, 777))
    parts = numpy.split(whole, [0, 8, 8, 9])
    on_ranks(5, lambda comm: save(comm, tmp_path / "x", parts[comm.rank]))
    assert_shares(loaded(tmp_path / "x", ranks), whole)


@pytest.mark.parametrize("block_bytes", [3, 40, 1000])
def test_rows_may_be_longer_or_shorter_than_a_block(tmp_path, monkeypatch, block_bytes):
    for module in (_load, _npy, _rows):
        monkeypatch.setattr(module, "BLOCK_BYTES", block_bytes)
    whole = numpy.asfortranarray(sample((40, 7, 9)))
    store(arrays.save, tmp_path / "x", whole, 2)
    numpy.save(tmp_path / "y", whole)
    for ranks in (1, 3):
        assert_shares(loaded(tmp_path / "x", ranks), whole)
        assert_shares(loaded(tmp_path / "y", ranks), whole)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("orders", ["CCCC", "FFFF", "FCCF"])
def test_shards_without_a_manifest_load(tmp_path, version, orders):
    whole = sample((12, 2, 3), NESTED if version == (3, 0) else PADDED)
    for index, part in enumerate(numpy.split(whole, [7, 7, 8])):
        with open(tmp_path / f"x-{index:05}-of-00004.npy", "wb") as file:
            numpy.lib.format.write_array(file, part.copy(orders[index]), version)
    for ranks in (1, 5):
        assert_shares(loaded(tmp_path / "x", ranks), whole)


@both_forms
def test_a_type_keeps_its_metadata(tmp_path, save):
    colour = numpy.dtype("u1", metadata={"enum": {"red": 0, "green": 1}})
    length = numpy.dtype(">f4", metadata={"unit": "m"})
    record = numpy.dtype([("colour", colour), ("sides", length, (2,))], True, metadata={"v": 2})
    for dtype in (colour, record):
        store(save, tmp_path / "x", sample(5, dtype), 2)
        assert_shares(found := loaded(tmp_path / "x", 2), sample(5, dtype))
        assert found[1].dtype.metadata == dtype.metadata
    assert found[0].dtype["colour"].metadata == colour.metadata
    assert found[0].dtype["sides"].base.metadata == length.metadata

    opaque = sample(2, numpy.dtype("u1", metadata={"kind": object()}))
    assert_fails(2, lambda c: save(c, tmp_path / "x", opaque), InvalidArgumentError, "metadata")


def test_a_type_with_a_long_description_is_kept(tmp_path):
    whole = sample(3, [("long name " * 7000, "u1")])
    store(arrays.save, tmp_path / "x", whole, 1)
    assert_shares(loaded(tmp_path / "x", 2), whole)
    assert_same(numpy.load(tmp_path / "x.npy", max_header_size=1 << 20), whole)


@pytest.mark.parametrize("form", ["one file", "shards", "numpy", "fortran"])
def test_each_rank_reads_only_its_rows(tmp_path, form):
    whole = sample((10_001, 100))
    if form in ("numpy", "fortran"):
        numpy.save(tmp_path / "x", whole.copy("F" if form == "fortran" else "C"))
        extra = 1000
    else:
        store(arrays.save if form == "one file" else arrays.save_shards, tmp_path / "x", whole, 3)
        extra = 1000 + 2 * 4096 + (tmp_path / "x.allfold-manifest.json").stat().st_size
    loaded(tmp_path / "x", 1)  # Whatever Python imports on the way is read now.
    found = on_ranks(7, lambda comm: bytes_read(lambda: arrays.load(comm, tmp_path / "x")))
    assert_shares([rows for rows, _ in found], whole)
    for rows, count in found:
        assert rows.nbytes <= count <= rows.nbytes + extra


def test_saving_and_loading_hold_no_second_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(_rows, "BLOCK_BYTES", 1 << 16)
    whole = sample((1024, 1024)).T
    tracemalloc.start()
    store(arrays.save, tmp_path / "x", whole, 2)
    saving = tracemalloc.get_traced_memory()[1]
    loaded(tmp_path / "x", 2)
    loading = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert saving < 0.2 * whole.nbytes
    assert loading < 1.2 * whole.nbytes


@both_forms
def test_names_are_literal_and_leave_their_neighbours_alone(tmp_path, save):
    stems = [
        "a.b c",
        "aXb c",
        "a",
        "a*",
        "[a]",
        "?",
        "a-1",
        "a.allfold-manifest",
        ".a",
        "données\n",
    ]
    folder = tmp_path / "[x] *"
    folder.mkdir()
    (folder / "a-00000-of-00002.npy.bak").touch()
    (folder / "a.manifest.json").touch()
    for seed, stem in enumerate(stems):
        store(save, folder / stem, sample(4, seed=seed), 2)
    for seed, stem in enumerate(stems):
        assert_shares(loaded(f"{folder}/{stem}.npy", 1), sample(4, seed=seed))
    assert len(listing(folder)) == 2 + len(stems) * len(file_names("x", save, 2))


def test_files_can_be_renamed_together_or_loaded_singly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store(arrays.save_shards, "x.npy", sample(6), 2)
    for name in listing(tmp_path):
        Path(name).rename("y" + name[1:])
    assert_shares(loaded("y", 3), sample(6))
    assert_shares(loaded("y-00001-of-00002.npy", 1), sample(6)[3:])


def test_loading_has_no_use_for_pickle(tmp_path, monkeypatch):
    store(arrays.save_shards, tmp_path / "x", sample(6, NESTED), 2)
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    assert_shares(loaded(tmp_path / "x", 3), sample(6, NESTED))


@both_forms
def test_what_cannot_be_saved_is_refused_and_writes_nothing(tmp_path, save):
    def refuse(name, rows, kind, cause):
        def play(comm):
            save(comm, *((name, rows) if comm.rank == 2 else (tmp_path / "x", sample(2))))

        assert assert_fails(3, play, kind, cause).blamed == (2,)

    name = tmp_path / "x"
    refuse(name, 1.5, InvalidArgumentError, "no dimensions")
    refuse(name, [[1], [2, 3]], InvalidArgumentError, "not an array")
    refuse(name, [{}], InvalidArgumentError, "refers to objects")
    refuse(name, sample(2, PADDED)[["pair", "flag"]], InvalidArgumentError, "cannot describe")
    refuse(name, sample(2, "f4"), MismatchError, "float32")
    refuse(name, sample((2, 1)), MismatchError, "(1,)")
    refuse(tmp_path / "y", sample(2), MismatchError, "the name")
    refuse(None, sample(2), InvalidArgumentError, "not a path")
    refuse(f"{tmp_path}/", sample(2), InvalidArgumentError, "does not end in a name")
    refuse(f"{name}-00000-of-00002", sample(2), InvalidArgumentError, "name of a shard")
    assert_fails(2, lambda c: save(c, name / "x", sample(2)), arrays.StorageError, "No such file")
    assert listing(tmp_path) == []


def test_the_first_format_still_loads():
    """These files are never rewritten. The second shard is empty, and the first has two chunks."""
    expected = numpy.zeros((200, 2), [("id", ">u4"), ("größe", "<f8"), ("tag", "S3")])
    expected["id"] = numpy.arange(400).reshape(200, 2)
    expected["größe"] = expected["id"] / 4
    expected["tag"] = expected["id"].astype("S3")
    for ranks in (1, 4):
        for stem in ("shards", "one-file"):
            assert_shares(loaded(Path(__file__).parent / "fixtures/v1" / stem, ranks), expected)
