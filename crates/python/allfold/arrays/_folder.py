"""What saves and loads need of the file system that holds a folder."""

import errno
import os
from contextlib import suppress
from pathlib import Path

from ._step import StorageError

_MOUNTS = Path("/proc/self/mountinfo")
_RENAMES_BY_COPYING = ("fuse.s3fs", "fuse.rclone")


def is_gone(error: OSError) -> bool:
    """NFS says ESTALE of what another host has deleted."""
    return error.errno in (errno.ENOENT, errno.ESTALE)


def refresh(folder: Path) -> None:
    """NFS trusts the names that it has cached, and those it found absent, until this."""
    with suppress(PermissionError):
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def sync(folder: Path) -> None:
    file = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(file)
    except OSError as error:
        # Some file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise StorageError(f"cannot sync {folder}: {error.strerror}") from error
    finally:
        os.close(file)


def require_capacity(folder: Path, count: int) -> None:
    """A broadcast array may be of any size, and would fill the disk before it failed."""
    with suppress(OSError):
        status = os.statvfs(folder)
        # Some file systems give no size.
        if 0 < (capacity := status.f_blocks * status.f_frsize) < count:
            raise StorageError(
                f"the array has {count} bytes, and the file system of {folder} {capacity} in all"
            )


def require_coherent(folder: Path) -> None:
    """Refuses the mounts that are known to let one save destroy another."""
    device = os.stat(folder).st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    try:
        mounts = [line.split(" ") for line in os.fsdecode(_MOUNTS.read_bytes()).split("\n")]
    except OSError:
        return
    for *_, kind, _, options in (fields for fields in mounts if fields[2:3] == [number]):
        if kind in _RENAMES_BY_COPYING:
            raise StorageError(
                f"{folder} is on {kind}, whose renames are not atomic. Save elsewhere, and copy "
                "the files"
            )
        if kind.startswith("nfs") and "nocto" in options.split(","):
            raise StorageError(
                f"{folder} is mounted with nocto, which hides other hosts' saves. Mount it without"
            )
