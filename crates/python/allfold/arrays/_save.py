"""Saves an array so that, wherever that stops, the earlier one or the new one loads.

1. Stage: the ranks write and sync the new files under names of their own.
2. Commit: rank 0 renames the new manifest into place.
3. Publish: rank 0 deletes the earlier files, and gives the new ones their final names.

A load prefers the staged files of the manifest's save, so step 3 may stop anywhere too.
"""

import errno
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from numpy.typing import ArrayLike

from .. import Communicator, Error, InvalidArgumentError
from . import _manifest, _npy
from ._manifest import Checksums, DamagedManifestError, Manifest, Part
from ._names import SHARD, Name, PathName, staged
from ._rows import Rows, RowType, as_rows, blocks
from ._step import Step, StorageError

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


def save(comm: Communicator, name: PathName, rows: ArrayLike) -> None:
    """Saves all ranks' `rows`, in rank order, as NAME.npy. Each rank writes its own.

    It replaces whatever was saved as `name`, in one file or in shards.
    """
    _save(comm, "save", name, rows, sharded=False)


def save_shards(comm: Communicator, name: PathName, rows: ArrayLike) -> None:
    """Saves each rank's `rows` as a file of its own, such as NAME-00003-of-00016.npy.

    It replaces whatever was saved as `name`, in one file or in shards.
    """
    _save(comm, "save_shards", name, rows, sharded=True)


def _save(comm: Communicator, call: str, path: PathName, data: ArrayLike, sharded: bool) -> None:
    with Step(comm, call) as step:
        name, rows = Name.parse(path), as_rows(data)
        if re.search(rf"{SHARD}\Z", name.stem):
            raise InvalidArgumentError(f"{name} is the name of a shard. Leave out its numbers")
        row_type, descr = RowType.of(rows), _npy.descr_of(rows.dtype)
        step.require_same("the name", name)
        step.require_same("the data", row_type)
        step.tell(len(rows))
    counts = step.heard
    chunk_bytes = _manifest.choose_chunk_bytes(sum(counts) * row_type.nbytes, comm.size)
    final = name.shard(comm.rank, comm.size) if sharded else name.files(None)[0]

    try:
        with Step(comm, call) as step:
            shape = (len(rows) if sharded else sum(counts), *row_type.shape)
            header = _npy.encode_header(descr, shape)
            if comm.rank == 0:
                _discard_uncommitted(name)
                save_id = secrets.token_hex(8)
                step.tell(save_id)
                if not sharded:
                    _create(staged(final, save_id), header)
        save_id = step.heard[0]

        flags = _CREATE if sharded else os.O_WRONLY
        with Step(comm, call) as step, _npy.opened(staged(final, save_id), flags) as file:
            if sharded:
                _npy.write(file, 0, header)
            before = 0 if sharded else sum(counts[: comm.rank])
            step.tell(_write(file, len(header) + before * row_type.nbytes, rows, chunk_bytes))
        parts = [Part(*part) for part in zip(counts, step.heard, strict=True)]

        with Step(comm, call):
            if comm.rank == 0:
                _commit(name, Manifest(save_id, sharded, descr, row_type.shape, chunk_bytes, parts))
    except StorageError:
        # Give the space back, above all on a disk that is full.
        if comm.rank == 0:
            with suppress(OSError, Error):
                _discard_uncommitted(name)
        raise


def _write(file: int, offset: int, rows: Rows, chunk_bytes: int) -> str:
    checksums = Checksums(chunk_bytes)
    for block in blocks(rows):
        checksums.add(block)
        _npy.write(file, offset, block.data)
        offset += len(block)
    os.fsync(file)
    return str(checksums)


def _create(path: Path, content: bytes) -> None:
    with _npy.opened(path, _CREATE) as file:
        _npy.write(file, 0, content)
        os.fsync(file)


def _commit(name: Name, manifest: Manifest) -> None:
    for final in manifest.files(name):
        if not staged(final, manifest.save_id).exists():
            raise StorageError(f"it cannot see the new {final}. All ranks must share the folder")
    _create(staged(name.manifest, manifest.save_id), manifest.encode().encode())
    _sync(name.folder)
    os.replace(staged(name.manifest, manifest.save_id), name.manifest)
    try:
        _sync(name.folder)
        _publish(name, manifest)
    except (OSError, StorageError) as error:
        raise StorageError(f"the new {name} loads, but is not all in place: {error}") from error


def _publish(name: Name, manifest: Manifest) -> None:
    finals = manifest.files(name)
    # Earlier shards all go first, so that not even a reader who ignores the manifest finds a mix.
    for path in name.find_files():
        if manifest.sharded or path != finals[0]:
            os.unlink(path)
    _sync(name.folder)
    for final in finals:
        os.replace(staged(final, manifest.save_id), final)
    for path in name.find_staged():
        os.unlink(path)
    _sync(name.folder)


def _discard_uncommitted(name: Name) -> None:
    """Deletes the staged files that the manifest has no use for."""
    try:
        current = _manifest.read(name)
    except DamagedManifestError:
        current = None
    found = name.find_staged()
    if unused := [path for path in found if current is None or found[path] != current.save_id]:
        # The manifest that makes them needless may not have reached the disk yet.
        _sync(name.folder)
        for path in unused:
            os.unlink(path)


def _sync(folder: Path) -> None:
    file = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(file)
    except OSError as error:
        # Some file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise StorageError(f"cannot sync {folder}: {error.strerror}") from error
    finally:
        os.close(file)
