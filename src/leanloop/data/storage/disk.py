"""Files on a disk or a network share."""

import errno
import os
import stat
from pathlib import Path

from leanloop.data.storage.files import Entries, Status, retrying

_PERMANENT_ERRORS = (
    errno.ENOENT,
    errno.EACCES,
    errno.EPERM,
    errno.ELOOP,
    errno.ENOTDIR,
    errno.EISDIR,
)


def entries(folder: str) -> Entries:
    found, folders, files = os.stat(folder), list[str](), list[str]()
    with os.scandir(folder) as listing:
        for entry in listing:
            # `is_dir` raises for a link to itself.
            if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
                files.append(entry.name)
            elif not (entry.is_symlink() and _leads_up(Path(entry))):
                folders.append(entry.name)
    identity = (found.st_dev, found.st_ino) if found.st_ino else os.path.realpath(folder)
    return Entries(folders, files, identity)


def status(path: str) -> Status:
    try:
        found = os.stat(path)
    except OSError:
        if os.path.islink(path) and not os.path.exists(path):
            raise OSError(errno.ENOENT, "a link to nothing") from None
        found = retrying(lambda: os.stat(path), _may_pass, _failure(path))
    if not stat.S_ISREG(found.st_mode):  # opening a pipe would hang
        raise OSError(errno.EISDIR, "not a regular file")
    return Status(found.st_size, found.st_mtime_ns)


def read(path: str, start: int = 0, size: int = -1) -> bytes:
    """It is opened for each read, so no handle piles up or shares its offset across a fork."""

    def attempt() -> bytes:
        with open(path, "rb", buffering=0) as file:
            file.seek(start)
            return file.read(size)

    return retrying(attempt, _may_pass, _failure(path))


def _may_pass(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno not in _PERMANENT_ERRORS


def _failure(path: str) -> str:
    return f"Reading {path} keeps failing ({{}}). Check the disk or the network share."


def _leads_up(link: Path) -> bool:
    """A link to a folder that it lies in is a loop, and would pull in every other class."""
    target = link.resolve()
    return any(above.resolve().is_relative_to(target) for above in link.parents)
