"""The stored fixtures are read through their manifests. They would load without, but unchecked."""

import shutil
from pathlib import Path

import pytest
from arrays_support import assert_load_fails


@pytest.mark.parametrize(
    ("stem", "file"), [("shards", "shards-00002-of-00003.npy"), ("one-file", "one-file.npy")]
)
def test_the_checksums_of_the_first_format_still_count(tmp_path, stem, file):
    shutil.copytree(Path(__file__).parent / "fixtures/v1", tmp_path, dirs_exist_ok=True)
    data = bytearray((tmp_path / file).read_bytes())
    data[-1] ^= 1
    (tmp_path / file).write_bytes(data)
    assert_load_fails(tmp_path / stem, f"{file} is corrupt")
