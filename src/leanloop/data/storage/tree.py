"""A folder that lies in archives or in a bucket, through one mapped index of where each file is."""

import errno
import json
import mmap
import os
import struct
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, cached_property, partial
from itertools import accumulate
from typing import IO, Any, cast

from leanloop.data.packed import MappedBytes
from leanloop.data.storage import disk, remote
from leanloop.data.storage.archives import Kind, Member, Read, content_of, ranges, stream_of
from leanloop.data.storage.files import MAX_FILE_BYTES, Entries, Status, too_large
from leanloop.system.addresses import is_address
from leanloop.system.errors import Failure, UserError

AT_A_TIME, MOST_BYTES_AHEAD = 32, 2**26
_MEMBER, _END = struct.Struct("<BqqqIi"), struct.Struct("<3q")
Archives = list[tuple[str, Status]]  # each below the root, or "" for the root itself
MOUNTED: dict[str, "Tree"] = {}  # by their roots, with forward slashes


def write_index(
    file: IO[bytes], files: Iterable[tuple[str, Member | bytes]], archives: Archives
) -> None:
    """Texts, then a record for each path in sorted order, their offsets, and the archives."""
    records, folders = list[bytes](), {""}
    for path, member in files:
        if isinstance(member, bytes):
            member = Member(Kind.TEXT, offset=file.tell(), size=file.write(member))
        above = path
        if member.kind != Kind.FOLDER:
            records.append(_key(path) + _MEMBER.pack(*member))
            above = path.rpartition("/")[0]
        while above not in folders:
            folders.add(above)
            records.append(_key(above) + _MEMBER.pack(*Member(Kind.FOLDER)))
            above = above.rpartition("/")[0]
    records.sort()
    offsets = array("q", accumulate(map(file.write, records), initial=file.tell()))
    file.write(bytes(-file.tell() % 8))
    ends = file.tell(), len(offsets)
    file.write(offsets)
    length = file.write(json.dumps(archives).encode())
    file.write(_END.pack(*ends, length))


def _key(path: str) -> bytes:
    """In this form, a folder's entries sort next to each other."""
    folder, _, name = path.rpartition("/")
    return f"{folder}\0{name}\0".encode(errors="surrogateescape")


def read_archive(path: str, status: Status, start: int, size: int) -> bytes:
    size = max(0, min(size, status.size - start))
    if is_address(path):
        return remote.read(path, start, size)
    try:
        if disk.status(path) == status:
            return disk.read(path, start, size)
    except OSError as error:
        raise UserError(f"Cannot read {path} ({error.strerror}). Put it back.") from None
    raise Failure(f"{path} has changed while it was in use. Start the command again.")


class Tree:
    """Making one mounts it, so one that is sent to a worker is mounted there too."""

    def __init__(self, root: str, index: MappedBytes, version: str) -> None:
        """`version` changes whenever any of its files does."""
        self.root, self._index, self.version = root, index, version
        self._ahead: dict[str, Future[bytes]] = {}
        self._waiting: deque[str] = deque()
        MOUNTED[root.replace(os.sep, "/")] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Tree, (self.root, self._index, self.version)

    def entries(self, folder: str) -> Entries:
        if (name := self._inner(folder)) and self._member(folder).kind != Kind.FOLDER:
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        prefix = f"{name}\0".encode(errors="surrogateescape")
        found = Entries([], [], folder)
        for number in range(self._place(prefix), self._place(prefix[:-1] + b"\1")):
            record = self._record(number)
            names = found.folders if record[-_MEMBER.size] == Kind.FOLDER else found.files
            names.append(record[len(prefix) : -_MEMBER.size - 1].decode(errors="surrogateescape"))
        return found

    def status(self, path: str) -> Status:
        member = self._file(path)
        of_archive = self._archives[member.archive][1].stamp if member.kind >= Kind.IN_TAR else 0
        return Status(member.size, hash((member.checksum, member.offset, of_archive)))

    def read(self, path: str, start: int = 0, size: int = -1) -> bytes:
        if size < 0 and not start and (future := self._ahead.pop(path, None)):
            self._request_more()
            return future.result()
        return self._read(path, start, size)

    def open(self, path: str, block: int, may_seek: bool) -> IO[bytes]:
        member = self._file(path)
        if member.kind >= Kind.IN_TAR:
            return stream_of(member, self._archive_of(member), block, may_seek)
        if member.kind == Kind.TEXT:
            return ranges(partial(self._read, path), member.size, block)
        read = remote.read if is_address(path) else disk.read
        return ranges(partial(read, path), member.size, block)

    @contextmanager
    def prefetching(self, paths: list[str]) -> Iterator[None]:
        self._waiting = deque(paths)
        self._request_more()
        try:
            yield
        finally:
            for future in self._ahead.values():
                future.cancel()
            self._ahead, self._waiting = {}, deque()

    def _request_more(self) -> None:
        while self._waiting and len(self._ahead) < AT_A_TIME:
            path = self._waiting[0]
            if len(self._ahead) * self._member(path).size > MOST_BYTES_AHEAD:
                return
            self._ahead[self._waiting.popleft()] = _threads(os.getpid()).submit(self._read, path)

    def _read(self, path: str, start: int = 0, size: int = -1) -> bytes:
        member = self._file(path)
        size = max(0, member.size - start if size < 0 else min(size, member.size - start))
        if start + size > MAX_FILE_BYTES or (start and member.size > MAX_FILE_BYTES):
            raise too_large()
        if not size:
            return b""
        if member.kind == Kind.FILE:
            read = remote.read if is_address(path) else disk.read
            return read(path, start, size)
        if member.kind == Kind.TEXT:
            return bytes(self._index.view[member.offset + start :][:size])
        return content_of(member, self._archive_of(member), start, size)

    def _archive_of(self, member: Member) -> Read:
        name, status = self._archives[member.archive]
        return partial(read_archive, f"{self.root}/{name}" if name else self.root, status)

    def _file(self, path: str) -> Member:
        if (member := self._member(path)).kind in (Kind.FOLDER, Kind.BROKEN):
            raise OSError(errno.EISDIR, "not a regular file")
        return member

    def _member(self, path: str) -> Member:
        key = _key(self._inner(path))
        place = self._place(key)
        if place < len(self._offsets) - 1 and (record := self._record(place)).startswith(key):
            return Member(*_MEMBER.unpack_from(record, len(key)))
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))

    def _inner(self, path: str) -> str:
        return path[len(self.root) :].replace(os.sep, "/").strip("/")

    def _place(self, key: bytes) -> int:
        return bisect_left(range(len(self._offsets) - 1), key, key=self._record)

    def _record(self, number: int) -> bytes:
        return self._map[self._offsets[number] : self._offsets[number + 1]]

    @cached_property
    def _map(self) -> mmap.mmap:
        return cast(mmap.mmap, self._index.view.obj)

    @cached_property
    def _offsets(self) -> memoryview:
        start, count, _ = _END.unpack(self._map[-_END.size :])
        return self._index.view[start : start + 8 * count].cast("q")

    @cached_property
    def _archives(self) -> Archives:
        length = _END.unpack(self._map[-_END.size :])[2]
        listed = json.loads(self._map[-_END.size - length : -_END.size])
        return [(name, Status(*status)) for name, status in listed]


@cache
def _threads(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(AT_A_TIME)
