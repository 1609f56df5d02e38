"""The line that a process is on while one long call keeps the GIL, and its probe cannot run."""

import os
import signal
from pathlib import Path

import psutil

from leanloop.memory.monitor import MemoryMonitor
from leanloop.memory.probe import STACK
from leanloop.memory.probe.stacks import frames_in, place_in
from leanloop.memory.sizes import MIB

LEAST_UNSEEN = 48 * MIB


class BusyLine:
    def __init__(self, monitor: MemoryMonitor, folder: str) -> None:
        self._monitor, self._file = monitor, Path(folder, STACK)
        self._asked: tuple[int, int] | None = None  # the process, and its size then

    def tick(self) -> None:
        self._collect()
        levels, highest = self._monitor.sampler.latest.levels, self._monitor.diagnosis.highest
        pid = max(levels, key=lambda each: highest.unseen_rise(each, levels[each]))
        is_unseen = highest.unseen_rise(pid, levels[pid]) > LEAST_UNSEEN
        # A signal could cut a wait short, so only a main thread that is computing gets one.
        if is_unseen and psutil.Process(pid).status() == psutil.STATUS_RUNNING:
            self._asked = pid, levels[pid]
            os.kill(pid, signal.SIGURG)

    def close(self) -> None:
        self._collect()

    def _collect(self) -> None:
        if self._asked and self._file.exists() and (dump := self._file.read_text("ascii")):
            os.truncate(self._file, 0)
            if place := place_in(frames_in(dump)):
                self._monitor.note_high(*self._asked, *place)
            self._asked = None
