"""Comparing censuses: which variables keep growing, and whether that explains the growth."""

import sys
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

# The least that is worth following in each measure. A rise must be that and 2% more.
NOTICEABLE = {"bytes": 2**18, "shared": 2**18, "device": 2**18, "files": 4, "handles": 4}
ENOUGH = 0.4  # of the process's growth. Sampling is rough, and so is the measured floor.
A_PART = 0.15  # the same for one of several variables, which together must explain twice as much
A_HANDLE = {"bytes": 2**12, "files": 0.05}  # the least for each, if handles are to be blamed


class Tick(NamedTuple):
    seconds: float
    levels: dict[str, int]  # by measure
    running: list[tuple[str, int]]  # the user's functions, with their lines
    functions: tuple[str, ...] = ()  # all that are running, the libraries' too


class Variable(NamedTuple):
    """In one measure, as one look has seen it."""

    measure: str
    key: int
    size: float
    name: dict[str, Any] | None  # a `Name`, if it has grown
    old: float = 0  # the part of it that the first look had seen, under whatever name
    length: int | None = None  # of a container
    capacity: int | None = None
    items: int = 0  # a digest of which objects it holds
    address: int = 0
    around: tuple[int, ...] = ()  # the addresses of the objects on its path
    holders: tuple[int, ...] = ()  # their keys, if it is an attribute
    scope: str = ""  # the function whose local it is
    is_librarys: bool = False


class Point(NamedTuple):
    seconds: float
    size: float
    levels: dict[str, int]  # of the whole process
    holes: int  # free memory inside the heap
    old: float
    length: int | None


class Series:
    """One variable in one measure, since it last shrank."""

    def __init__(self, first: Point, shrank: bool) -> None:
        self.first = self.last_rise = first
        self.shrank, self.rises, self.checked_at = shrank, 0, 0.0
        self.longest_pause = 0.0  # between two rises
        self.has_ended = False  # it is gone, and had never shrunk before that
        self.items, self.length = 0, first.length or 0  # at the last look
        self.is_replacing = False  # its items, while its size stays the same
        self.is_bounded = self.is_full = self.is_librarys = False
        self.name: dict[str, Any] = {}
        self.address, self.around = 0, tuple[int, ...]()

    @property
    def is_borrowed(self) -> bool:
        return "borrowed" in self.name.get("traits", ())

    @property
    def gain(self) -> float:
        return self.last_rise.size - self.first.size

    def growth_of_process(self, measure: str) -> int:
        return self.last_rise.levels[measure] - self.first.levels[measure]


class Trends:
    def __init__(self) -> None:
        self.ticks: deque[Tick] = deque(maxlen=1024)
        self.stages: deque[tuple[float, str]] = deque(maxlen=4096)  # their ends
        self.first_seen: set[tuple[int, float]] | None = None  # the first look's large objects
        self._series: dict[tuple[str, int], Series] = {}

    def add(
        self,
        variables: Iterable[Variable],
        seconds: float,
        floors: dict[str, int],
        holes: int,
        is_late: bool,
    ) -> None:
        seen = set()
        for each in variables:
            point = Point(seconds, each.size, floors, holes, each.old, each.length)
            known = self._series.get(key := (each.measure, each.key))
            # A walk that was cut short can show that a variable grew, but not that it shrank.
            is_cut_short = is_late and known and point.size < known.last_rise.size
            if key not in seen and not is_cut_short:
                self._update(each, point)
            seen.add(key)
        gone = () if is_late else self._series.keys() - seen
        for key in gone:  # freed, or its function has returned
            series = self._series[key]
            series.has_ended, series.shrank = series.has_ended or not series.shrank, True
            if not series.name:
                del self._series[key]

    def is_larger(self, measure: str, key: int, size: float) -> bool:
        """Than at its last rise. In the first look, nothing is."""
        known = self._series.get((measure, key))
        return size > known.last_rise.size if known else self.first_seen is not None

    @property
    def has_rises(self) -> bool:
        return any(series.rises for series in self._series.values())

    def suspects(self, least_rises: int = 2) -> list[dict[str, Any]]:
        """For each measure, the variable that explains its growth, if one does."""
        found = []
        for measure in ("bytes", "shared", "device", "files"):
            rising = [s for s in self._rising(measure, least_rises) if _share(s, measure) >= A_PART]
            parts = _innermost([s for s in rising if not (s.shrank or s.is_borrowed)])
            is_explained = sum(_share(s, measure) for s in parts) >= 2 * ENOUGH
            rising = (
                parts
                if is_explained and len(parts) > 1
                else [s for s in rising if _share(s, measure) >= ENOUGH]
            )
            held = [s for s in rising if not s.shrank] or rising
            held = [s for s in held if not s.is_borrowed] or held
            if largest := [s for s in held if s.gain >= 0.7 * max(each.gain for each in held)]:
                best = _innermost(largest)[0]
                others = [
                    s.name["culprit"]
                    for s in parts
                    if s.address not in (best.address, *best.around)
                    and best.address not in s.around
                ]
                found.append(self._describe(best, measure) | {"others": others[:4]})
        return found

    def handles_behind(self, measures: set[str]) -> list[dict[str, Any]]:
        """For growth that no size explains: the container of handles that lengthens with it."""
        latest = max((series.checked_at for series in self._series.values()), default=0)
        rising = [s for s in self._rising("handles", 3) if not s.shrank and s.checked_at == latest]
        rising = [s for s in rising if s.gain >= 0.7 * max(each.gain for each in rising)]
        found = []
        for best in _innermost(rising)[:1]:
            for measure in measures:
                if (gain := best.growth_of_process(measure)) >= best.gain * A_HANDLE[measure]:
                    size = gain * best.last_rise.size / best.gain
                    traits = ["handles", *best.name["traits"]]
                    sizes = {"gain": gain, "measured": gain, "size": size, "holes": 0}
                    found.append(self._describe(best, measure) | sizes | {"traits": traits})
        return found

    def _rising(self, measure: str, least_rises: int) -> list[Series]:
        series = (each for key, each in self._series.items() if key[0] == measure)
        return [each for each in series if each.name and each.rises >= least_rises]

    def _update(self, variable: Variable, point: Point) -> None:
        key, least = (variable.measure, variable.key), NOTICEABLE[variable.measure]
        if not (series := self._series.get(key)) or point.size < series.last_rise.size / 2:
            first = point if series else self._origin(variable, point)
            series = self._series[key] = Series(first, shrank=series is not None)
        elif self._has_returned(variable.scope, series.checked_at):
            series.shrank = True  # this is the same name in another call
        if _has_risen(series.last_rise, point, least):
            pause = point.seconds - series.last_rise.seconds
            series.longest_pause = max(series.longest_pause, pause)
            series.last_rise, series.rises, series.is_replacing = point, series.rises + 1, False
            if variable.name and (series.rises >= 2 or series.gain > 16 * least):
                series.name, series.address = variable.name, variable.address
                series.around, series.is_librarys = variable.around, variable.is_librarys
        else:  # the last few items that fill a cache replace none
            is_longer = (variable.length or 0) > series.length
            series.is_replacing = variable.items != series.items and not is_longer
        if variable.capacity:
            series.is_bounded, series.is_full = True, variable.length == variable.capacity
        series.items, series.length = variable.items, variable.length or 0
        series.checked_at, series.has_ended = point.seconds, False

    def _has_returned(self, function: str, since: float) -> bool:
        later = (tick.functions for tick in self.ticks if tick.seconds > since)
        return bool(function) and any(function not in each for each in later)

    def _origin(self, variable: Variable, point: Point) -> Point:
        """A new attribute that accounts for its holder's first rise was empty before that."""
        for key in variable.holders:
            holder = self._series.get((variable.measure, key))
            if holder and holder.rises == 1 and 0.7 < point.size / holder.gain < 1.3:
                return holder.first._replace(size=0)
        return point

    def _describe(self, series: Series, measure: str) -> dict[str, Any]:
        start, end = series.first, series.last_rise
        has_paused = series.checked_at - end.seconds > max(1.5, 1.5 * series.longest_pause)
        return series.name | {
            "measure": measure,
            "start": start.seconds,
            "end": end.seconds,
            "size": end.size,
            "gain": series.gain,
            "measured": max(series.gain, series.growth_of_process(measure)),
            "holes": end.holes - start.holes if measure == "bytes" else 0,
            "others": [],
            "shrank": series.shrank,
            "has_ended": series.has_ended,
            "is_level": series.is_full or series.is_replacing or has_paused,
            "is_bounded": series.is_bounded or series.is_replacing,
            "goes_on": self._is_still_running(start.seconds, end.seconds),
            "during": self._only_during(measure, start.seconds - series.longest_pause),
        }

    def _is_still_running(self, start: float, end: float) -> bool:
        """Whether the lines that ran while it grew still run. Those of a set-up do not."""
        then = [set(t.running) for t in self.ticks if start <= t.seconds <= (start + end) / 2]
        later = [set(tick.running) for tick in self.ticks if tick.seconds > end]
        always = set.intersection(*then, *later) if then else set()
        again = set().union(*later) - always
        return 2 * sum(lines == always or bool(lines & again) for lines in then) >= len(then)

    def _only_during(self, measure: str, start: float) -> str | None:
        """The stage, or else the function, in which nearly all the growth came."""
        stages = list(self.stages)
        steps = list(pairwise(tick for tick in self.ticks if tick.seconds >= start))

        def stages_of(before: Tick, after: Tick) -> list[str]:
            first, last = (bisect_left(stages, (tick.seconds,)) for tick in (before, after))
            return [stage for _, stage in stages[first : last + 1]]

        def functions_of(before: Tick, after: Tick) -> list[str]:
            return [f"{name}()" for name, _ in before.running + after.running]

        ended = [step for step in steps if stages and step[1].seconds <= stages[-1][0]]
        return _growing_in(ended, measure, stages_of) or _growing_in(steps, measure, functions_of)


def _has_risen(before: Point, now: Point, least: int) -> bool:
    """An object counts toward the nearest name, which may be a passing local in one walk only.

    So its holder's size swings, by objects that were there all along. That is no rise.
    """
    gain = now.size - before.size
    is_swing = now.length == before.length and now.old - before.old > 0.75 * gain
    return gain >= 0.02 * before.size + least and not is_swing


def _growing_in(
    steps: list[tuple[Tick, Tick]], measure: str, names_of: Callable[[Tick, Tick], list[str]]
) -> str | None:
    """The name that has nearly all the growth, though it has only part of the time."""
    gains, times, whole, floor = Counter[str](), Counter[str](), 0, sys.maxsize
    for before, after in reversed(steps):  # what is freed later on was no growth
        floor = min(floor, after.levels[measure])
        gain = max(0, floor - before.levels[measure])
        floor, whole = floor - gain, whole + gain
        for name in dict.fromkeys(names_of(before, after)):
            gains[name] += gain
            times[name] += 1
    names = (name for name in gains if gains[name] > 0.8 * whole and times[name] < 0.6 * len(steps))
    return max(names, key=lambda name: (gains[name], times[name]), default=None)


def _share(series: Series, measure: str) -> float:
    """Of its process's growth. It is 0 for mere references, if the process has not grown."""
    start, end = series.first, series.last_rise
    growth = series.growth_of_process(measure)
    # Small objects that are kept can pin many times their size in holes between them.
    in_use = max(growth - (end.holes - start.holes), growth / 10) if measure == "bytes" else growth
    if series.is_borrowed and series.gain > 3 * max(growth, in_use):
        return 0
    return series.gain / max(in_use, series.gain)


def _innermost(growing: list[Series]) -> list[Series]:
    """Whatever holds a culprit grows with it. Each object comes once, the shortest names first."""
    around = {address for series in growing for address in series.around}
    inner = [series for series in growing if series.address not in around] or growing
    by_address: dict[int, Series] = {}
    for series in sorted(inner, key=lambda each: (each.is_librarys, len(each.around))):
        by_address.setdefault(series.address, series)
    return list(by_address.values())
