"""What one process holds. Its RSS is quick to read, but only its PSS accounts for shared pages.

Held memory is `Pss_Anon + Pss_Shmem + SwapPss`. Summed RSS would count a shared page once for each
worker, and the file part of PSS would make reading a mapped file look like a leak. Leaked pages are
the first to be swapped out.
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
    rb"RssShmem:\s+(\d+).*?VmData:\s+(\d+).*?VmSwap:\s+(\d+).*?Threads:\s+(\d+)",
    re.DOTALL,
)


class Usage(NamedTuple):
    """Bytes of one process, or summed over several."""

    held: int = 0
    shared: int = 0  # the part of `held` that is shared memory
    private: int = 0  # written pages that no other process maps
    anonymous: int = 0  # its pages that no file backs, also if they are swapped or shared by fork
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
    swapped: int = 0  # the part of `anonymous` that is not resident
    threads: int = 0


def read_rss(pid: int) -> RssSample:
    """Raises `psutil.Error` if the process is gone."""
    if sizes := _STATUS.search(read_proc(f"{pid}/status")):
        now = RssSample(*(int(kib) * 1024 for kib in sizes.groups()[:-1]))
        return now._replace(anonymous=now.anonymous + now.swapped, threads=int(sizes[8]))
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
    if b"Anonymous" in pages:
        now = now._replace(anonymous=pages[b"Anonymous"] + now.swapped)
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
    if measure == "pss_total" and private >= held > 0.95 * now.rss:  # gVisor sees no sharing
        measure = "rss"
    swapped = pages.get(b"SwapPss", 0)
    held, private = held + swapped, min(private, held - shared) + swapped
    return Usage(held, shared, private, now.anonymous, now.rss, now.reserved), now, measure


def descendants(pid: int) -> list[int]:
    """Unlike psutil's `children`, this also works where /proc hides other users' processes."""
    return [each for child in children(pid) for each in (child, *descendants(child))]


def children(pid: int) -> list[int]:
    if not os.path.exists(f"/proc/{os.getpid()}/task/{os.getpid()}/children"):
        return [each.pid for each in psutil.process_iter(["ppid"]) if each.info["ppid"] == pid]
    with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        lists = [read_proc(f"{pid}/task/{t}/children") for t in os.listdir(f"/proc/{pid}/task")]
        return [*map(int, b" ".join(lists).split())]
    return []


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
