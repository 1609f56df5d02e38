"""Where a process tree's memory was highest, and what was largest then, from its probes' news."""

import math
import time
from collections import deque
from collections.abc import Iterable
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
    level: int  # of its process
    function: str | None
    location: str | None


class Look(NamedTuple):
    level: int
    largest: Variables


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
        self._leaders_start = 0
        self._reading, self._read_at = Reading(0, {}), time.monotonic()

    def update(self, news: Iterable[dict[str, Any]], now: Reading) -> None:
        """The news is what has come between the last reading and this one."""
        for each in news:
            pid = each["pid"]
            if "settled" in each:  # what it has inherited or imported is usual
                self._usual[pid] = self._at_start[pid] = each["level"]
            if "high" in each:
                self.add_high(pid, High(*each["high"]), now)
            if "look" in each:
                self._latest_looks.setdefault(pid, deque(maxlen=4)).append(Look(*each["look"]))
                self._choose_looks()
        weight = 1 - math.exp((self._read_at - time.monotonic()) / USUAL_SECONDS)
        for pid in list(self._usual):
            if pid in now.levels:
                self._usual[pid] += weight * (now.levels[pid] - self._usual[pid])
            elif pid not in self._reading.levels:
                for kept in (self._usual, self._at_start, self._latest_highs, self._latest_looks):
                    kept.pop(pid, None)
        self._reading, self._read_at = now, time.monotonic()

    def unseen_rise(self, pid: int, level: int) -> int:
        """How far a process is above what its probe has last said."""
        return level - self._latest_highs[pid].level if pid in self._latest_highs else 0

    def peak(self, measured: int, why_unnamed: str) -> Peak:
        size, (level, function, location) = max(measured, self.bytes), self._high
        by_name = {v["expression"]: v for look in self._looks.values() for v in look.largest}
        largest = sorted(by_name.values(), key=lambda each: -each["bytes"])
        largest = [each for each in largest if each["bytes"] > size / 200]
        is_main, message = self._leader == self._main, f"The peak was {format_size(size)}"
        if function:
            name = "the script's top level" if function == "<module>" else f"{function}()"
            message += f", in {name} at {location}{'' if is_main else ', in a worker'}"
        message += "."
        look = self._looks.get(self._leader)
        if largest:
            message += f" The largest variables: {listed(largest)}."
        unnamed = look.level - self._leaders_start - _total(look) if look else 0
        if look and level - look.level > max(LEAST_UNNAMED, NEAR * level):
            message += f" The last {format_size(level - look.level)} came too fast to be named."
        elif unnamed > max(LEAST_UNNAMED, level / 5):
            message += (
                f" {format_size(unnamed)} were in no variable, but in temporary results or in "
                "native code."
            )
        elif not self._looks and why_unnamed:
            message += f" {why_unnamed}"
        process = ("main" if is_main else "worker") if function else None
        return Peak(
            bytes=size,
            process=process,
            function=function,
            location=location,
            largest=largest,
            message=message,
        )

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
        high = self._latest_highs[self._leader]
        self.version += high[1:] != self._high[1:]
        self._high = high
        self._choose_looks()

    def _choose_looks(self) -> None:
        def rank(look: Look) -> tuple[float, int]:
            distance = abs(look.level - level) / max(1, level)
            return -max(NEAR, distance), _total(look) + own_bytes(look.largest)

        chosen = {}
        for pid in (self._main, self._leader):
            level = self._levels.get(pid, 0)
            earlier = [self._looks[pid]] if pid in self._looks else []
            if looks := [*self._latest_looks.get(pid, ()), *earlier]:
                chosen[pid] = max(looks, key=rank)
        self.version += chosen != self._looks
        self._looks = chosen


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
