"""From a series of looks to the variable that grows."""

import collections
import functools
import heapq
import itertools
import sys
import time
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from running import python

from leanloop.memory.explanations import best_for_each_part
from leanloop.memory.probe import roots, stacks, thread
from leanloop.memory.probe.census import Census
from leanloop.memory.probe.growth import GROWTH, Growth
from leanloop.memory.probe.look import variables_in
from leanloop.memory.probe.trends import NOTICEABLE, Tick, Trends

MIB = 2**20


def add_look(trends, starts, seconds, mib, is_spent=lambda: False):
    levels = dict.fromkeys(NOTICEABLE, 0) | {"bytes": mib * MIB}
    (census := Census(starts)).take(is_spent)
    variables = list(variables_in(census, trends))
    if trends.first_seen is None:
        trends.first_seen = census.large_objects()
    trends.add(variables, seconds, levels, 0, census.is_late)
    return census


def root(name, value, scope=""):
    return roots.Root(name, value, __file__, 1, scope)


def explained(report):
    return best_for_each_part([report], 1, lambda part, rate: "")


def test_an_attribute_that_was_empty_at_the_first_walk_is_named_and_not_its_holder():
    class Task:
        history = ()

    task, trends = Task(), Trends()
    task.weights = np.ones(MIB)
    for seconds in (0, 1):
        add_look(trends, [root("task", task)], seconds, 100 + 40 * seconds)
        task.history += (bytes(40 * MIB),)
    assert [each["culprit"] for each in trends.suspects(least_rises=1)] == ["task.history"]


@pytest.mark.slow
def test_what_an_import_allocates_does_not_dilute_a_leaks_share():
    script = """if True:
        import sys, time, types
        import leanloop

        def tick():
            time.sleep(0.6)

        def leak():
            for kept in (inputs, scores, targets):
                kept.append(b"x" * 2**21)

        monitor, inputs, scores, targets = leanloop.MemoryMonitor().__enter__(), [], [], []
        tick()
        library = b"x" * 2**24
        tick()
        library *= 8
        sys.modules.update({f"part{n}": types.ModuleType(f"part{n}") for n in range(50)})
        tick()
        for _ in range(10):
            leak()
            tick()
        print(*(each["culprit"] for each in monitor.findings))
    """
    Path("late.py").write_text(script)
    assert python("late.py").splitlines()[-1] in ("inputs", "scores", "targets")


def test_a_workers_cache_counts_for_what_it_held_before_the_first_walk():
    name = {"culprit": "cache", "what": "a dict", "location": None, "traits": [], "others": []}
    trend = {"measure": "bytes", "start": 4, "end": 5, "size": 25 * MIB, "gain": 5 * MIB}
    trend |= {"measured": 5 * MIB, "holes": 0, "during": None, "goes_on": True}
    trend |= {"shrank": False, "has_ended": False, "is_level": True, "is_bounded": False}
    report = {"pid": 2, "born": 0, "settled": 0, "seen": 20, "is_worker": True}
    [found] = explained(report | {"suspects": [name | trend]})
    assert found.stands_alone and found.finding["culprit"] == "cache"


def test_a_walk_that_is_cut_short_is_not_taken_for_shrinking():
    kept, trends = [], Trends()
    for step, looks in enumerate([1000, 1000, 1000, 2]):
        kept.append(bytes(40 * MIB))
        is_spent = itertools.chain([False] * looks, itertools.repeat(True)).__next__
        census = add_look(trends, [root("kept", kept)], step, 40 * step, is_spent)
    assert census.is_late
    assert [(each["culprit"], each["shrank"]) for each in trends.suspects()] == [("kept", False)]


def suspects_after(values, scope="", running_between=()):
    """Of one walk a second, each of which finds the next value in the same variable."""
    trends = Trends()
    for step, value in enumerate(values):
        levels = dict.fromkeys(NOTICEABLE, 0) | {"bytes": 40 * step * MIB}
        trends.ticks.append(Tick(step - 0.5, levels, [], running_between))
        add_look(trends, [root("x", value, scope)], step, 40 * step)
    return trends.suspects()


@pytest.mark.parametrize("running, is_gone", [(("main",), True), (("main", "forward"), False)])
def test_a_local_is_gone_once_its_function_has_returned_between_two_walks(running, is_gone):
    """Walks that land ever deeper in slow forward passes see ever larger activations."""
    activations = (bytes(40 * n * MIB) for n in (1, 2, 3))
    [suspect] = suspects_after(activations, "forward", running)
    assert suspect["shrank"] == is_gone


@pytest.mark.parametrize("is_seen_between_calls", [True, False])
def test_a_librarys_local_is_gone_once_its_function_has_returned(is_seen_between_calls):
    """A walk in each step may find a larger graph behind the `input` of torch's own layers."""
    trends = Trends()

    def tick(step):
        running = [frame.function for stack in stacks.read_stacks().values() for frame in stack]
        trends.ticks.append(Tick(step - 0.5, levels, [], tuple(running)))

    def look(step, _item):
        tick(step)
        starts = [each for each in roots.own_roots() if each.scope == "nsmallest"]
        add_look(trends, starts, step, 40 * step)

    for step in (1, 2, 3):
        levels = dict.fromkeys(NOTICEABLE, 0) | {"bytes": 40 * step * MIB}
        if is_seen_between_calls:
            tick(step)
        heapq.nsmallest(1, [bytes(40 * step * MIB)], key=functools.partial(look, step))
    [suspect] = trends.suspects()
    assert (suspect["culprit"], suspect["shrank"]) == ("iterable", is_seen_between_calls)
    assert "test_trends.py" in suspect["location"] and "heapq.py" in suspect["what"]


def suspects_beside_locals(holder, each_walk):
    """Each walk also starts from some of a step's locals, which reach the holder's parts first."""
    trends = Trends()
    for step, variables in enumerate(each_walk):
        starts = [root(name, value, "step") for name, value in variables.items()]
        add_look(trends, [*starts, root("holder", holder)], step, 20 * step)
    return [suspect["culprit"] for suspect in trends.suspects()]


@pytest.mark.parametrize(
    "hold",
    [
        lambda parts: SimpleNamespace(**parts),
        lambda parts: parts,
        lambda parts: torch.nn.Sequential(torch.nn.ModuleDict(parts)),
    ],
    ids=["attributes", "dict", "module"],
)
def test_what_a_local_was_credited_with_is_no_growth_of_its_holder(hold):
    parts = {name: torch.nn.Linear(2048, 2560) for name in ("body", "head", "average")}
    each_walk = [{"x": parts["body"], "y": parts["head"].weight}, {"x": parts["body"]}, {}]
    assert suspects_beside_locals(hold(parts), each_walk) == []


def test_a_list_that_keeps_a_local_grows_even_if_the_first_walk_saw_that():
    kept, batches = [bytes(MIB)], [bytes(20 * MIB), bytes(20 * MIB)]

    def each_walk():
        while batches:
            yield {f"batch{n}": batch for n, batch in enumerate(batches)}
            kept.append(batches.pop())
        yield {}

    assert suspects_beside_locals(kept, each_walk()) == ["holder"]


def test_a_holder_of_many_lists_grows_though_its_own_items_stay_the_same():
    history = {f"metric{n}": [bytes(MIB)] for n in range(20)}

    def each_walk():
        for _ in range(3):
            yield {}
            for values in history.values():
                values.append(bytes(MIB))

    assert suspects_beside_locals(history, each_walk()) == ["holder"]


@pytest.mark.parametrize("bound, is_level", [(3, True), (4, False), (None, False)])
def test_a_full_container_is_level_at_once(bound, is_level):
    cache = functools.lru_cache(bound)(lambda n: bytes(40 * MIB))
    recent = collections.deque(maxlen=bound)
    for container, fill in [(cache, cache), (recent, lambda n: recent.append(bytes(40 * MIB)))]:
        [suspect] = suspects_after((fill(n), container)[1] for n in range(3))
        assert (suspect["is_level"], suspect["is_bounded"]) == (is_level, bound is not None)


@pytest.mark.parametrize("evicted", [0, 1])
def test_a_caches_last_few_items_are_not_taken_for_eviction(evicted):
    cache = {}

    def each_walk():
        for length in (100, 200, 300, 301):
            cache.update({str(n): bytes(MIB // 2) for n in range(len(cache), length)})
            if length == 301 and evicted:
                del cache["0"]
            yield cache

    [suspect] = suspects_after(each_walk())
    assert suspect["is_bounded"] == suspect["is_level"] == bool(evicted)


@pytest.mark.parametrize("importing, is_starting", [(5, False), (40, True)])
def test_a_pause_ends_the_start_only_if_it_outlasts_the_imports(
    monkeypatch, importing, is_starting
):
    """On a slow machine, the pause between torch's imports and an optimizer's is long too."""
    watcher = thread.Probe()

    def tick(imports):
        for _ in range(imports):
            monkeypatch.setitem(sys.modules, f"module{len(sys.modules)}", None)
        watcher._is_starting()

    for imports in [30] * importing + [0] * 25:
        tick(imports)
    settled = watcher._settled
    tick(30)
    assert (watcher._settled > settled) == is_starting


@pytest.mark.parametrize("loading, is_reported", [(10, False), (30, True)])
def test_loading_before_the_last_import_is_judged_against_the_whole_run(loading, is_reported):
    name = {"culprit": "images", "location": None, "what": "a list", "traits": ["list"]}
    trend = dict.fromkeys(("size", "gain", "measured"), 80 * MIB) | {"measure": "bytes"}
    trend |= dict.fromkeys(("shrank", "has_ended", "is_bounded", "goes_on"), False)
    trend |= {"start": 0, "end": loading, "is_level": True, "holes": 0, "others": [], "during": ""}
    report = {"pid": 2, "born": 0, "settled": 35, "seen": 50, "is_worker": False}
    assert bool(explained(report | {"suspects": [name | trend]})) == is_reported


@pytest.mark.parametrize(("mib_a_look", "is_named"), [(20, True), (0, False)])
def test_a_container_of_handles_is_named_if_the_memory_rises_with_it(mib_a_look, is_named):
    trends, pool, losses = Trends(), SimpleNamespace(readers={}), []
    for step in range(5):
        pool.readers |= {(step, n): zlib.decompressobj() for n in range(20)}
        losses += range(1000)
        add_look(trends, [root("pool", pool), root("losses", losses)], step, mib_a_look * step)
    found = trends.handles_behind({"bytes"})
    assert [(each["culprit"], each["gain"]) for each in found] == [
        ("pool.readers", 80 * MIB)
    ] * is_named


@pytest.mark.parametrize(
    ("each_second", "is_wanted"),
    [([100, 20, 20, 20, 20, 40], True), ([100, 20, 100, 20, 100, 20, 20, 20, 20, 40], False)],
    ids=["once", "a cycle"],
)
def test_growth_below_an_earlier_high_calls_for_a_look_unless_that_comes_back(
    each_second, is_wanted
):
    growth, now = Growth(is_worker=False), time.time()
    growth._began, growth._looked_at, growth._cost = now - 20, now - 10, 1
    for second, mib in enumerate(each_second):
        levels = dict.fromkeys(GROWTH, 0) | {"bytes": mib * MIB}
        growth.add(Tick(now - 20 + 1.1 * second, levels, []), is_floor=True)
    assert growth.wants_a_look(age=20) == is_wanted
