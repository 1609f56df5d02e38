"""One reading of what a process tree holds.

Held memory is `Pss_Anon + Pss_Shmem`. Summed RSS would count a shared page once for each worker,
and the file part of PSS would make reading a mapped file look like a leak.
"""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import psutil


@dataclass(frozen=True)
class Usage:
    """Bytes of one process, or summed over several."""

    held: int = 0
    shared: int = 0  # the part of `held` that is shared memory
    private: int = 0  # written pages that no other process maps
    anonymous: int = 0  # its resident pages that no file backs, shared by fork or not
    rss: int = 0
    reserved: int = 0  # address space, resident or not

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(**{name: size + getattr(other, name) for name, size in vars(self).items()})


@dataclass(frozen=True)
class QuickReading:
    """What /proc/PID/status says, about a hundred times cheaper than a true reading."""

    anonymous: int
    shared: int
    rss: int
    highest_rss: int
    reserved: int


@dataclass(frozen=True)
class Reading:
    main: Usage
    workers: Usage  # every descendant
    worker_count: int
    measure: str  # "pss"; or "uss" or "rss" where the system offers nothing better
    quick: QuickReading

    @property
    def held(self) -> int:
        return self.main.held + self.workers.held

    def updated(self, now: QuickReading, with_shared: bool) -> "Reading":
        """An estimate: this reading, plus what the main process has gained since."""
        anonymous = now.anonymous - self.quick.anonymous
        shared = now.shared - self.quick.shared if with_shared else 0
        gain = Usage(
            held=anonymous + shared,
            shared=shared,
            private=anonymous,
            anonymous=anonymous,
            rss=now.rss - self.quick.rss,
            reserved=now.reserved - self.quick.reserved,
        )
        return replace(self, main=self.main + gain, quick=now)


def read_tree() -> Reading:
    me = psutil.Process()
    workers = []
    for child in me.children(recursive=True):
        with suppress(psutil.Error):  # it has just exited
            workers.append(read_process(child)[0])
    main, measure = read_process(me)
    return Reading(main, sum(workers, Usage()), len(workers), measure, read_quickly())


def read_process(process: psutil.Process) -> tuple[Usage, str]:
    info = process.memory_info()
    pages = _proc_sizes(f"/proc/{process.pid}/smaps_rollup")
    if "Pss_Anon" in pages:
        anonymous, shared = pages["Pss_Anon"], pages["Pss_Shmem"]
        private = min(pages["Private_Dirty"], anonymous)
        usage = Usage(anonymous + shared, shared, private, pages["Anonymous"], info.rss, info.vms)
        return usage, "pss"
    try:
        held, measure = process.memory_full_info().uss, "uss"
    except psutil.AccessDenied:
        held, measure = info.rss, "rss"
    return Usage(held, 0, held, held, info.rss, info.vms), measure


def read_quickly() -> QuickReading:
    status = _proc_sizes("/proc/self/status")
    names = ("RssAnon", "RssShmem", "VmRSS", "VmHWM", "VmSize")
    if all(name in status for name in names):
        return QuickReading(*(status[name] for name in names))
    info = psutil.Process().memory_info()
    return QuickReading(info.rss, 0, info.rss, getattr(info, "peak_wset", 0), info.vms)


def open_files() -> int:
    me: Any = psutil.Process()
    return int(me.num_fds() if os.name == "posix" else me.num_handles())


def current_gpu() -> int | None:
    """Each thread has its own current GPU, so call this from the thread that trains."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return int(cuda.current_device()) if cuda and cuda.is_initialized() else None


def read_device(gpu: int | None) -> dict[str, int]:
    """The accelerator's figures, if this process is already using one."""
    torch = sys.modules.get("torch")
    with suppress(AttributeError):  # torch is absent, or half imported by another thread
        if torch and gpu is not None:
            return {
                "allocated_bytes": torch.cuda.memory_allocated(gpu),
                "reserved_bytes": torch.cuda.memory_reserved(gpu),
                "peak_bytes": torch.cuda.max_memory_allocated(gpu),
                "pinned_bytes": torch.cuda.host_memory_stats().get("allocated_bytes.current", 0),
                "limit_bytes": torch.cuda.get_device_properties(gpu).total_memory,
            }
        if torch and torch.backends.mps.is_available():
            return {
                "allocated_bytes": torch.mps.current_allocated_memory(),
                "reserved_bytes": torch.mps.driver_allocated_memory(),
                "limit_bytes": torch.mps.recommended_max_memory(),
            }
    return {}


def _proc_sizes(path: str) -> dict[str, int]:
    try:
        with open(path, errors="replace") as file:
            fields = [line.split() for line in file if line.endswith("kB\n")]
    except OSError:
        return {}
    return {name[:-1]: int(kib) * 1024 for name, kib, _ in fields}
