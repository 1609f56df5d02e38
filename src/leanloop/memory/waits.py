"""How long the model has waited for its batches."""

from collections import deque
from collections.abc import Generator, Iterable
from time import monotonic
from typing import Any, TypeVar

from . import gpu

T = TypeVar("T")


class Waits:
    """A GPU works through its queue while the host waits, so only its own idle time counts.

    An event goes into that queue before each wait, and another after it. The GPU reaches the first
    when it runs out of work, and the second once the batch is there too.
    """

    def __init__(self) -> None:
        self.seconds = self.looped_seconds = 0.0
        self._events: deque[tuple[Any, Any]] = deque()

    def timed(self, batches: Iterable[T]) -> Generator[T, None, None]:
        card = gpu.at_work()
        asked, ran_out = monotonic(), None if card is None else gpu.timing_event(card)
        for batch in batches:
            arrived = monotonic()
            if not self.looped_seconds:  # the first batch of all includes starting the workers
                asked = arrived
            elif card is None:
                self.seconds += arrived - asked
            else:
                self._events.append((ran_out, gpu.timing_event(card)))
            self.collect()
            yield batch
            self.looped_seconds += monotonic() - asked
            card = gpu.at_work() if card is None else card  # the first step may have started it
            asked, ran_out = monotonic(), None if card is None else gpu.timing_event(card)

    def collect(self) -> float:
        """The seconds so far. A wait that the GPU has yet to reach is left for the next call."""
        while self._events and self._events[0][1].query():
            ran_out, got_batch = self._events.popleft()
            self.seconds += ran_out.elapsed_time(got_batch) / 1000
        return self.seconds
