"""Reads and writes parts of .npy files."""

import ast
import io
import os
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy
from numpy.lib import format as npy_format

from .. import InvalidArgumentError
from ._rows import BLOCK_BYTES, Bytes, Rows, RowType, as_bytes, is_shape
from ._step import StorageError, describe

_MAGIC = b"\x93NUMPY"
_LENGTH_BYTES = {(1, 0): 2, (2, 0): 4, (3, 0): 4}
_ALIGNMENT = 64
HEADER_LIMIT_BYTES = 1 << 20


class Header(NamedTuple):
    """What a file says of itself, in values that JSON can carry."""

    descr: str
    shape: list[int]
    fortran_order: bool
    data_offset: int

    def row_type(self) -> RowType:
        return RowType(parse_descr(self.descr), tuple(self.shape[1:]))


@contextmanager
def naming(path: Path, verb: str) -> Iterator[None]:
    """The system's errors become ones that name the file."""
    try:
        yield
    except EOFError:
        raise StorageError(f"{path} is truncated") from None
    except OSError as error:
        raise StorageError(f"cannot {verb} {path}: {error.strerror or error}") from error


@contextmanager
def opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    with naming(path, "read" if flags == os.O_RDONLY else "write"):
        # A named pipe in the file's place must not block the call.
        file = os.open(path, flags | os.O_NONBLOCK, 0o666)
        try:
            yield file
        finally:
            os.close(file)


def read_into(file: int, offset: int, out: Bytes) -> None:
    while len(out):
        count = os.preadv(file, [out.data], offset)
        if count == 0:
            raise EOFError
        offset, out = offset + count, out[count:]


def read(file: int, offset: int, count: int) -> bytes:
    out = numpy.empty(count, numpy.uint8)
    read_into(file, offset, out)
    return out.tobytes()


def write(file: int, offset: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while len(rest):
        count = os.pwrite(file, rest, offset)
        offset, rest = offset + count, rest[count:]


def parse_descr(descr: str) -> numpy.dtype[Any]:
    return npy_format.descr_to_dtype(ast.literal_eval(descr))


def descr_of(dtype: numpy.dtype[Any]) -> str:
    """`dtype` as a header spells it."""
    try:
        descr = repr(npy_format.dtype_to_descr(dtype))
        if parse_descr(descr) == dtype:
            return descr
    except (ValueError, TypeError, SyntaxError):
        pass
    raise InvalidArgumentError(
        f"a .npy file cannot describe the type {dtype}. It needs one of NumPy's own, with any "
        "fields in order and apart, as numpy.lib.recfunctions.repack_fields leaves them"
    )


def encode_header(descr: str, shape: tuple[int, ...]) -> bytes:
    """The header of a C-ordered array, in the oldest version that can hold it."""
    text = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}".encode()
    if len(text) + _ALIGNMENT > HEADER_LIMIT_BYTES:
        raise InvalidArgumentError("the type takes over 1 MiB to describe")
    version = (3, 0) if not text.isascii() else (2, 0) if len(text) > 65_000 else (1, 0)
    start, width = _MAGIC + bytes(version), _LENGTH_BYTES[version]
    text += b" " * (-(len(start) + width + len(text) + 1) % _ALIGNMENT) + b"\n"
    return start + len(text).to_bytes(width, "little") + text


def read_header(file: int, path: Path) -> Header:
    """The header of a file that holds rows, and is as long as it says."""
    start = read(file, 0, len(_MAGIC) + 2)
    if not start.startswith(_MAGIC):
        raise StorageError(f"{path} is not a .npy file")
    major, minor = start[-2:]
    if (width := _LENGTH_BYTES.get((major, minor))) is None:
        raise StorageError(f"{path} has the unknown .npy version {major}.{minor}")
    length = int.from_bytes(read(file, len(start), width), "little")
    if length > HEADER_LIMIT_BYTES:
        raise StorageError(f"{path} has a header of {length} bytes, and the limit is 1 MiB")
    text = read(file, len(start) + width, length)
    size = os.fstat(file).st_size
    try:
        # NumPy exposes no reader for version 3, which is version 2 in UTF-8.
        text = text.decode().encode("ascii", "backslashreplace") if major == 3 else text
        stream = io.BytesIO(len(text).to_bytes(4, "little") + text)
        shape, fortran_order, dtype = npy_format.read_array_header_2_0(stream, len(text))
        if not is_shape(shape) or dtype.subdtype:
            raise ValueError(f"no array has the shape {reprlib.repr(shape)} and the type {dtype}")
    except Exception as error:
        raise StorageError(f"{path} has a damaged header ({describe(error)})") from error
    if dtype.hasobject:
        raise StorageError(f"{path} holds pickled objects, which are never loaded")
    if not shape:
        raise StorageError(f"{path} holds an array with no dimensions, and so no rows")
    offset = len(start) + width + length
    if size != (expected := offset + dtype.itemsize * prod(shape)):
        fault = "truncated" if size < expected else "too long"
        raise StorageError(f"{path} is {fault}: it has {size} bytes, and should have {expected}")
    return Header(descr_of(dtype), list(shape), fortran_order, offset)


def read_rows(file: int, header: Header, first: int, out: Rows) -> None:
    """Fills `out` with the file's rows from `first` on, and reads no others."""
    if header.fortran_order and prod(out.shape[1:]) > 1:
        count = max(1, BLOCK_BYTES // out.itemsize)
        for start in range(0, len(out), count):
            _read_columns(file, header, first + start, out[start : start + count])
    else:
        read_into(file, header.data_offset + first * RowType.of(out).nbytes, as_bytes(out))


def _read_columns(file: int, header: Header, first: int, out: Rows) -> None:
    """In Fortran order a file is a run of columns, and each has one element of every row."""
    row_shape, item_bytes, file_rows = out.shape[1:], out.itemsize, header.shape[0]
    table = as_bytes(out).view(f"V{item_bytes}").reshape(len(out), -1)
    count = max(1, BLOCK_BYTES // (len(out) * max(item_bytes, 8)))
    for start in range(0, table.shape[1], count):
        columns = numpy.arange(start, min(start + count, table.shape[1]))
        block = numpy.empty((len(columns), len(out) * item_bytes), numpy.uint8)
        runs = block.reshape(1, -1) if len(out) == file_rows else block
        for column, run in enumerate(runs, start):
            read_into(file, header.data_offset + (column * file_rows + first) * item_bytes, run)
        places = numpy.ravel_multi_index(numpy.unravel_index(columns, row_shape, "F"), row_shape)
        table[:, places] = block.view(table.dtype).T
