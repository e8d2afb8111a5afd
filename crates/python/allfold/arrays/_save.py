"""Saves an array so that, wherever that stops, the earlier one or the new one loads.

The ranks write and sync the new files under names of their own, and rank 0's `Transaction` then
makes them the current ones.
"""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from numpy.typing import ArrayLike

from .. import Communicator, InvalidArgumentError
from . import _folder, _manifest, _metadata, _npy
from ._manifest import Checksums, Manifest, Part
from ._names import SHARD, Name, PathName, staged
from ._rows import Rows, RowType, as_rows, blocks, is_shape
from ._step import Step, StorageError
from ._transaction import UNSEEN, Transaction

_LONGEST_PAGE_BYTES = 64 << 10
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


def save(comm: Communicator, name: PathName, rows: ArrayLike) -> None:
    """Saves all ranks' `rows`, in rank order, as NAME.npy. Each rank writes its own.

    It replaces whatever was saved as `name`, in one file or in shards. Other jobs may save and
    load under that name meanwhile.
    """
    _save(comm, "save", name, rows, sharded=False)


def save_shards(comm: Communicator, name: PathName, rows: ArrayLike) -> None:
    """Saves each rank's `rows` as a file of its own, such as NAME-00003-of-00016.npy.

    In all else it is like `save`.
    """
    _save(comm, "save_shards", name, rows, sharded=True)


def _save(comm: Communicator, call: str, path: PathName, data: ArrayLike, sharded: bool) -> None:
    with Step(comm, call) as step:
        name, rows = Name.parse(path), as_rows(data)
        if re.search(rf"{SHARD}\Z", name.stem):
            raise InvalidArgumentError(f"{name} is the name of a shard. Leave out its numbers")
        bare, metadata = _metadata.split(rows.dtype)
        row_type, descr = RowType.of(rows), _npy.descr_of(bare)
        step.require_same("the name", name)
        step.require_same("the data", row_type)
        step.require_same("the type's metadata", metadata)
        step.tell(len(rows))
    counts = step.heard
    chunk_bytes = _manifest.choose_chunk_bytes(sum(counts) * row_type.nbytes, comm.size)
    final = name.shard(comm.rank, comm.size) if sharded else name.files(None)[0]

    with ExitStack() as cleanup:
        with Step(comm, call) as step:
            shape = (len(rows) if sharded else sum(counts), *row_type.shape)
            if not is_shape([sum(counts)]):
                raise InvalidArgumentError(f"no array has {sum(counts)} rows")
            header = _npy.encode_header(descr, shape)
            if comm.rank == 0:
                _folder.require_coherent(name.folder)
                _folder.require_capacity(name.folder, sum(counts) * row_type.nbytes)
                transaction = cleanup.enter_context(Transaction(name))
                step.tell(transaction.save_id)
                if not sharded:
                    _create(staged(final, transaction.save_id), header)
        save_id = step.heard[0]
        own = staged(final, save_id)
        offset = len(header) + (0 if sharded else sum(counts[: comm.rank]) * row_type.nbytes)

        flags = _CREATE if sharded else os.O_WRONLY
        with Step(comm, call) as step, _staged_file(own, flags) as file:
            if sharded:
                _npy.write(file, 0, header)
            crc32, ends = _write(file, offset, rows, chunk_bytes)
            step.tell(crc32)
        parts = [Part(*part) for part in zip(counts, step.heard, strict=True)]

        # An NFS client may write back a whole page, over the part that another host has written.
        if not sharded and comm.size > 1:
            with Step(comm, call), _staged_file(own, os.O_RDONLY) as file:
                if any(_npy.read(file, at, len(end)) != end for at, end in ends.items()):
                    raise StorageError(
                        f"the file system lets one rank's writes to {final} undo another's. Use "
                        "save_shards"
                    )

        with Step(comm, call):
            if comm.rank == 0:
                transaction.commit(
                    Manifest(save_id, sharded, descr, row_type.shape, chunk_bytes, parts, metadata)
                )


@contextmanager
def _staged_file(path: Path, flags: int) -> Iterator[int]:
    try:
        with _npy.opened(path, flags) as file:
            yield file
    except StorageError as error:
        if isinstance(error.__cause__, OSError) and _folder.is_gone(error.__cause__):
            raise StorageError(f"{error}. {UNSEEN}") from error
        raise


def _write(file: int, start: int, rows: Rows, chunk_bytes: int) -> tuple[str, dict[int, bytes]]:
    """Gives the checksums, and the first and the last page's worth of bytes by their offsets."""
    checksums, offset, head, tail = Checksums(chunk_bytes), start, b"", b""
    for block in blocks(rows):
        checksums.add(block)
        _npy.write(file, offset, block.data)
        offset += len(block)
        head += block[: _LONGEST_PAGE_BYTES - len(head)].tobytes()
        tail = (tail + block[-_LONGEST_PAGE_BYTES:].tobytes())[-_LONGEST_PAGE_BYTES:]
    os.fsync(file)
    return str(checksums), {start: head, offset - len(tail): tail}


def _create(path: Path, content: bytes) -> None:
    with _npy.opened(path, _CREATE) as file:
        _npy.write(file, 0, content)
        os.fsync(file)
