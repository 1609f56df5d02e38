"""When a process's growth calls for a look, how far that must search, and what it has shown."""

import gc
from collections import deque
from time import time
from typing import Any

from .heap import Heap, HeapHistory
from .look import Request
from .registries import Lengths
from .trends import Tick, Trends, Variable

GROWTH = {"bytes": 2**22, "shared": 2**22, "device": 2**22, "files": 16}  # that calls for a look
AT_A_WORKERS_START = GROWTH | {"bytes": 12 * 2**20}
SHORTEST_WAIT, LARGE_PROCESS = 0.4, 2**27
# The shares of the time that looks may take: while something grows, and otherwise.
WHILE_GROWING, OTHERWISE = 0.02, 0.005
FIRST_LOOKS, AT_FIRST = 6, 0.25  # a fast leak must be named before it ends the run
# After so many new highs that no variable explains, the libraries and the garbage are searched.
# After the second number, the memory is taken to be native.
UNEXPLAINED, NATIVE = 2, 6
NEAR_A_HIGH, LEAST_HIGH_SECONDS = 0.9, 2


class Growth:
    def __init__(self, is_worker: bool) -> None:
        self._is_worker, self.trends = is_worker, Trends()
        self.findings: dict[str, Any] = {"suspects": [], "heap": None}
        self._lengths: Lengths = {}
        self._growing_modules: frozenset[str] = frozenset()
        self._has_garbage = self._has_searched = False
        self._looked_at = self._cost = 0.0
        self.start_over()

    def start_over(self) -> None:
        """After many imports, or during a set-up, whose allocations are no leak."""
        self._recent: deque[dict[str, int]] = deque(maxlen=3)  # levels, whose least is the floor
        self._highs: dict[str, int] = {}
        self._lows: dict[str, int] = {}  # since the last look
        self._began, self._high_until = time(), dict[str, float]()
        self._heap: HeapHistory | None = None
        self._looks = self._unexplained = self._searches = 0
        self._next_search = UNEXPLAINED
        self.trends.first_seen = None

    def add(self, now: Tick, is_floor: bool = False) -> None:
        """Between two steps, there are no activations to be mistaken for growth."""
        self.trends.ticks.append(now)
        self._recent.extend([now.levels] * (3 if is_floor else 1))
        self._floors = {key: min(levels[key] for levels in self._recent) for key in GROWTH}
        self._highs = self._floors | self._highs
        self._lows = {key: min(n, self._lows.get(key, n)) for key, n in self._floors.items()}
        self._forget_past_highs(now.seconds)

    def _forget_past_highs(self, now: float) -> None:
        """One that comes back is part of a cycle. One that does not would hide a leak below it."""
        for key, floor in self._floors.items():
            if floor >= NEAR_A_HIGH * self._highs[key]:
                self._high_until[key] = now + max(LEAST_HIGH_SECONDS, now - self._began)
            elif now > self._high_until[key]:
                self._highs[key] = floor
                if key == "bytes":  # what has been freed needs no search
                    self._unexplained = 0

    def wants_a_look(self, age: float) -> bool:
        def is_above(marks: dict[str, int]) -> bool:
            return any(self._floors[k] > marks[k] + max(least[k], marks[k] // 100) for k in GROWTH)

        least = AT_A_WORKERS_START if self._is_worker and not self._looks else GROWTH
        waited = time() - self._looked_at
        if self._is_worker and self._looks == 2 and self.trends.has_rises:
            return waited > SHORTEST_WAIT  # a small cache is soon full, so confirm it at once
        if not (self._looks or self._is_worker) and self._floors["bytes"] > LARGE_PROCESS:
            return len(self._recent) > 1  # to compare with, while there is room for it
        if is_above(self._highs):
            is_searching = (
                UNEXPLAINED <= self._unexplained <= NATIVE and not self.findings["suspects"]
            )
            share = AT_FIRST if self._looks < FIRST_LOOKS or is_searching else WHILE_GROWING
            return waited > max(SHORTEST_WAIT, self._cost / share, min(30, age / 30))
        # A suspect is looked at again, since it may have levelled off or been freed.
        suspects = self.findings["suspects"]
        is_open = any(not (s["is_level"] and s["is_bounded"]) for s in suspects)
        is_rising = any(not (s["is_level"] or s["shrank"]) for s in suspects)
        share = WHILE_GROWING if is_rising else OTHERWISE
        return (is_open or is_above(self._lows)) and waited > max(1, self._cost / share, age / 20)

    def known_places(self) -> Request:
        """For any look: where memory has been found, besides the program's variables."""
        return Request(
            lengths=self._lengths,
            growing_modules=self._growing_modules,
            in_garbage=self._has_garbage,
            in_loops=self._has_searched,
        )

    def request(self) -> Request:
        # The searches take turns, since each may use up what a snapshot is allowed. The libraries'
        # takes two: to note their lengths, and to compare them.
        turn = self._searches % 3 if self._unexplained >= self._next_search else None
        in_garbage = self._has_garbage or turn == (2 if gc.isenabled() else 0)
        in_libraries = turn is not None and not in_garbage
        self._has_searched |= turn is not None
        return self.known_places()._replace(
            trends=self.trends, in_libraries=in_libraries, in_garbage=in_garbage
        )

    def looked(self, found: dict[str, Any], seconds: float, least_rises: int = 2) -> None:
        self._looked_at, self._cost = time(), seconds
        if self._unexplained >= self._next_search:  # each once in a row, then ever more rarely
            self._searches += 1
            self._next_search = max(self._unexplained + 1, self._searches**2 // 2)
        new, growing = found["registries"]
        self._lengths, self._growing_modules = self._lengths | new, self._growing_modules | growing
        self._has_garbage = "has_garbage" in found
        floors, heap = self._floors, Heap.now(self._floors["bytes"])
        if self.trends.first_seen is None:
            self.trends.first_seen = found["large_objects"]
        variables = [Variable(*each) for each in found["variables"]]
        self.trends.add(variables, self._looked_at, floors, heap.holes, found["is_late"])
        self._heap = self._heap or HeapHistory(heap)
        self._heap.add(heap)
        self._conclude(self.trends.suspects(least_rises), self._heap.growth(), found["is_late"])
        self._highs, self._lows = {k: max(floors[k], self._highs[k]) for k in GROWTH}, floors
        self._looks += 1

    def _conclude(
        self, suspects: list[dict[str, Any]], heap: dict[str, int], is_late: bool
    ) -> None:
        highs = {key for key in GROWTH if self._floors[key] > self._highs[key] + GROWTH[key]}
        # A worker's shared memory also rises as it reads a cache, which a search would not explain.
        highs -= {"shared"} if self._is_worker else set()
        is_explained = heap["to_come"] or (heap["gain"] > 0 and heap["is_mostly_holes"])
        named = {each["measure"] for each in suspects}
        self._unexplained += bool(highs - named) and not is_explained
        # Only a whole search, of the libraries too, shows that no variable holds the memory.
        is_native = self._unexplained >= NATIVE and not is_late and not is_explained
        if is_native:
            suspects += self.trends.handles_behind({"bytes", "files"} - named)
        is_known = is_native or (is_explained and self._looks >= 3)
        self.findings = {"suspects": suspects, "heap": heap if is_known else None}
