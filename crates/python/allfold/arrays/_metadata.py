"""A type's metadata, such as h5py's names of an enum, for which a .npy header has no place."""

import ast
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import numpy

from .. import InvalidArgumentError
from ._npy import HEADER_LIMIT_BYTES

_Type: TypeAlias = numpy.dtype[Any]
_Path: TypeAlias = tuple[str | None, ...]
"""The names of the fields that lead to a type. None leads to the elements of a subarray."""


def split(dtype: _Type) -> tuple[_Type, str | None]:
    """The type without metadata, and any that it had as a Python literal."""
    found: dict[_Path, dict[Any, Any]] = {}

    def take(path: _Path, part: _Type) -> None:
        if part.metadata:
            found[path] = dict(part.metadata)

    bare = _rebuild(dtype, (), take)
    if not found or bare != dtype:
        return dtype, None
    with suppress(ValueError, TypeError, SyntaxError):
        if len(text := repr(found)) <= HEADER_LIMIT_BYTES and ast.literal_eval(text) == found:
            return bare, text
    raise InvalidArgumentError(
        f"the metadata of the type {dtype} cannot be saved: it must be Python literals, of at most "
        "1 MiB. Pass a view of the array with a type that has none"
    )


def join(bare: _Type, metadata: str | None) -> _Type:
    if metadata is None:
        return bare
    found = dict(ast.literal_eval(metadata))
    return _rebuild(bare, (), lambda path, _: found.get(path))


def _rebuild(dtype: _Type, path: _Path, metadata_of: Callable[[_Path, _Type], Any]) -> _Type:
    form: Any = dtype.str if dtype.metadata else dtype
    if dtype.subdtype:
        base, shape = dtype.subdtype
        form = (_rebuild(base, (*path, None), metadata_of), shape)
    elif dtype.names is not None and dtype.fields is not None:
        fields = [dtype.fields[name] for name in dtype.names]
        form = {
            "names": dtype.names,
            "formats": [_rebuild(dtype[name], (*path, name), metadata_of) for name in dtype.names],
            "offsets": [field[1] for field in fields],
            "titles": [field[2] if len(field) > 2 else None for field in fields],
            "itemsize": dtype.itemsize,
        }
    metadata = metadata_of(path, dtype)
    rebuilt: _Type = numpy.dtype(form, metadata=metadata) if metadata else numpy.dtype(form)
    return rebuilt
