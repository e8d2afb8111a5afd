"""Files that are missing, damaged or at odds with each other."""

import hashlib
import json
import os

import numpy
import pytest
from allfold import arrays
from arrays_support import (
    assert_fails,
    assert_load_fails,
    assert_shares,
    file_names,
    listing,
    loaded,
    on_ranks,
    sample,
    store,
)

WHOLE = sample((12, 500))


class Saved:
    """Four shards and their manifest."""

    def __init__(self, folder):
        self.name = folder / "x"
        self.manifest = folder / "x.allfold-manifest.json"
        self.shard = folder / "x-00002-of-00004.npy"
        store(arrays.save_shards, self.name, WHOLE, 4)

    def rewrite_manifest(self, **changes):
        """With the checksum that the manual specifies."""
        fields = json.loads(self.manifest.read_text()) | changes
        del fields["sha256"]
        text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
        fields["sha256"] = hashlib.sha256(text.encode()).hexdigest()
        self.manifest.write_text(json.dumps(fields))


@pytest.fixture
def saved(tmp_path):
    return Saved(tmp_path)


def edit(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


DAMAGE = {
    "missing": (os.unlink, "is missing"),
    "empty": (edit(lambda data: b""), "is truncated"),
    "cut in the header": (edit(lambda data: data[:40]), "is truncated"),
    "cut in the rows": (edit(lambda data: data[:-1]), "is truncated"),
    "extended": (edit(lambda data: data + b"\0"), "is too long"),
    "text": (edit(lambda data: b"1,2,3\n4,5,6\n"), "is not a .npy file"),
    "new version": (edit(lambda data: data[:6] + b"\4" + data[7:]), "version 4.0"),
    "vast header": (edit(lambda data: data[:6] + b"\2\0\xff\xff\xff\xff"), "limit is 1 MiB"),
    "garbled": (edit(lambda data: data.replace(b"'shape'", b"(shape'")), "damaged header"),
    "negative": (edit(lambda data: data.replace(b"(3, 500)", b"(-3,500)")), "damaged header"),
    "other type": (lambda path: numpy.save(path, sample((3, 500), ">i4")), "type >i4, where"),
    "other shape": (lambda path: numpy.save(path, sample((3, 5))), "shape (5,)"),
    "no dimensions": (lambda path: numpy.save(path, 1), "no dimensions"),
    "objects": (lambda path: numpy.save(path, numpy.array([{}])), "never loaded"),
    "folder": (lambda path: path.unlink() or path.mkdir(), "Is a directory"),
    "pipe": (lambda path: path.unlink() or os.mkfifo(path), "cannot read"),
}


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_shard_is_named_on_every_rank(saved, damage, has_manifest):
    harm, cause = DAMAGE[damage]
    harm(saved.shard)
    if not has_manifest:
        saved.manifest.unlink()
    assert_load_fails(saved.name, saved.shard.name, cause)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (WHOLE[:3], "is corrupt"),
        (WHOLE[6:8], "has 2 rows"),
        (numpy.asfortranarray(WHOLE[6:9]), "Fortran"),
    ],
)
def test_a_shard_of_another_save_is_found_out(saved, rows, cause):
    numpy.save(saved.shard, rows)
    assert_load_fails(saved.name, saved.shard.name, cause, "delete the manifest")


@pytest.mark.parametrize("save", [arrays.save, arrays.save_shards])
def test_a_flipped_bit_is_found_in_any_chunk(tmp_path, save):
    store(save, tmp_path / "x", WHOLE, 2)
    for path in tmp_path.glob("*.npy"):
        sound = path.read_bytes()
        for place in [*range(128, len(sound), 3000), len(sound) - 1]:
            path.write_bytes(sound[:place] + bytes([sound[place] ^ 4]) + sound[place + 1 :])
            assert_load_fails(tmp_path / "x", path.name, "is corrupt")
        path.write_bytes(sound)


def test_without_a_manifest_nothing_is_guessed(saved, tmp_path):
    saved.manifest.unlink()
    for stray, cause in [
        ("x.npy", "different saves"),
        ("x-00000-of-00001.npy", "different saves"),
        ("x-00004-of-00004.npy", "numbered from 0"),
    ]:
        numpy.save(tmp_path / stray, WHOLE)
        assert_load_fails(saved.name, stray, cause)
        (tmp_path / stray).unlink()
    assert_load_fails(tmp_path / "y", "nothing is saved")
    assert_load_fails(tmp_path / "absent/y", "absent", "No such file")


@pytest.mark.parametrize(
    "change",
    [
        lambda data: b"",
        lambda data: data[:-20],
        lambda data: b"[]",
        lambda data: b"[" * 100_000,
        lambda data: b"\xff" + data,
        lambda data: data.replace(b"<i4", b"<f4"),
    ],
)
def test_a_damaged_manifest_is_refused_and_can_be_saved_over(saved, tmp_path, change):
    edit(change)(saved.manifest)
    assert_load_fails(saved.name, "x.allfold-manifest.json is damaged")
    store(arrays.save_shards, saved.name, WHOLE, 2)
    assert listing(tmp_path) == file_names("x", arrays.save_shards, 2)


@pytest.mark.parametrize(
    "changes",
    [
        {"id": "/../../elsewhere"},
        {"version": 0},
        {"sharded": "yes"},
        {"descr": "open('x')"},
        {"row_shape": [-500]},
        {"row_shape": [1] * 65},
        {"row_shape": [1 << 63, 0]},
        {"dtype_metadata": "open('x')"},
        {"chunk_bytes": 0},
        {"parts": []},
        {"parts": ["../elsewhere.npy"]},
        {"parts": [{"rows": 12, "crc32": ""}]},
    ],
    ids=str,
)
def test_a_manifest_with_a_right_checksum_is_still_checked(saved, changes):
    saved.rewrite_manifest(**changes)
    assert_load_fails(saved.name, "x.allfold-manifest.json is damaged")


def test_a_manifest_may_be_reformatted_and_have_more_keys(saved):
    saved.rewrite_manifest(note="café")
    text = json.dumps(json.loads(saved.manifest.read_text()), indent=4, ensure_ascii=False)
    saved.manifest.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_shares(loaded(saved.name, 2), WHOLE)


def test_a_newer_format_is_neither_loaded_nor_saved_over(saved, tmp_path):
    saved.manifest.write_text('{"format": "allfold.arrays", "version": 2}')
    assert_load_fails(saved.name, "format version 2", "Upgrade")
    assert_fails(2, lambda c: arrays.save(c, saved.name, WHOLE), arrays.StorageError, "version 2")
    assert listing(tmp_path) == file_names("x", arrays.save_shards, 4)


def test_a_shard_that_rank_0_cannot_see_is_not_committed(saved, tmp_path, monkeypatch):
    real_open = os.open
    (tmp_path / "other host").mkdir()

    def open_elsewhere(path, *rest):
        moved = os.fspath(path).replace("x-00001-of-00002", "other host/x")
        return real_open(moved, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_elsewhere)
        assert_fails(
            2, lambda c: arrays.save_shards(c, saved.name, WHOLE), arrays.StorageError, "share the"
        )
    assert_shares(on_ranks(2, lambda comm: arrays.load(comm, saved.name)), WHOLE)
