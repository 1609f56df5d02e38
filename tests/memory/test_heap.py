"""Which histories of a heap count as one that is settling."""

import pytest

from leanloop.memory.probe.heap import Heap, HeapHistory
from leanloop.memory.sizes import MIB


def heap(holes, in_use):
    level = (100 + holes + in_use) * MIB
    return Heap(level, holes * MIB, in_use * MIB, reserved=level)


@pytest.mark.parametrize(
    ("later", "settles"),
    [
        pytest.param([(10, 0), (20, 0)], True, id="holes that still come"),
        pytest.param([(20, 0), (20, 0)], True, id="a lull"),
        pytest.param([(20, 0), (20, 5)], True, id="a lull, seen while a batch is being made"),
        pytest.param([(25, 0), (15, 0)], True, id="some holes are given back"),
        pytest.param([(40, 0), (80, 0)], False, id="too many holes"),
        pytest.param([(30, 2), (30, 20)], False, id="a leak beside the warm-up's holes"),
        pytest.param([(0, 5), (0, 10)], False, id="a slow leak"),
    ],
)
def test_only_a_few_holes_are_harmless(monkeypatch, later, settles):
    monkeypatch.setattr("leanloop.memory.probe.heap.monotonic", Clock().monotonic)
    history = HeapHistory(heap(0, 0))
    for holes, in_use in later:
        history.add(heap(holes, in_use))
    assert bool(history.growth()["to_come"]) == settles


class Clock:
    """A minute passes between two readings."""

    seconds = 0

    def monotonic(self):
        self.seconds += 60
        return self.seconds
