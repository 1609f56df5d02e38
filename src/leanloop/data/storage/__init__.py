"""Listing and reading files, wherever they lie.

A path is on a disk, unless it is below a mounted `Tree`. That is how archives and buckets read as
folders. As with a disk, an `OSError` is about one file. If a whole archive or a server cannot be
reached, that is a `Failure`, which is never taken for a broken file.
"""

import io
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import IO

from leanloop.data.storage import disk, remote
from leanloop.data.storage.archives import ranges
from leanloop.data.storage.files import Entries, Status
from leanloop.data.storage.tree import MOUNTED, Tree
from leanloop.system.addresses import is_address

AnyPath = str | Path
BLOCK_BYTES = 2**22


def tree_of(path: AnyPath) -> Tree | None:
    text = f"{path}{os.sep}".replace(os.sep, "/") if MOUNTED else ""
    roots = [root for root in MOUNTED if text.startswith(f"{root}/")]
    return MOUNTED[max(roots, key=len)] if roots else None


def entries(folder: AnyPath) -> Entries:
    return (tree_of(folder) or disk).entries(os.fspath(folder))


def status(path: AnyPath) -> Status:
    return (tree_of(path) or (remote if is_address(path) else disk)).status(os.fspath(path))


def read(path: AnyPath, start: int = 0, size: int = -1) -> bytes:
    store = tree_of(path) or (remote if is_address(path) else disk)
    return store.read(os.fspath(path), start, size)


def open_file(path: AnyPath) -> IO[bytes]:
    if tree_of(path) or is_address(path):
        return io.BytesIO(read(path))
    return open(path, "rb")


def open_stream(path: AnyPath) -> IO[bytes]:
    """For reading from the start. Unlike `open_file`, it never holds a large file whole."""
    return _open_in_blocks(os.fspath(path), may_seek=False)


def open_seekable(path: AnyPath) -> IO[bytes]:
    """The same for a reader that seeks. A file that a zip has compressed is unpacked to disk."""
    return _open_in_blocks(os.fspath(path), may_seek=True)


def _open_in_blocks(path: str, may_seek: bool) -> IO[bytes]:
    tree = tree_of(path)
    if not (tree or is_address(path)) or (size := status(path).size) <= BLOCK_BYTES:
        return open_file(path)
    if tree:
        return tree.open(path, BLOCK_BYTES, may_seek)
    return ranges(partial(remote.read, path), size, BLOCK_BYTES)


def prefetching(base: AnyPath, names: Iterable[str]) -> AbstractContextManager[None]:
    """For files below `base` that the block reads in this order. It helps only in a bucket."""
    tree = tree_of(base)
    if not (tree and is_address(base)):
        return nullcontext()
    return tree.prefetching([f"{base}/{name}" for name in names])
