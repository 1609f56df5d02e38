"""Calls to a file system that may be far away."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
BATCH, TRIED, THREADS = 512, 2, 32  # the first TRIED calls of each batch are timed
SLOW_SECONDS = 1e-4  # threads are used if each of those waits this much longer than it computes


def overlapped(call: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`map`, on many threads while the calls wait. On a fast disk, threads would only slow it."""
    for start in range(0, len(items), BATCH):
        least_wait, rest = math.inf, items[start + TRIED : start + BATCH]
        for item in items[start : start + TRIED]:
            waited = _waited_less_computed()
            result = call(item)
            least_wait = min(least_wait, _waited_less_computed() - waited)
            yield result
        if least_wait < SLOW_SECONDS:
            yield from map(call, rest)
        else:
            with ThreadPoolExecutor(THREADS) as pool:
                yield from pool.map(call, rest)


def _waited_less_computed() -> float:
    """A clock of the time spent waiting minus that spent computing, which threads cannot share."""
    return time.perf_counter() - 2 * time.thread_time()
