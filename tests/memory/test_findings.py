import math

import pytest

from leanloop.memory.findings import PARTS, Sample, growth

MIB = 2**20


def findings(part, curve):
    history = [Sample(t, dict.fromkeys(PARTS, 0) | {part: int(curve(t) * MIB)}) for t in range(100)]
    return growth(history, dict.fromkeys(PARTS, 600 * MIB), 500 * MIB)


@pytest.mark.parametrize("part", ["main", "workers", "shared", "device"])
def test_steady_growth_is_found_under_the_steps_swings(part):
    (finding,) = findings(part, lambda t: t + 300 * (t % 2))
    assert finding["kind"] == f"{part}_growth"
    assert "60 MiB a minute and reaches the limit in about 10 minutes" in finding["message"]


@pytest.mark.parametrize(
    "curve",
    [
        lambda t: 900 * (1 - math.exp(-t / 10)),
        lambda t: 400 * (t > 50),
        lambda t: 300 * (t % 7),
        lambda t: t / 50,
        lambda t: min(t, 66),
    ],
    ids=["warm-up", "one jump", "sawtooth", "negligible", "a cache that has filled"],
)
def test_what_is_not_a_leak(curve):
    assert findings("main", curve) == []


@pytest.mark.parametrize("period", [5, 10, 17, 20])
def test_a_leak_in_steps_has_not_levelled_off(period):
    assert len(findings("main", lambda t: t // period * period)) == 1


@pytest.mark.parametrize("part", ["main", "workers"])
@pytest.mark.parametrize("when", [30, 50, 70])
def test_one_jump_does_not_make_a_drift_a_leak(part, when):
    assert findings(part, lambda t: t / 8 + 8 * (t > when)) == []
    assert len(findings(part, lambda t: t / 4 + 8 * (t > when))) == 1


@pytest.mark.parametrize("part", ["main", "workers"])
def test_growth_that_is_settling_is_no_finding(part):
    assert findings(part, lambda t: 60 * (1 - math.exp(-t / 40))) == []


@pytest.mark.parametrize(
    ("room_gib", "horizon", "is_found"),
    [(22, 24 * 60, False), (2, 24 * 60, True), (2, 60, False), (0.1, 60, True)],
)
def test_slow_growth_counts_only_if_it_can_reach_the_limit_in_time(room_gib, horizon, is_found):
    parts = dict.fromkeys(PARTS, 0)
    history = [Sample(60 * t, parts | {"workers": int(4.5 * t * MIB)}) for t in range(30)]
    room = dict.fromkeys(PARTS, int(room_gib * 1024 * MIB))
    assert bool(growth(history, room, 1200 * MIB, horizon=horizon)) == is_found


def test_a_limit_that_has_been_passed_gets_no_forecast():
    history = [Sample(t, dict.fromkeys(PARTS, 0) | {"main": t * MIB}) for t in range(100)]
    (finding,) = growth(history, dict.fromkeys(PARTS, -MIB), 500 * MIB)
    assert "60 MiB a minute. " in finding["message"] and "limit" not in finding["message"]
