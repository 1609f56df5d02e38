"""The files that say why a run died, written while it still can."""

from contextlib import suppress
from pathlib import Path

from leanloop.memory.monitor import MemoryMonitor
from leanloop.store.files import write_bytes, write_json
from leanloop.store.outputs import remove_own
from leanloop.system.console import log
from leanloop.system.errors import UserError

PEAK = "peak.json"


class PeakFile:
    """Holds the peak so far, for a run that is killed before it can write its summary."""

    def __init__(self, folder: Path, monitor: MemoryMonitor) -> None:
        self._folder, self._monitor = folder, monitor
        self._version = self._bytes = 0

    def tick(self) -> None:
        version, size = self._monitor.diagnosis.highest.version, self._monitor.peak_bytes
        if version == self._version and size < 1.02 * self._bytes:
            return
        self._version, self._bytes = version, size
        with suppress(OSError, UserError):
            write_json(self._folder / PEAK, self._monitor.peak)

    def close(self) -> None:
        with suppress(OSError):
            remove_own(self._folder, PEAK)


def keep_gpu_snapshot(folder: Path, snapshot: bytes | None, rank: int = 0) -> str:
    """Returns a sentence that says where it is, or nothing."""
    path = folder / f"gpu_snapshot{f'_{rank}' if rank else ''}.pickle"
    if not snapshot:
        return ""
    try:
        write_bytes(path, snapshot)
    except (OSError, UserError) as problem:
        log.warning(f"The allocator's snapshot was not written: {problem}")
        return ""
    return f"The allocator's snapshot, {path}, opens at pytorch.org/memory_viz."
