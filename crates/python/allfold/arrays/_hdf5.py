"""Loads a dataset of HDF5 files onto any number of ranks."""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from .. import Communicator, InvalidArgumentError, UnavailableError
from ._names import PathName, as_text
from ._rows import BLOCK_BYTES, Rows, RowType, overlaps, share
from ._step import Step, StorageError

_MOST_FILES = 1 << 20


def load_hdf5(comm: Communicator, files: PathName | Iterable[PathName], dataset: str) -> Rows:
    """Reads this rank's `share` of `dataset`, whose rows run through `files` in the order given.

    It needs h5py.
    """
    with Step(comm, "load_hdf5") as step:
        several = isinstance(files, Iterable) and not isinstance(files, str | bytes)
        given: Any = files if several else [files]
        paths = [as_text(path) for path in islice(given, _MOST_FILES + 1)]
        if len(paths) > _MOST_FILES:
            raise InvalidArgumentError(f"the list has more than {_MOST_FILES} files")
        if not paths:
            raise InvalidArgumentError("the list of files is empty")
        if not isinstance(dataset, str):
            raise InvalidArgumentError(f"the name of a dataset is a string, not {dataset!r}")
        step.require_same("the dataset", repr(dataset))
        step.require_same("the number of files", len(paths))
        for index, path in enumerate(paths):
            step.require_same(f"file {index}", path)

    with Step(comm, "load_hdf5") as step:
        with _opened(paths[0], dataset) as source:
            row_type = _row_type(source)
        own_lengths = []
        for path in paths[share(comm, len(paths))]:
            with _opened(path, dataset) as source:
                if (found := _row_type(source)) != row_type:
                    raise StorageError(f"{path} has {found}, where {paths[0]} has {row_type}")
                own_lengths.append(source.shape[0])
        step.tell(own_lengths)
    lengths = list(chain.from_iterable(step.heard))

    with Step(comm, "load_hdf5"):
        wanted = share(comm, sum(lengths))
        out = row_type.allocate(wanted.stop - wanted.start)
        for index, first, rows in overlaps(wanted, lengths, out):
            with _opened(paths[index], dataset) as source:
                _read_rows(source, first, rows)
    return out


@contextmanager
def _opened(path: str, dataset: str) -> Iterator[Any]:
    try:
        h5py = importlib.import_module("h5py")
    except ImportError as error:
        raise UnavailableError(f"HDF5 files need h5py: pip install h5py ({error})") from error
    try:
        with h5py.File(path, "r") as file:
            source = file.get(dataset)
            if not isinstance(source, h5py.Dataset):
                raise StorageError(f"{path} has no dataset {dataset!r}")
            if not source.shape:
                raise StorageError(f"{dataset!r} in {path} has no dimensions, and so no rows")
            if source.dtype.hasobject:
                raise StorageError(f"{dataset!r} in {path} has elements of no fixed size")
            yield source
    except (StorageError, MemoryError):
        raise
    except Exception as error:
        # h5py reports damage as any of several built-in errors.
        raise StorageError(f"cannot read {dataset!r} in {path}: {error}") from error


def _row_type(source: Any) -> RowType:
    """An HDF5 element may be an array, whose dimensions NumPy adds to the shape."""
    return RowType(source.dtype.base, source.shape[1:] + source.dtype.shape)


def _read_rows(source: Any, first: int, out: Rows) -> None:
    if not source.dtype.shape:
        source.read_direct(out, slice(first, first + len(out)))
        return
    count = max(1, BLOCK_BYTES // RowType.of(out).nbytes)
    for start in range(0, len(out), count):
        block = out[start : start + count]
        block[...] = source[first + start : first + start + len(block)]
