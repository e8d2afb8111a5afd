"""Makes a save's staged files the current ones, beside any number of other saves.

1. Begin: create the staged manifest, empty, before any other file of the save.
2. Commit: fill it, and rename it into place. Saves are ordered by these renames.
3. Fence: delete what earlier saves have not published yet.
4. Publish: delete the earlier .npy files, and give the new ones their final names.

A load prefers the staged files of the manifest's save, so steps 3 and 4 may stop anywhere.

No save waits for another, since that may be frozen. Two rules make this safe:

- A staged manifest is created once. So a save that has none, and after that is not the current
  one, never will be, and anyone may delete its files.
- A save changes a final name only by a rename that needs something of its own: its staged file to
  fill the name, or its trash folder to clear it. Once step 3 of a later save has deleted those, it
  can do no harm, however late it wakes.

The lock on a staged manifest only tells that its save still runs. Where locks fail or do not reach
other hosts, a running save may be taken for a killed one. It then fails to commit, and says so.
"""

import errno
import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from . import _folder, _manifest, _npy
from ._manifest import DamagedManifestError, Manifest
from ._names import Name, staged
from ._step import StorageError

UNSEEN = (
    "All ranks must share the folder. Where its file system has no locks between hosts, another "
    "save under this name may have cleared this one away: save again"
)


class Transaction:
    """Rank 0's part in one save. An error in its block rolls back what is not committed."""

    def __init__(self, name: Name) -> None:
        _clear_ended(name)
        self._name = name
        self.save_id, self._file = _begin(name)
        self._pending = staged(name.manifest, self.save_id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with suppress(OSError):
            os.close(self._file)
        # Give the space back, above all on a disk that is full.
        if isinstance(error, Exception):
            with suppress(OSError, StorageError):
                _unlink(self._pending)
                _clear(self._name, {self.save_id})

    def commit(self, manifest: Manifest) -> None:
        name = self._name
        _folder.refresh(name.folder)
        for final in manifest.files(name):
            if not staged(final, self.save_id).exists():
                raise StorageError(f"it cannot see the new {final}. {UNSEEN}")
        with _npy.naming(self._pending, "write"):
            _npy.write(self._file, 0, manifest.encode().encode())
            os.fsync(self._file)
        _folder.sync(name.folder)
        try:
            os.replace(self._pending, name.manifest)
        except OSError as error:
            if not _folder.is_gone(error):
                raise
            # NFS reports a rename as failed if it had to send it twice.
            if not self._is_current():
                raise StorageError(f"it cannot see the new {name.manifest}. {UNSEEN}") from error
        # SMB lets nobody read a file that is locked.
        with suppress(OSError):
            fcntl.flock(self._file, fcntl.LOCK_UN)
        try:
            self._publish(manifest)
        except (OSError, StorageError) as error:
            raise StorageError(f"the new {name} loads, but is not all in place: {error}") from error

    def _publish(self, manifest: Manifest) -> None:
        name = self._name
        _folder.sync(name.folder)
        _clear_ended(name)
        try:
            self._replace_files(manifest)
        except OSError:
            # A later save has fenced this one off, and publishes its own files.
            if self._is_current():
                raise
        _folder.sync(name.folder)
        _clear(name, {self.save_id})

    def _is_current(self) -> bool:
        return _current_id(self._name) == self.save_id

    def _replace_files(self, manifest: Manifest) -> None:
        name, finals = self._name, manifest.files(self._name)
        # Earlier shards all go first, so that not even a reader who ignores the manifest finds a mix.
        if earlier := [path for path in name.find_files() if manifest.sharded or path != finals[0]]:
            trash = name.trash(self.save_id)
            _make_trash(trash)
            # A save that commits after this check finds the trash, and removes it.
            if not self._is_current():
                return
            for path in earlier:
                if path.is_dir() and not path.is_symlink():
                    raise StorageError(f"{path} is a folder. Move it away")
                os.replace(path, trash / path.name)
            _remove_trash(name, self.save_id)
            _folder.sync(name.folder)
        for final in finals:
            os.replace(staged(final, self.save_id), final)


def _begin(name: Name) -> tuple[str, int]:
    """A new id, and a descriptor of its staged manifest."""
    while True:
        save_id = secrets.token_hex(8)
        path = staged(name.manifest, save_id)
        with _npy.naming(path, "write"):
            file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        # Until it is locked, another save takes it for a killed one's.
        if not _is_held_against(file, fcntl.LOCK_EX) and path.exists():
            return save_id, file
        os.close(file)
        _unlink(path)


def _is_held_against(file: int, mode: int) -> bool:
    """Takes the lock if it is free, and if the file system has locks."""
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _end_unless_running(name: Name, save_id: str) -> bool:
    """Whether the save can no longer commit."""
    path = staged(name.manifest, save_id)
    try:
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except PermissionError:
        return False
    except OSError as error:
        if _folder.is_gone(error):
            return True
        raise
    try:
        if _is_held_against(file, fcntl.LOCK_SH):
            return False
        _unlink(path)
        return True
    finally:
        os.close(file)


def _clear_ended(name: Name) -> None:
    # A format that is newer than ours is refused before anything is deleted.
    _current_id(name)
    found = sorted(set(name.find_staged().values()))
    _clear(name, {save_id for save_id in found if _end_unless_running(name, save_id)})


def _clear(name: Name, ended: set[str]) -> None:
    """Deletes the files of these saves, which can no longer commit, but for the current one's."""
    if not (unused := ended and ended - {_current_id(name)}):
        return
    # The manifest that makes them needless may not have reached the disk yet.
    _folder.sync(name.folder)
    for path, save_id in name.find_staged().items():
        if save_id in unused and path == name.trash(save_id):
            _remove_trash(name, save_id)
        elif save_id in unused:
            _unlink(path)


def _current_id(name: Name) -> str | None:
    try:
        manifest = _manifest.read(name)
    except DamagedManifestError:
        return None
    return None if manifest is None else manifest.save_id


def _make_trash(trash: Path) -> None:
    os.mkdir(trash)
    # Whoever may save here must be able to empty it.
    folder = os.stat(trash.parent)
    with suppress(OSError):
        os.chown(trash, -1, folder.st_gid)
    with suppress(OSError):
        os.chmod(trash, folder.st_mode)


def _remove_trash(name: Name, save_id: str) -> None:
    trash, discarded = name.trash(save_id), name.discarded(save_id)
    # Its owner may be filling it meanwhile, and other saves emptying it.
    while True:
        try:
            with _unless_gone():
                os.rmdir(trash)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        with _unless_gone():
            # NFS keeps a deleted file in its folder while it is open, so each leaves first.
            for entry in os.listdir(trash):
                os.replace(trash / entry, discarded)
                os.unlink(discarded)


def _unlink(path: Path) -> None:
    with _unless_gone():
        os.unlink(path)


@contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not _folder.is_gone(error):
            raise
