"""Where a process tree's memory was highest, and what was largest then, from its probes' news."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypedDict

from .probe import CALLED_FROM, own_bytes
from .sizes import MIB, format_size

USUAL_SECONDS = 15  # over which a process's usual size is averaged
NEAR = 0.15  # a look at a process whose size was this near its size at the peak is as good as any
LEAST_UNNAMED = 64 * MIB
NAMED = 3  # variables in a sentence

Variables = list[dict[str, Any]]  # each has an `expression`, `bytes`, `what` and `location`


class Peak(TypedDict):
    bytes: int
    process: str | None  # "main" or "worker"
    function: str | None
    location: str | None
    largest: Variables
    message: str


class High(NamedTuple):
    level: int  # its process's anonymous pages; shared ones would count once for each process
    function: str | None
    location: str | None
    dips: int = -1  # how often the process had shrunk by much, if that is known


class Look(NamedTuple):
    level: int
    largest: Variables
    function: str | None
    dips: int

    def is_outdated_at(self, high: High) -> bool:
        return self.dips < high.dips and self.function != high.function


class Reading(NamedTuple):
    held: int  # by the tree
    levels: dict[int, int]  # by pid


class Highest:
    def __init__(self, main: int) -> None:
        self._main = self._leader = main
        self.bytes = self._placed_bytes = 0
        self.version = 0  # which changes when the answer does
        self._high = High(0, None, None)
        self._levels: dict[int, int] = {}  # at the peak
        self._looks: dict[int, Look] = {}  # that stand for the peak, of the leader and of main
        self._latest_highs: dict[int, High] = {}
        self._latest_looks: dict[int, deque[Look]] = {}
        self._usual: dict[int, float] = {}
        self._at_start: dict[int, int] = {}
        self._leaders_start, self._is_a_workers = 0, False
        self._workers: set[int] = set()
        self.workers_rise = 0  # the largest at which a worker has been looked at
        self._reading, self._read_at = Reading(0, {}), time.monotonic()

    def update(self, news: Iterable[dict[str, Any]], now: Reading) -> None:
        """The news is what has come between the last reading and this one."""
        for each in news:
            pid = each["pid"]
            if "settled" in each:  # what it has inherited or imported is usual
                self._usual[pid] = self._at_start[pid] = each["level"]
            if each.get("is_worker"):
                self._workers.add(pid)
            if "high" in each:
                self.add_high(pid, High(*each["high"]), now)
            if "look" in each:
                self._add_look(pid, Look(*each["look"]))
        weight = 1 - math.exp((self._read_at - time.monotonic()) / USUAL_SECONDS)
        for pid in list(self._usual):
            if pid in now.levels:
                self._usual[pid] += weight * (now.levels[pid] - self._usual[pid])
            elif pid not in self._reading.levels:
                for kept in (self._usual, self._at_start, self._latest_highs, self._latest_looks):
                    kept.pop(pid, None)
                self._workers.discard(pid)
        self._reading, self._read_at = now, time.monotonic()

    def unseen_rise(self, pid: int, level: int) -> int:
        """How far a process is above what its probe has last said."""
        return level - self._latest_highs[pid].level if pid in self._latest_highs else 0

    def peak(self, measured: int, why_unnamed: str) -> Peak:
        size, high = max(measured, self.bytes), self._high
        by_name = {v["expression"]: v for look in self._looks.values() for v in look.largest}
        largest = sorted(by_name.values(), key=lambda each: -each["bytes"])
        largest = [each for each in largest if each["bytes"] > size / 200]
        where, process = "", None
        if high.function:
            process = "worker" if self._is_a_workers else "main"
            where = f", in {_called(high.function)} at {high.location}"
            where += ", in a worker" * self._is_a_workers
        what = self._of_variables(largest) if self._looks else [why_unnamed]
        return Peak(
            bytes=size,
            process=process,
            function=high.function,
            location=high.location,
            largest=largest,
            message=" ".join([f"The peak was {format_size(size)}{where}.", *what]).strip(),
        )

    def _of_variables(self, largest: Variables) -> Iterator[str]:
        look, level = self._looks.get(self._leader), self._high.level
        if look and look.function and look.is_outdated_at(self._high) and largest:
            yield f"The largest variables earlier, in {_called(look.function)}: {listed(largest)}."
        elif largest:
            yield f"The largest variables: {listed(largest)}."
        if not look:
            return
        unnamed = look.level - self._leaders_start - _total(look)
        if level - look.level > max(LEAST_UNNAMED, NEAR * level):
            yield f"The last {format_size(level - look.level)} came too fast to be named."
        elif unnamed > max(LEAST_UNNAMED, level / 5):
            yield f"{format_size(unnamed)} were in temporary results or native code, and have no name."

    def add_high(self, pid: int, high: High, now: Reading | None = None) -> None:
        now = now or self._reading
        self._usual.setdefault(pid, high.level)
        self._latest_highs[pid] = high
        # The other processes are known only at the two readings, so the lower of them counts.
        others = [
            each.held - each.levels[pid] for each in (self._reading, now) if pid in each.levels
        ]
        total = high.level + int(min(others, default=now.held - self._usual[pid]))
        self.bytes = max(self.bytes, total)
        if total < 1.01 * self._placed_bytes:  # the line that made the rise stays the answer
            return
        # Of the processes that are alive, the one that is furthest above its usual size is to blame.
        self._placed_bytes, self._levels = total, now.levels | {pid: high.level}
        known = self._levels.keys() & self._latest_highs.keys()
        self._leader = max(known, key=lambda each: self._levels[each] - self._usual[each])
        self._leaders_start = self._at_start.get(self._leader, 0)
        self._is_a_workers = self._leader in self._workers
        high = self._latest_highs[self._leader]
        self.version += high.location != self._high.location
        self._high = high
        self._choose_looks()

    def _add_look(self, pid: int, look: Look) -> None:
        self._latest_looks.setdefault(pid, deque(maxlen=4)).append(look)
        self._choose_looks()
        if pid in self._workers:
            self.workers_rise = max(self.workers_rise, look.level - self._at_start[pid])

    def _choose_looks(self) -> None:
        def rank(look: Look) -> tuple[float, bool, int]:
            distance = abs(look.level - level) / max(1, level)
            is_current = pid != self._leader or not look.is_outdated_at(self._high)
            return -max(NEAR, distance), is_current, _total(look) + own_bytes(look.largest)

        chosen = {}
        for pid in (self._main, self._leader):
            level = self._levels.get(pid, 0)
            earlier = [self._looks[pid]] if pid in self._looks else []
            if looks := [*self._latest_looks.get(pid, ()), *earlier]:
                chosen[pid] = max(looks, key=rank)
        self.version += chosen != self._looks
        self._looks = chosen


def _called(function: str) -> str:
    return "the script's top level" if function == "<module>" else f"{function}()"


def _total(look: Look) -> int:
    return sum(each["bytes"] for each in look.largest)


def listed(variables: Variables) -> str:
    def described(variable: dict[str, Any]) -> str:
        what = described_as(variable["what"], variable["location"])
        return f"{variable['expression']} ({format_size(variable['bytes'])}, {what})"

    return ", ".join(map(described, variables[:NAMED]))


def described_as(what: str, location: str | None) -> str:
    joint = " " if what.endswith(CALLED_FROM) else ", " if ";" in what else "; "
    return f"{what}{joint}{location}" if location else what
