"""The probe's calls to the system. They keep the GIL, so the program cannot move on meanwhile.

The program may also have patched `os`, `time` or `open`, as gevent and mocks do. So the probe calls
the C library, or else takes its functions from those modules as it is imported.
"""

import ctypes
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from os import O_APPEND, O_CLOEXEC, O_CREAT, O_RDONLY, O_WRONLY

libc = ctypes.PyDLL(None)  # unlike a CDLL, it keeps the GIL during a call
libc.opendir.restype = libc.readdir.restype = ctypes.c_void_p
libc.PyThreadState_Get.restype = libc.PyInterpreterState_Get.restype = ctypes.c_void_p
libc.realpath.restype = ctypes.c_char_p
_SIZES = re.compile(
    rb"RssAnon:\s+(\d+).*RssShmem:\s+(\d+).*VmData:\s+(\d+).*VmSwap:\s+(\d+)", re.DOTALL
)
_ENCODING = sys.getfilesystemencoding(), "surrogateescape"
_CLOSE_ON_EXEC = 1  # conda's Python has no os.MFD_CLOEXEC
_NAME_IN_ENTRY, _LONGEST_PATH, _RLIMIT_DATA = 19, 4096, 2


@contextmanager
def closing(descriptor: int) -> Iterator[int]:
    """A descriptor of -1, from a call that has failed, reads as empty and ignores writes."""
    try:
        yield descriptor
    finally:
        libc.close(descriptor)


def open_file(path: str, flags: int = O_RDONLY) -> int:
    return int(libc.open(path.encode(*_ENCODING), flags | O_CLOEXEC, 0o600))


def memory_file() -> int:
    return int(libc.memfd_create(b"leanloop", _CLOSE_ON_EXEC))


def read(descriptor: int, size: int = 2**12, offset: int = 0) -> bytes:
    buffer = (ctypes.c_char * size)()
    count = libc.pread(descriptor, buffer, ctypes.c_size_t(size), ctypes.c_long(offset))
    return ctypes.string_at(buffer, max(0, count))


def write(descriptor: int, content: bytes) -> None:
    libc.write(descriptor, content, ctypes.c_size_t(len(content)))


def read_small(path: str) -> bytes:
    with closing(open_file(path)) as descriptor:
        return read(descriptor)


def read_all(descriptor: int) -> bytes:
    """What has been written to it."""
    size = libc.lseek(descriptor, ctypes.c_long(0), 1)
    return read(descriptor, 1 << size.bit_length())  # ctypes keeps a class for each size


def append(path: str, content: bytes) -> None:
    with closing(open_file(path, O_WRONLY | O_APPEND | O_CREAT)) as descriptor:
        write(descriptor, content)


def names_in(folder: str) -> list[bytes]:
    names = []
    if listing := ctypes.c_void_p(libc.opendir(folder.encode(*_ENCODING))):
        while entry := libc.readdir(listing):
            names.append(ctypes.string_at(entry + _NAME_IN_ENTRY))
        libc.closedir(listing)
    return [name for name in names if name not in (b".", b"..")]


def real_path(path: str) -> str:
    buffer = (ctypes.c_char * _LONGEST_PATH)()
    found = libc.realpath((path or ".").encode(*_ENCODING), buffer)
    return found.decode(*_ENCODING) if found else path


def host_levels(pid: int | str = "self") -> dict[str, int]:
    anonymous, shared, _, swapped = _sizes(pid)
    return {"bytes": anonymous + swapped, "shared": shared}


def room_in_bound() -> int:
    """Under RLIMIT_DATA. Unlike any reading, it leaves out what an operation is about to fill."""
    limits = (ctypes.c_ulong * 2)()
    libc.getrlimit(_RLIMIT_DATA, limits)
    return int(limits[0]) - _sizes("self")[2]


def _sizes(pid: int | str) -> list[int]:
    return [int(kib) * 1024 for kib in _SIZES.findall(read_small(f"/proc/{pid}/status"))[0]]


def page_faults(task: int | str) -> int:
    """Of a process or thread in /proc. Each is a page that it has filled or copied."""
    fields = read_small(f"/proc/{task}/stat").rpartition(b")")[2].split()
    return int(fields[7]) if fields else 0
