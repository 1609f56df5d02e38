"""Comparing censuses: which variables keep growing, and whether that explains the growth."""

import sys
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from . import objects
from .census import Census, Node
from .naming import Name, name_of
from .roots import Root

# The least that is worth following in each measure. A rise must be that and 2% more.
NOTICEABLE = {"bytes": 2**18, "shared": 2**18, "device": 2**18, "files": 4}
MOST_VARIABLES = 64  # in each measure
ENOUGH = 0.4  # of the process's growth. Sampling is rough, and so is the measured floor.
A_PART = 0.15  # the same for one of several variables, which together must explain twice as much


class Tick(NamedTuple):
    seconds: float
    levels: dict[str, int]  # by measure
    running: list[tuple[str, int]]  # the user's functions, with their lines
    functions: tuple[str, ...] = ()  # all that are running, the libraries' too


class Point(NamedTuple):
    seconds: float
    size: float
    level: int  # of the whole process, in the same measure
    holes: int  # free memory inside the heap
    old: float  # the part of it that the first walk had seen, under whatever name
    length: int | None  # of a container


@dataclass
class Series:
    """One variable in one measure, since it last shrank."""

    first: Point
    last_rise: Point
    rises: int = 0
    longest_pause: float = 0  # between two rises
    shrank: bool = False
    has_ended: bool = False  # it is gone, and had never shrunk before that
    items: int = 0  # a digest of which objects it holds
    is_replacing: bool = False  # its items, while its size stays the same
    name: Name | None = None
    address: int = 0
    around: tuple[int, ...] = ()  # the addresses of the objects on its path
    is_librarys: bool = False
    is_bounded: bool = False
    is_full: bool = False
    checked_at: float = 0

    @property
    def is_borrowed(self) -> bool:
        return bool(self.name and "borrowed" in self.name.traits)

    @property
    def gain(self) -> float:
        return self.last_rise.size - self.first.size


@dataclass
class Trends:
    ticks: deque[Tick] = field(default_factory=lambda: deque(maxlen=1024))
    stages: deque[tuple[float, str]] = field(default_factory=lambda: deque(maxlen=4096))  # ends
    first_seen: set[tuple[int, float]] | None = None  # the large objects of the first walk
    _series: dict[tuple[Any, ...], Series] = field(default_factory=dict)

    def add(self, census: Census, now: Tick, floors: dict[str, int], holes: int) -> None:
        if self.first_seen is None:
            self.first_seen = census.large_objects()
        census.count_as_old(self.first_seen)
        variables, seen = list(census.variables()), set()
        for measure, least in NOTICEABLE.items():
            large = [pair for pair in variables if pair[1].total(measure) >= least]
            for variable, node in sorted(large, key=lambda p: -p[1].total(measure))[
                :MOST_VARIABLES
            ]:
                size, length = node.total(measure), objects.length(node.value)
                point = Point(now.seconds, size, floors[measure], holes, node.old, length)
                known = self._series.get(key := (measure, *variable.key))
                # A walk that ran out of time can show that a variable grew, but not that it shrank.
                is_cut_short = census.is_late and known and point.size < known.last_rise.size
                if key not in seen and not is_cut_short:
                    self._update(key, point, variable, node)
                seen.add(key)
        gone = () if census.is_late else self._series.keys() - seen
        for key in gone:  # freed, or its function has returned
            series = self._series[key]
            series.has_ended, series.shrank = series.has_ended or not series.shrank, True
            if not series.name:
                del self._series[key]

    @property
    def has_rises(self) -> bool:
        return any(series.rises for series in self._series.values())

    def suspects(self, least_rises: int = 2) -> list[dict[str, Any]]:
        """For each measure, the variable that explains its growth, if one does."""
        found = []
        for measure in NOTICEABLE:
            rising = [s for key, s in self._series.items() if key[0] == measure and s.name]
            rising = [s for s in rising if s.rises >= least_rises and _share(s, measure) >= A_PART]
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
                    s.name.culprit
                    for s in parts
                    if s.name
                    and s.address not in (best.address, *best.around)
                    and best.address not in s.around
                ]
                found.append(self._describe(best, measure) | {"others": others[:4]})
        return found

    def _update(self, key: tuple[Any, ...], point: Point, variable: Node, node: Node) -> None:
        if not (series := self._series.get(key)) or point.size < series.last_rise.size / 2:
            first = point if series else self._origin(key[0], point, variable)
            series = self._series[key] = Series(first, first, shrank=series is not None)
        elif not variable.parent and self._has_returned(variable.root, series.checked_at):
            series.shrank = True  # this is the same name in another call
        items = _digest(node)
        if _has_risen(series.last_rise, point, NOTICEABLE[key[0]]):
            pause = point.seconds - series.last_rise.seconds
            series.longest_pause = max(series.longest_pause, pause)
            series.last_rise, series.rises, series.is_replacing = point, series.rises + 1, False
            if series.rises >= 2 or series.gain > 16 * NOTICEABLE[key[0]]:
                series.name, series.address = name_of(variable, node), id(node.value)
                series.around = tuple(id(each.value) for each in variable.lineage()[:-1])
                series.is_librarys = bool(variable.root.cost)
        else:
            series.is_replacing = items != series.items
        if capacity := objects.capacity(node.value):
            series.is_bounded, series.is_full = True, objects.length(node.value) == capacity
        series.items, series.checked_at, series.has_ended = items, point.seconds, False

    def _has_returned(self, root: Root, since: float) -> bool:
        """Whether the function that has this variable was seen not to be running."""
        later = (tick.functions for tick in self.ticks if tick.seconds > since)
        return bool(root.scope) and any(root.scope not in each for each in later)

    def _origin(self, measure: str, point: Point, variable: Node) -> Point:
        """A new attribute that accounts for its holder's first rise was empty before that."""
        if not variable.label or variable.label[0] != "attribute":
            return point
        for node in variable.lineage()[:-1]:
            holder = self._series.get((measure, *node.key))
            if holder and holder.rises == 1 and 0.7 < point.size / holder.gain < 1.3:
                return holder.first._replace(size=0)
        return point

    def _describe(self, series: Series, measure: str) -> dict[str, Any]:
        start, end = series.first, series.last_rise
        pause = series.checked_at - end.seconds
        holes = end.holes - start.holes if measure == "bytes" else 0
        return asdict(series.name) | {  # type: ignore[arg-type]
            "measure": measure,
            "start": start.seconds,
            "end": end.seconds,
            "size": end.size,
            "gain": series.gain,
            "measured": max(series.gain, end.level - start.level),
            "holes": holes,
            "shrank": series.shrank,
            "has_ended": series.has_ended,
            "is_level": series.is_full or pause > max(1.5, 1.5 * series.longest_pause),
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
    growth = end.level - start.level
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


def _digest(node: Node) -> int:
    if not objects.base_container(node.value):
        return 0
    items = objects.sample_of(node.value, objects.SAMPLE)
    is_dict = objects.is_a(node.value, dict)
    return hash(tuple(id(item[0] if is_dict else item) for item in items))
