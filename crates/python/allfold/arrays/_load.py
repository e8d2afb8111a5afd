"""Loads .npy files onto any number of ranks."""

from itertools import accumulate, chain
from pathlib import Path

import numpy

from .. import Communicator
from . import _manifest, _npy
from ._manifest import Checksums, Manifest
from ._names import Name, PathName, staged
from ._npy import Header
from ._rows import BLOCK_BYTES, Bytes, Rows, RowType, as_bytes, overlaps, share
from ._step import Step, StorageError

_REMEDY = "If another program replaced it on purpose, delete the manifest"


def load(comm: Communicator, name: PathName) -> Rows:
    """Reads this rank's `share` of the array in NAME.npy, or in the shards of `name`.

    If the files have a manifest they are checked against it. Nothing is ever unpickled.
    """
    with Step(comm, "load") as step:
        saved = Name.parse(name)
        step.require_same("the name", saved)
        if comm.rank == 0:
            manifest = _manifest.read(saved)
            paths = _unlisted_files(saved) if manifest is None else _listed_files(saved, manifest)
            step.tell([manifest and manifest.encode(), [path.name for path in paths]])
    text, files = step.heard[0]
    paths = [saved.folder / file for file in files]

    with Step(comm, "load") as step:
        manifest = None if text is None else _manifest.decode(text, saved.manifest)
        step.tell([_npy.read_header(path) for path in paths[share(comm, len(paths))]])
    headers = [Header(*header) for header in chain.from_iterable(step.heard)]

    with Step(comm, "load"):
        row_type = headers[0].row_type() if manifest is None else manifest.row_type()
        if comm.rank == 0:
            _check_headers(paths, headers, row_type, manifest)

    with Step(comm, "load"):
        lengths = [header.shape[0] for header in headers]
        wanted = share(comm, sum(lengths))
        out = row_type.allocate(wanted.stop - wanted.start)
        if manifest is None:
            for index, first, rows in overlaps(wanted, lengths, out):
                with _npy.opened(paths[index]) as file:
                    _npy.read_rows(file, headers[index], first, rows)
        else:
            _read_parts(manifest, paths, headers, wanted, out)
    return out


def _listed_files(name: Name, manifest: Manifest) -> list[Path]:
    paths = []
    for final in manifest.files(name):
        unpublished = staged(final, manifest.save_id)
        paths.append(unpublished if unpublished.exists() else final)
        if not paths[-1].exists():
            raise StorageError(f"{final} is missing")
    return paths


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
    manifest: Manifest, paths: list[Path], headers: list[Header], wanted: slice, out: Rows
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
        with _npy.opened(paths[holder]) as file:
            _read_summing(file, base + start - lead, lead, checksums)
            _read_summing(file, base + start, rows.nbytes, checksums, as_bytes(rows))
            _read_summing(file, base + end, trail, checksums)
        for chunk, value in enumerate(checksums.values, start // chunk_bytes):
            if value != part.checksum(chunk):
                raise StorageError(
                    f"{paths[holder]} is corrupt: the chunk at byte {base + chunk * chunk_bytes} "
                    f"does not match its checksum. {_REMEDY}"
                )


def _read_summing(
    file: int, offset: int, count: int, checksums: Checksums, out: Bytes | None = None
) -> None:
    for start in range(0, count, BLOCK_BYTES):
        size = min(BLOCK_BYTES, count - start)
        block = numpy.empty(size, numpy.uint8) if out is None else out[start : start + size]
        _npy.read_into(file, offset + start, block)
        checksums.add(block)
