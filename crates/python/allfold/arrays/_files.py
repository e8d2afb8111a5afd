"""The files of one saved version, while saves rename and delete them."""

import os
import resource
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Self

from . import _folder, _npy
from ._names import staged
from ._step import StorageError


class Files:
    """A file that is held open keeps its contents, whatever is saved later."""

    def __init__(self, paths: list[Path], save_id: str | None) -> None:
        self.paths = paths
        self._save_id = save_id
        self._held: dict[int, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        while self._held:
            os.close(self._held.popitem()[1])

    def hold(self, indices: Iterable[int], ranks: int) -> bool:
        """Opens as many as the process can spare, if it has all `ranks`. Says whether that is all."""
        spare = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // (4 * ranks)
        wanted = dict.fromkeys(indices)
        for index in islice(wanted, max(spare, 2)):
            self._held[index] = self._open(index)
        return len(self._held) == len(wanted)

    @contextmanager
    def opened(self, index: int) -> Iterator[int]:
        file = self._held[index] if index in self._held else self._open(index)
        try:
            with _npy.naming(self.paths[index], "read"):
                yield file
        finally:
            if index not in self._held:
                os.close(file)

    def _open(self, index: int) -> int:
        final = self.paths[index]
        # A file only ever moves from the first name to the second.
        paths = [final] if self._save_id is None else [staged(final, self._save_id), final]
        for path in paths:
            with _npy.naming(path, "read"):
                try:
                    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                except OSError as error:
                    if not _folder.is_gone(error):
                        raise
                _folder.refresh(final.parent)
        raise StorageError(f"{final} is missing")
