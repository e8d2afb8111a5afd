"""The file whose arrival makes a save the current one. docs/arrays.md specifies it."""

import hashlib
import json
import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from . import _folder, _metadata, _npy
from ._names import SAVE_ID, Name
from ._rows import Bytes, RowType, is_shape
from ._step import StorageError

_FORMAT = "allfold.arrays"
_VERSION = 1
_CRC_DIGITS = 8
_LIMIT_BYTES = 256 << 20
_MARK_BYTES = 96
_STALE_READS = 100


class DamagedManifestError(StorageError):
    """No version of allfold could load this manifest."""


class Part(NamedTuple):
    """The rows that one rank saved."""

    rows: int
    crc32: str
    """Eight hexadecimal digits for each chunk."""

    def checksum(self, chunk: int) -> int:
        return int(self.crc32[chunk * _CRC_DIGITS : (chunk + 1) * _CRC_DIGITS], 16)


@dataclass(frozen=True)
class Manifest:
    """It holds no path: the names of the files follow from its own."""

    save_id: str
    sharded: bool
    descr: str
    row_shape: tuple[int, ...]
    chunk_bytes: int
    parts: list[Part]
    metadata: str | None

    def row_type(self) -> RowType:
        return RowType(_metadata.join(_npy.parse_descr(self.descr), self.metadata), self.row_shape)

    def files(self, name: Name) -> list[Path]:
        return name.files(len(self.parts) if self.sharded else None)

    def encode(self) -> str:
        fields = {
            "format": _FORMAT,
            "version": _VERSION,
            "id": self.save_id,
            "sharded": self.sharded,
            "descr": self.descr,
            "row_shape": self.row_shape,
            "chunk_bytes": self.chunk_bytes,
            "parts": [part._asdict() for part in self.parts],
        }
        if self.metadata is not None:
            fields["dtype_metadata"] = self.metadata
        return json.dumps(fields | {"sha256": _digest(fields)}, indent=1) + "\n"


class Checksums:
    """The checksums of a part's chunks, from its bytes in pieces of any length."""

    def __init__(self, chunk_bytes: int) -> None:
        self._chunk_bytes = chunk_bytes
        self._room = 0
        self.values: list[int] = []

    def add(self, data: Bytes) -> None:
        rest = data.data
        while len(rest):
            if self._room == 0:
                self.values.append(0)
                self._room = self._chunk_bytes
            piece, rest = rest[: self._room], rest[self._room :]
            self.values[-1] = zlib.crc32(piece, self.values[-1])
            self._room -= len(piece)

    def __str__(self) -> str:
        return "".join(f"{value:0{_CRC_DIGITS}x}" for value in self.values)


def choose_chunk_bytes(total_bytes: int, ranks: int) -> int:
    """Short chunks spare a load from reading others' rows, and few keep the manifest short."""
    chunks = max(16_384, 64 * ranks)
    return max(4096, 1 << (max(total_bytes - 1, 0) // chunks).bit_length())


def read(name: Name) -> Manifest | None:
    """The manifest of `name`, if it has one."""
    text = _read_bytes(name, None)
    return None if text is None else decode(text, name.manifest)


def mark(name: Name) -> str | None:
    """Something short that every save changes: its manifest's first bytes, which have its id."""
    start = _read_bytes(name, _MARK_BYTES)
    return None if start is None else start.hex()


def _read_bytes(name: Name, most: int | None) -> bytes | None:
    path, tries = name.manifest, _STALE_READS
    with _npy.naming(path, "read"):
        while True:
            _folder.refresh(name.folder)
            try:
                try:
                    os.lstat(path)
                except FileNotFoundError:
                    return None
                return _read_file(path, most)
            except OSError as error:
                # On NFS, a file that another host has replaced can be read no further.
                tries -= 1
                if not (_folder.is_gone(error) and tries):
                    raise


def _read_file(path: Path, most: int | None) -> bytes:
    file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        size = os.fstat(file).st_size
        if most is None and size > _LIMIT_BYTES:
            raise _damaged(path, f"it has {size} bytes, and the limit is 256 MiB")
        return _npy.read(file, 0, min(size, most or size))
    finally:
        os.close(file)


def decode(text: str | bytes, path: Path) -> Manifest:
    try:
        fields = json.loads(text)
        if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
            raise ValueError(f'its "format" is not "{_FORMAT}"')
        version = fields.get("version")
        if _is_count(version) and fields["version"] > _VERSION:
            raise StorageError(
                f"{path} has format version {version}, and this allfold knows only up to "
                f"{_VERSION}. Upgrade allfold"
            )
        if fields.pop("sha256", None) != _digest(fields):
            raise ValueError("it does not match its checksum")
        return _validate(fields)
    except (ValueError, TypeError, SyntaxError, LookupError, RecursionError) as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, cause: object) -> DamagedManifestError:
    return DamagedManifestError(
        f"{path} is damaged: {cause}. Without it, the .npy files load unchecked"
    )


def _validate(fields: dict[str, Any]) -> Manifest:
    def field(key: str, kind: type, holds: Any = lambda _: True) -> Any:
        if type(fields.get(key)) is not kind or not holds(fields[key]):
            raise ValueError(f'its "{key}" is not valid')
        return fields[key]

    field("version", int, lambda version: version == _VERSION)
    manifest = Manifest(
        field("id", str, re.compile(SAVE_ID).fullmatch),
        field("sharded", bool),
        field("descr", str, _is_short),
        tuple(field("row_shape", list, is_shape)),
        field("chunk_bytes", int, lambda size: size > 0),
        [Part(part["rows"], part["crc32"]) for part in field("parts", list, len)],
        field("dtype_metadata", str, _is_short) if "dtype_metadata" in fields else None,
    )
    row_bytes = manifest.row_type().nbytes
    for index, (rows, crc32) in enumerate(manifest.parts):
        if not (
            _is_count(rows)
            and re.fullmatch("[0-9a-f]*", crc32)
            and len(crc32) == _CRC_DIGITS * -(-rows * row_bytes // manifest.chunk_bytes)
        ):
            raise ValueError(f"its part {index} is not valid")
    return manifest


def _is_short(literal: str) -> bool:
    """Parsing one takes hundreds of times its length."""
    return len(literal) <= _npy.HEADER_LIMIT_BYTES


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _digest(fields: dict[str, Any]) -> str:
    """Of the values and not the text, so that a change of line endings does no harm."""
    canonical = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()
