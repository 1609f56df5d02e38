"""Asking a command to stop before it passes the limit, so that it has a chance to save."""

import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

import psutil

from leanloop.memory.budget import STOP, MemoryBudget
from leanloop.memory.measure import children, descendants, read_rss
from leanloop.memory.monitor import MemoryMonitor
from leanloop.memory.sizes import format_size
from leanloop.system.console import log

AHEAD_SECONDS = 2  # the growth of so long is allowed for,
MOST_AHEAD = 0.15  # but at most this part of the limit
GRACE_SECONDS = 30  # as torchrun gives
SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "fish")


class Enforcer:
    def __init__(self, monitor: MemoryMonitor, pid: int) -> None:
        self._monitor, self._command = monitor, psutil.Process(pid)
        self._recent: deque[tuple[float, int]] = deque()
        self._tree: list[psutil.Process] = []  # when it was asked to stop
        self._asked_at, self.message = 0.0, ""

    def tick(self) -> None:
        room, now = self._monitor.room(), time.monotonic()
        if self.message:
            self._kill_if_overdue(room)
            return
        self._recent.append((now, room.held))
        while now > self._recent[0][0] + 2 * AHEAD_SECONDS:
            self._recent.popleft()
        if room.headroom(STOP) < min(self._steady_rise(), MOST_AHEAD * room.ceiling):
            self._tree, self._asked_at = _processes(descendants(self._command.pid)), now
            self.message = (
                f"The command held {format_size(room.held)} of {format_size(room.ceiling)}, so "
                "memory.enforce asked it to stop."
            )
            log.warning(self.message)
            for each in _through_shells(self._command):
                with suppress(psutil.Error):
                    each.terminate()

    def end_the_rest(self) -> None:
        """A shell that is asked to stop does not wait for the program that it had started."""
        while alive := psutil.wait_procs(self._tree, 0.2)[1]:
            self._tree = alive = [each for each in alive if _is_running(each)]
            held = sum(_held(each.pid) for each in alive)
            self._kill_if_overdue(replace(self._monitor.room(), held=held))

    def _kill_if_overdue(self, room: MemoryBudget) -> None:
        if room.headroom(0) <= 0 and time.monotonic() > self._asked_at + GRACE_SECONDS:
            for each in (*self._tree, *_processes(descendants(self._command.pid)), self._command):
                with suppress(psutil.Error):
                    each.kill()

    def _steady_rise(self) -> int:
        """Of the floor, in both halves of the last seconds. One jump need not be followed by more."""
        sizes, third = [held for _, held in self._recent], len(self._recent) // 3
        if not third:
            return 0
        first, middle, last = (min(sizes[n * third : (n + 1) * third]) for n in range(3))
        return max(0, int(1.5 * min(middle - first, last - middle)))


def _processes(pids: list[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with suppress(psutil.Error):
            found.append(psutil.Process(pid))
    return found


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):  # in a container, nobody may collect an orphan's exit status
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _held(pid: int) -> int:
    with suppress(psutil.Error):
        return read_rss(pid).anonymous
    return 0


def _through_shells(process: psutil.Process) -> list[psutil.Process]:
    """A shell passes no signal on. A program's workers get none, since it may need them to save."""
    with suppress(psutil.Error):
        if Path(process.exe()).name in SHELLS:
            return [
                process,
                *chain.from_iterable(map(_through_shells, _processes(children(process.pid)))),
            ]
    return [process]
