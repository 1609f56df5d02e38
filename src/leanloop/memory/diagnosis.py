"""Starting the probes of a process tree, and gathering their news."""

import ast
import multiprocessing
import os
import platform
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from . import explanations
from .explanations import Explanation, Report
from .findings import Forecast
from .highest import Highest, Peak, Reading, Variables
from .probe import CLONE_CALLS, NEWS, TERMS
from .terms import term

if TYPE_CHECKING:
    from .probe.thread import Probe

CAN_PROBE = sys.platform == "linux" and platform.machine() in CLONE_CALLS
MOST_REPORTS = 256  # new workers for each epoch would add up
LAUNCH_SECONDS = 20  # within which a launcher such as torchrun has started the program


class _Invitation(NamedTuple):
    """Unpickling it starts a probe, which is how a spawned worker gets one."""

    folder: str

    def __reduce__(self) -> tuple[Any, ...]:
        from .probe.thread import attach

        return attach, tuple(self)


class Diagnosis:
    def __init__(self, main: int, is_on: bool = True) -> None:
        self.folder = ""  # where the probes write; there is none if they are off
        self.highest, self._is_on = Highest(main), is_on
        self._main, self._started = main, time.time()
        self._reports: dict[int, Report] = {}
        self._files: list[IO[bytes]] = []
        self._probe: Probe | None = None
        self._room, self._rise = -1, 0

    def start(self, folder: str = "") -> None:
        """A monitor outside the tree gives the folder that its probes have been told of."""
        self.folder = folder
        if not folder and self._is_on and CAN_PROBE and self._main == os.getpid():
            from .probe import roots, thread

            roots.MODULES.update()  # before any worker is forked, since reading them copies pages
            with suppress(OSError):  # there is no temporary folder
                self.folder = tempfile.mkdtemp(prefix="leanloop-")
                self._probe = thread.attach(self.folder)
                _inherited()[self.folder] = _Invitation(self.folder)

    def stop(self) -> None:
        if self._probe:
            from .probe import thread

            self.set_setting_up(False)
            thread.detach(self.folder)
            _inherited().pop(self.folder, None)
            shutil.rmtree(self.folder, ignore_errors=True)
        for file in self._files:
            file.close()
        self.folder, self._probe, self._files = "", None, []

    def end_of_stage(self, stage: str) -> None:
        if self._probe:
            self._probe.growth.trends.stages.append((time.time(), stage))

    def set_setting_up(self, is_setting_up: bool) -> None:
        """What a set-up allocates is no leak."""
        if self._probe:
            self._probe.is_setting_up = is_setting_up

    def look_now(self, error: BaseException | None = None) -> None:
        if self._probe:
            self._probe.look_now(error)

    def allow(self, room: int) -> None:
        """Tell the probes how much memory is left, since a snapshot takes some."""
        rise = self.highest.workers_rise
        if self.folder and (abs(room - self._room) > self._room / 20 or rise != self._rise):
            self._room, self._rise = room, rise
            with suppress(OSError):
                descriptor = os.open(Path(self.folder, TERMS), os.O_WRONLY | os.O_CREAT)
                with open(descriptor, "w") as file:
                    file.write(f"{room:20} {rise:20}")  # always as long, to be written over

    def read(self, now: Reading) -> None:
        news = self._news() if self.folder else []
        for each in news:
            if "born" in each or each["pid"] in self._reports:
                self._reports.setdefault(each["pid"], {"suspects": []}).update(each)
        for pid in [pid for pid in self._reports if pid != self._main][:-MOST_REPORTS]:
            del self._reports[pid]
        self.highest.update(news, now)

    def _news(self) -> list[Report]:
        """The file is taken away, and read once more later, since a probe may have it open."""
        with suppress(FileNotFoundError):
            self._files.append(Path(self.folder, NEWS).open("rb"))  # noqa: SIM115
            Path(self.folder, NEWS).unlink()
        news = []
        for file in self._files:
            for line in file.readlines():
                if not line.endswith(b"\n"):
                    file.seek(-len(line), os.SEEK_CUR)
                with suppress(SyntaxError, ValueError):
                    news.append(ast.literal_eval(line.decode()))
        while len(self._files) > 2:
            self._files.pop(0).close()
        return news

    @property
    def settled(self) -> float:
        """When the program last imported much. Its workers and later helpers do not count."""
        first = (r for r in self._reports.values() if r["born"] < self._started + LAUNCH_SECONDS)
        return float(max((r["settled"] for r in first if not r["is_worker"]), default=0))

    def peak(self, measured: int) -> Peak:
        return self.highest.peak(measured, self.why_unnamed())

    def why_unnamed(self) -> str:
        """Why no variable can be named, if there is such a reason."""
        if not self._is_on:
            return f"Nothing is named, since {term('probe')} is off."
        if not CAN_PROBE:
            return "Nothing is named, since that needs Linux."
        if not self._reports:
            return "Nothing is named, since that needs Python 3.11 or later, without -I, -E or -S."
        if all("look" not in report for report in self._reports.values()):
            if any(report.get("has_no_room") for report in self._reports.values()):
                return "No variable is named, since too little memory was left to look."
            if any(report.get("has_failed") for report in self._reports.values()):
                return "No variable is named, since no snapshot of the process could be read."
        return ""

    def fullest_card(self) -> dict[str, int]:
        cards = (card for report in self._reports.values() for card in report.get("cards", ()))
        return max(cards, key=lambda card: card["allocated_bytes"], default={})

    def device_holders(self) -> Variables | None:
        """The largest variables on the GPUs of a process that has run out there."""
        found = (report.get("device_holders") for report in self._reports.values())
        return next((each for each in found if each is not None), None)

    def explanations(self, forecast: Forecast) -> list[Explanation]:
        return explanations.best_for_each_part(self._reports.values(), self._main, forecast)

    def without_a_name(self, part: str) -> str | None:
        """What the heap says of growth that a search has found no variable for."""
        heap = self._heap_of(part)
        return explanations.of_the_heap(heap) if heap else None

    def will_level_off(self, part: str, room: int) -> bool:
        """Whether a part only fills what it has reserved, or a few holes, and that fits."""
        return 0 < self._heap_of(part).get("to_come", 0) < room

    def _heap_of(self, part: str) -> dict[str, int]:
        if part not in ("main", "workers"):
            return {}
        own = (r for r in self._reports.values() if (r["pid"] == self._main) == (part == "main"))
        heaps = [report["heap"] for report in own if report.get("heap")]
        return max(heaps, key=lambda each: each["gain"], default={})


def _inherited() -> dict[str, Any]:
    """What `multiprocessing` hands to each process that it starts."""
    return multiprocessing.current_process()._config  # type: ignore[attr-defined, no-any-return]
