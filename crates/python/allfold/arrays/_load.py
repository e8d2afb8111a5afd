"""Loads .npy files onto any number of ranks."""

from contextlib import ExitStack
from itertools import accumulate, chain
from pathlib import Path

import numpy

from .. import Communicator
from . import _manifest, _npy
from ._files import Files
from ._manifest import Checksums, Manifest
from ._names import Name, PathName
from ._npy import Header
from ._rows import BLOCK_BYTES, Bytes, Rows, RowType, as_bytes, overlaps, share, spans
from ._step import Step, StorageError

_REMEDY = "If another program replaced it on purpose, delete the manifest"
_ATTEMPTS = 1000


def load(comm: Communicator, name: PathName) -> Rows:
    """Reads this rank's `share` of the array in NAME.npy, or in the shards of `name`.

    If the files have a manifest they are checked against it. During saves, all ranks get their
    rows from the same one. Nothing is written, and nothing is ever unpickled.
    """
    for _ in range(_ATTEMPTS):
        with Step(comm, "load") as step:
            saved = Name.parse(name)
            step.require_same("the name", saved)
            if comm.rank == 0:
                mark, manifest = _manifest.mark(saved), _manifest.read(saved)
                step.tell([mark, manifest and manifest.encode()])
        mark, text = step.heard[0]
        try:
            rows = _load_unlisted(comm, saved) if text is None else _load(comm, saved, mark, text)
        except StorageError:
            if not _is_replaced(comm, saved, mark):
                raise
            continue
        if rows is not None:
            return rows
    raise StorageError(f"{saved} was saved anew during each of {_ATTEMPTS} attempts to load it")


def _is_replaced(comm: Communicator, name: Name, mark: str | None) -> bool:
    """If not, every file that a rank has opened so far belongs to the version with `mark`."""
    with Step(comm, "load") as step:
        if comm.rank == 0:
            step.tell(_manifest.mark(name) != mark)
    return bool(step.heard[0])


def _load(comm: Communicator, name: Name, mark: str, text: str) -> Rows | None:
    """This rank's rows, unless a save has overtaken the load."""
    with ExitStack() as cleanup:
        with Step(comm, "load") as step:
            manifest = _manifest.decode(text, name.manifest)
            files = cleanup.enter_context(Files(manifest.files(name), manifest.save_id))
            lengths = [part.rows for part in manifest.parts]
            wanted = share(comm, sum(lengths))
            needed = [index if manifest.sharded else 0 for index, _ in spans(wanted, lengths)]
            step.tell([files.hold(needed, comm.size), _own_headers(comm, files)])
        is_all_held = all(is_held for is_held, _ in step.heard)
        headers = [Header(*header) for _, some in step.heard for header in some]
        if is_all_held and _is_replaced(comm, name, mark):
            return None

        with Step(comm, "load"):
            row_type = manifest.row_type()
            if comm.rank == 0:
                _check_headers(files.paths, headers, row_type, manifest)
        with Step(comm, "load"):
            out = row_type.allocate(wanted.stop - wanted.start)
            _read_parts(manifest, files, headers, wanted, out)
    return out if is_all_held or not _is_replaced(comm, name, mark) else None


def _load_unlisted(comm: Communicator, name: Name) -> Rows | None:
    """As `_load`, for files without a manifest."""
    with Step(comm, "load") as step:
        if comm.rank == 0:
            step.tell([path.name for path in _unlisted_files(name)])
    files = Files([name.folder / file for file in step.heard[0]], None)

    with Step(comm, "load") as step:
        step.tell(_own_headers(comm, files))
    headers = [Header(*header) for header in chain.from_iterable(step.heard)]

    with Step(comm, "load"):
        row_type = headers[0].row_type()
        if comm.rank == 0:
            _check_headers(files.paths, headers, row_type, None)
    with Step(comm, "load"):
        lengths = [header.shape[0] for header in headers]
        wanted = share(comm, sum(lengths))
        out = row_type.allocate(wanted.stop - wanted.start)
        for index, first, rows in overlaps(wanted, lengths, out):
            with files.opened(index) as file:
                _npy.read_rows(file, headers[index], first, rows)
    return None if _is_replaced(comm, name, None) else out


def _own_headers(comm: Communicator, files: Files) -> list[Header]:
    headers = []
    for index in range(len(files.paths))[share(comm, len(files.paths))]:
        with files.opened(index) as file:
            headers.append(_npy.read_header(file, files.paths[index]))
    return headers


def _unlisted_files(name: Name) -> list[Path]:
    found = name.find_files()
    if not found:
        raise StorageError(f"nothing is saved as {name}: there is no {name}.npy, and no shard")
    first, shards = next(iter(found.items()))
    for path, others in found.items():
        if others != shards:
            raise StorageError(
                f"{first} and {path} belong to different saves, and no manifest says which is "
                "current. Delete the other's files"
            )
    if shards is None:
        return [first]
    for index in range(shards):
        if name.shard(index, shards) not in found:
            raise StorageError(f"{name.shard(index, shards)} is missing")
    paths = name.files(shards)
    if strays := found.keys() - paths:
        raise StorageError(f"{min(strays)} is not one of {shards} shards numbered from 0")
    return paths


def _check_headers(
    paths: list[Path], headers: list[Header], row_type: RowType, manifest: Manifest | None
) -> None:
    for index, (path, header) in enumerate(zip(paths, headers, strict=True)):
        found = header.row_type()
        if manifest is None:
            if found != row_type:
                raise StorageError(f"{path} has {found}, where {paths[0]} has {row_type}")
            continue
        parts = [manifest.parts[index]] if manifest.sharded else manifest.parts
        rows = sum(part.rows for part in parts)
        if (header.shape[0], found, header.fortran_order) != (rows, row_type, False):
            order = " in Fortran order" if header.fortran_order else ""
            raise StorageError(
                f"{path} has {header.shape[0]} {found}{order}, where its manifest has {rows} "
                f"{row_type}. {_REMEDY}"
            )


def _read_parts(
    manifest: Manifest, files: Files, headers: list[Header], wanted: slice, out: Rows
) -> None:
    row_bytes, chunk_bytes = RowType.of(out).nbytes, manifest.chunk_bytes
    lengths = [part.rows for part in manifest.parts]
    starts = list(accumulate(lengths, initial=0))
    for index, first, rows in overlaps(wanted, lengths, out):
        part = manifest.parts[index]
        holder, rows_before = (index, 0) if manifest.sharded else (0, starts[index])
        base = headers[holder].data_offset + rows_before * row_bytes
        # A checksum covers a whole chunk, so the read widens to the chunks that the rows touch.
        start = first * row_bytes
        end = start + rows.nbytes
        lead = start % chunk_bytes
        trail = min(-end % chunk_bytes, part.rows * row_bytes - end)
        checksums = Checksums(chunk_bytes)
        with files.opened(holder) as file:
            _read_summing(file, base + start - lead, lead, checksums)
            _read_summing(file, base + start, rows.nbytes, checksums, as_bytes(rows))
            _read_summing(file, base + end, trail, checksums)
        for chunk, value in enumerate(checksums.values, start // chunk_bytes):
            if value != part.checksum(chunk):
                raise StorageError(
                    f"{files.paths[holder]} is corrupt: the chunk at byte "
                    f"{base + chunk * chunk_bytes} does not match its checksum. {_REMEDY}"
                )


def _read_summing(
    file: int, offset: int, count: int, checksums: Checksums, out: Bytes | None = None
) -> None:
    for start in range(0, count, BLOCK_BYTES):
        size = min(BLOCK_BYTES, count - start)
        block = numpy.empty(size, numpy.uint8) if out is None else out[start : start + size]
        _npy.read_into(file, offset + start, block)
        checksums.add(block)
