"""What the files of a saved array are called."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from .. import InvalidArgumentError

PathName: TypeAlias = str | os.PathLike[str]

SAVE_ID = "[0-9a-f]{16}"
SHARD = "-([0-9]{5,})-of-([0-9]{5,})"
_DATA = rf"(?:{SHARD})?\.npy"


def as_text(path: PathName) -> str:
    try:
        return os.fsdecode(path)
    except TypeError:
        raise InvalidArgumentError(f"{path!r} is not a path") from None


def staged(path: Path, save_id: str) -> Path:
    """Where a save writes `path`, so that the earlier one stays whole meanwhile."""
    return path.with_name(f"{path.name}.{save_id}.new")


@dataclass(frozen=True)
class Name:
    """NAME, and the folder that holds its files."""

    folder: Path
    stem: str

    @staticmethod
    def parse(path: PathName) -> "Name":
        text = as_text(path)
        folder, last = os.path.split(text)
        stem = last.removesuffix(".npy")
        if not stem or last in (".", "..") or "\0" in text:
            raise InvalidArgumentError(f"{text!r} does not end in a name for the array's files")
        return Name(Path(folder), stem)

    def __str__(self) -> str:
        return os.path.join(self.folder, self.stem)

    @property
    def manifest(self) -> Path:
        return self.folder / f"{self.stem}.allfold-manifest.json"

    def files(self, shards: int | None) -> list[Path]:
        """So many shards, or with None the one file."""
        if shards is None:
            return [self.folder / f"{self.stem}.npy"]
        return [self.shard(index, shards) for index in range(shards)]

    def shard(self, index: int, shards: int) -> Path:
        return self.folder / f"{self.stem}-{index:05}-of-{shards:05}.npy"

    def trash(self, save_id: str) -> Path:
        """The folder into which a save moves the files that it replaces."""
        return self.folder / f"{self.stem}.{save_id}.trash"

    def discarded(self, save_id: str) -> Path:
        """Where a file from the trash is deleted."""
        return self.folder / f"{self.stem}.{save_id}.old"

    def find_files(self) -> dict[Path, int | None]:
        """The .npy files that are there, each with the number of shards that its name gives."""
        return {path: int(found[2]) if found[2] else None for path, found in self._find(_DATA)}

    def find_staged(self) -> dict[Path, str]:
        """What unfinished saves have there, each with the id of its save."""
        file = rf"(?:{_DATA}|\.allfold-manifest\.json)\.(?P<id>{SAVE_ID})\.new"
        found = self._find(rf"(?:{file}|\.(?P<owner>{SAVE_ID})\.(?:trash|old))")
        return {path: match["id"] or match["owner"] for path, match in found}

    def _find(self, ending: str) -> list[tuple[Path, re.Match[str]]]:
        pattern = re.compile(re.escape(self.stem) + ending)
        matches = map(pattern.fullmatch, sorted(os.listdir(self.folder)))
        return [(self.folder / found[0], found) for found in matches if found]
