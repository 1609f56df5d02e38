"""What one process holds. Its RSS is quick to read, but only its PSS accounts for shared pages.

Held memory is `Pss_Anon + Pss_Shmem`. Summed RSS would count a shared page once for each worker,
and the file part of PSS would make reading a mapped file look like a leak.
"""

import os
import re
import sys
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

_SIZE = re.compile(rb"^(\w+):\s+(\d+) kB", re.MULTILINE)
_STATUS = re.compile(
    rb"VmSize:\s+(\d+).*?VmHWM:\s+(\d+).*?VmRSS:\s+(\d+).*?RssAnon:\s+(\d+).*?"
    rb"RssShmem:\s+(\d+).*?VmData:\s+(\d+)",
    re.DOTALL,
)


class Usage(NamedTuple):
    """Bytes of one process, or summed over several."""

    held: int = 0
    shared: int = 0  # the part of `held` that is shared memory
    private: int = 0  # written pages that no other process maps
    anonymous: int = 0  # its resident pages that no file backs, shared by fork or not
    rss: int = 0
    reserved: int = 0  # address space, resident or not


class RssSample(NamedTuple):
    """What /proc/PID/status says. It cannot tell which pages other processes share."""

    reserved: int
    highest_rss: int
    rss: int
    anonymous: int
    shared: int
    writable: int  # private address space, which is what RLIMIT_DATA bounds


def read_rss(pid: int) -> RssSample:
    """Raises `psutil.Error` if the process is gone."""
    if sizes := _STATUS.search(read_proc(f"{pid}/status")):
        return RssSample(*(int(kib) * 1024 for kib in sizes.groups()))
    info = psutil.Process(pid).memory_info()
    if not info.rss:
        raise psutil.ZombieProcess(pid)
    return RssSample(info.vms, getattr(info, "peak_wset", 0), info.rss, info.rss, 0, 0)


def reset_high_water_mark(pid: int) -> bool:
    """Returns whether the system allows it."""
    with suppress(OSError), open(f"/proc/{pid}/clear_refs", "wb", buffering=0) as file:
        return bool(file.write(b"5"))
    return False


def read_process(pid: int) -> tuple[Usage, RssSample, str]:
    """The usage by the best measure this system has, the RSS at that moment, and the measure."""
    pages = {n: int(kib) * 1024 for n, kib in _SIZE.findall(read_proc(f"{pid}/smaps_rollup"))}
    now, shared = read_rss(pid), 0
    now = now._replace(anonymous=pages.get(b"Anonymous", now.anonymous))
    if b"Pss_Anon" in pages:
        shared, measure = pages[b"Pss_Shmem"], "pss"
        held, private = pages[b"Pss_Anon"] + shared, pages[b"Private_Dirty"]
    elif b"Pss" in pages:  # Linux before 5.3, where mapped files cannot be left out
        held, private, measure = pages[b"Pss"], pages[b"Private_Dirty"], "pss_total"
    else:
        try:
            info = psutil.Process(pid).memory_full_info()
            held, private = getattr(info, "pss", info.uss), info.uss
            measure = "pss_total" if hasattr(info, "pss") else "uss"
        except psutil.AccessDenied:
            held, private, measure = now.rss, now.rss, "rss"
    private = min(private, held - shared)
    return Usage(held, shared, private, now.anonymous, now.rss, now.reserved), now, measure


def read_proc(name: str) -> bytes:
    """Empty if there is no such file. `open()` would cost more than the kernel's part does."""
    try:
        descriptor = os.open(f"/proc/{name}", os.O_RDONLY)
        try:
            return os.read(descriptor, 2**14)
        finally:
            os.close(descriptor)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def open_files(pid: int | None = None) -> int:
    me: Any = psutil.Process(pid)
    return int(me.num_fds() if os.name == "posix" else me.num_handles())


def open_file_limit() -> int:
    return 2**24 if sys.platform == "win32" else os.sysconf("SC_OPEN_MAX")
