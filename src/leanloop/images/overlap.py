"""Calls to a file system that may be far away."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
BATCH, TRIED, THREADS = 512, 2, 32
SLOW_SECONDS = 1e-4  # of waiting, for one call


def overlapped(call: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`map`, on many threads while the calls wait. On a fast disk, threads would only slow it."""
    return chain.from_iterable(_parts(call, items))


def _parts(call: Callable[[T], R], items: Sequence[T]) -> Iterator[Iterator[R]]:
    for start in range(0, len(items), BATCH):
        least_wait, rest = math.inf, items[start + TRIED : start + BATCH]
        for item in items[start : start + TRIED]:
            waited = _seconds_waited()
            result = call(item)
            least_wait = min(least_wait, _seconds_waited() - waited)
            yield iter([result])
        if least_wait < SLOW_SECONDS:
            yield map(call, rest)
        else:
            with ThreadPoolExecutor(THREADS) as pool:
                yield pool.map(call, rest)


def _seconds_waited() -> float:
    return time.perf_counter() - time.thread_time()
