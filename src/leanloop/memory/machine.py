"""What the machine, or the container around this process, allows."""

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

# (limit, usage) as cgroup v2 and v1 name them
_MEMORY_FILES = (
    ("memory.high", "memory.current"),  # above it, the kernel slows the group to a crawl
    ("memory.max", "memory.current"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
)


def memory_room() -> tuple[int, int]:
    """(total, still available) in bytes, under the tightest of the machine and its cgroups."""
    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    for limit_file, usage_file in _limited_groups():
        with suppress(OSError, ValueError):
            limit = int(limit_file.read_text())
            used = int(usage_file.read_text()) - _reclaimable(limit_file.parent)
            total, available = min(total, limit), min(available, limit - used)
    return total, max(0, available)


def usable_cores() -> int:
    """The cores left by this process's affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits)


def free_shared_memory() -> int | None:
    """Workers send their batches through /dev/shm. None where there is no such limit."""
    return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None


def cgroups(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """This process's groups and their parents, any of which may hold the limit."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / part for part in (group, *group.parents))


@cache
def _limited_groups() -> list[tuple[Path, Path]]:
    found = []
    for group in cgroups("memory"):
        for limit, usage in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                if int((group / limit).read_text()) < psutil.virtual_memory().total:
                    found.append((group / limit, group / usage))
    return found


def _reclaimable(group: Path) -> int:
    """Cached files and folder entries count as usage, but the kernel drops them before it kills."""
    stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    names = ("active_file", "inactive_file", "slab_reclaimable")
    size = sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in names)
    with suppress(OSError):  # v1 does not tell folder entries from the kernel's little other memory
        size += int((group / "memory.kmem.usage_in_bytes").read_text())
    return size
