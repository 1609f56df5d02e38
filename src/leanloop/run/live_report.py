"""Refreshing report.html while a run goes on: python -m leanloop.run.live_report FOLDER"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from leanloop.memory.monitor import MemoryMonitor
from leanloop.memory.sizes import MIB
from leanloop.system.processes import python_path

FIRST_SECONDS, LONGEST_SECONDS = 20, 300  # to the first page, and between two later ones
LEAST_ROOM = 512 * MIB  # several times what drawing takes


class LiveReport:
    """A process of its own draws each page, so that the run neither waits nor grows for it."""

    def __init__(self, folder: Path, monitor: MemoryMonitor) -> None:
        self._folder, self._monitor = folder, monitor
        self._began = time.monotonic()
        self._due = self._began + FIRST_SECONDS
        self._drawing: subprocess.Popen[bytes] | None = None

    def tick(self) -> None:
        """On the monitor's thread."""
        now, is_drawing = time.monotonic(), self._drawing and self._drawing.poll() is None
        if not is_drawing and now < self._due:
            return
        if self._monitor.room().headroom(0) < LEAST_ROOM / (2 if is_drawing else 1):
            self.close()
        elif not is_drawing:
            self._due = now + min(LONGEST_SECONDS, 2 * FIRST_SECONDS + (now - self._began) / 4)
            self._drawing = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, self._folder],
                env=os.environ | {"PYTHONPATH": python_path(), "LEANLOOP_WATCH": ""},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            self._monitor.sampler.leave_out(self._drawing.pid)

    def close(self) -> None:
        """A page that is still being drawn must not replace the final one."""
        if self._drawing:
            self._drawing.kill()
            self._drawing.wait()
            with suppress(OSError):
                (self._folder / "report.html.partial").unlink()


if __name__ == "__main__":
    if sys.platform != "win32":
        os.nice(19)
    from leanloop.run.report import write_report

    write_report(Path(sys.argv[1]), is_live=True)
