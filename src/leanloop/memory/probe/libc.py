"""Reading without letting go of the GIL, so that the program cannot move on in the meantime."""

import ctypes
import os
import re

libc = ctypes.PyDLL(None)  # unlike a CDLL, it keeps the GIL during a call
_SIZES = re.compile(rb"RssAnon:\s+(\d+).*RssShmem:\s+(\d+)", re.DOTALL)


def read_start(descriptor: int, size: int) -> bytes:
    buffer = (ctypes.c_char * size)()
    count = libc.pread(descriptor, buffer, ctypes.c_size_t(size), ctypes.c_long(0))
    return ctypes.string_at(buffer, max(0, count))


def read_small(path: str) -> bytes:
    descriptor = libc.open(os.fsencode(path), os.O_RDONLY | os.O_CLOEXEC)
    try:
        return read_start(descriptor, 2**14)
    finally:
        libc.close(descriptor)


def append(path: str, content: bytes) -> None:
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_CLOEXEC
    descriptor = libc.open(os.fsencode(path), flags, 0o600)
    libc.write(descriptor, content, ctypes.c_size_t(len(content)))
    libc.close(descriptor)


def host_levels(pid: str = "self") -> dict[str, int]:
    anonymous, shared = _SIZES.findall(read_small(f"/proc/{pid}/status"))[0]
    return {"bytes": int(anonymous) * 1024, "shared": int(shared) * 1024}


def page_faults(task: str) -> int:
    """Of a process or thread in /proc. Each is a page that it has filled or copied."""
    fields = read_small(f"/proc/{task}/stat").rpartition(b")")[2].split()
    return int(fields[7]) if fields else 0
