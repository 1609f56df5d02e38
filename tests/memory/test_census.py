"""One walk: its sizes against known ones, and the names that it gives."""

import asyncio
import collections
import datetime
import functools
import gc
import itertools
import tracemalloc
import zlib
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from leanloop.memory.explanations import best_for_each_part
from leanloop.memory.probe import copies, garbage, roots
from leanloop.memory.probe.census import Census
from leanloop.memory.probe.largest import HOST, largest
from leanloop.memory.probe.naming import name_of

MIB = 2**20


def census_of(**variables):
    census = Census(roots.Root(name, value, __file__, 1, "") for name, value in variables.items())
    census.take(lambda: False)
    return census


def walk(**variables):
    """Each large variable's bytes and name, by its expression."""
    found = census_of(**variables).variables()
    large = [(name_of(variable, node), node.total("bytes")) for variable, node in found]
    return {name.culprit: (size, name) for name, size in reversed(large) if size > MIB / 2}


def filled_cache(maxsize):
    cached = functools.lru_cache(maxsize)(lambda n: np.ones(2**13))
    list(map(cached, range(160)))
    return cached


@pytest.mark.parametrize(
    "make",
    [
        lambda: [torch.ones(2**14)[:1] for _ in range(160)],
        lambda: {n: np.ones(2**13)[:1] for n in range(160)},
        lambda: collections.deque((bytes(2**16), n) for n in range(160)),
        lambda: list(torch.ones(160, 2**14)),
        lambda: [(n, shared) for shared in [bytes(10 * MIB)] for n in range(160)],
        lambda: filled_cache(None),
        lambda: filled_cache(1000),
    ],
    ids=["slices", "array views", "tuples", "one storage", "one object", "cache", "lru"],
)
def test_ten_mebibytes_are_found_however_they_are_held(make):
    assert walk(held=make())["held"][0] == pytest.approx(10 * MIB, rel=0.35)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="it does not show a graph's saved tensors")
def test_a_graph_counts_and_is_not_recomputed():
    calls = []

    def square(x):
        calls.append(1)
        return x * x

    x = torch.ones(MIB, requires_grad=True)
    loss = checkpoint(square, x.exp(), use_reentrant=False).sin().sum()
    assert walk(x=x, loss=loss)["loss"][0] == pytest.approx(8 * MIB, rel=0.05)
    assert len(calls) == 1


@pytest.mark.skipif(torch.__version__ < "2.10", reason="it does not show a graph's saved tensors")
def test_a_view_counts_for_the_graph_of_the_whole():
    x = torch.ones(MIB, requires_grad=True)
    assert walk(x=x, kept=x.exp().mean().view(1))["kept"][0] == pytest.approx(4 * MIB, rel=0.05)


def test_none_of_the_users_code_runs_and_no_value_is_shown():
    calls = []

    def spy(*arguments, **options):
        calls.append(arguments)
        raise RuntimeError

    names = [
        "repr",
        "str",
        "len",
        "iter",
        "getitem",
        "sizeof",
        "getattr",
        "getattribute",
        "bool",
        "eq",
        "hash",
        "reversed",
    ]
    methods = {f"__{name}__": spy for name in names} | {"items": spy, "values": spy}
    methods |= {"__class__": property(spy), "size": property(spy)}
    meta = type("Meta", (type,), {"__getattribute__": spy, "__hash__": spy, "__eq__": spy})
    tensor = type("Traced", (torch.Tensor,), {"__torch_function__": classmethod(spy)})
    plain = meta("Plain", (), methods)()
    object.__setattr__(plain, "inner", bytes(MIB))
    variables = {
        "plain": plain,
        "listed": meta("Listed", (list,), methods)(bytes(2**15) for _ in range(100)),
        "mapped": meta("Mapped", (dict,), methods)({"Jo " + "Doe".upper(): bytes(MIB)}),
        "traced": torch.Tensor._make_subclass(tensor, torch.ones(MIB)),
        "array": np.ones(MIB).view(type("Array", (np.ndarray,), methods)),
    }
    calls.clear()
    found = walk(**variables)
    assert not len(calls)
    assert {*variables, "plain.inner", "mapped[...]"} <= found.keys()
    assert "DOE" not in str(found)


def test_a_waiting_coroutines_variable_has_its_own_name():
    async def serve():
        answers = [bytes(MIB)]
        await asyncio.sleep(0)
        return answers

    with closing(serve()) as task:
        task.send(None)
        assert "answers" in walk(task=task)


def test_a_path_is_written_as_in_the_code():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.block = torch.nn.Sequential(torch.nn.Identity())
            self.block[0].seen = [bytes(MIB)]
            self.history = {"val": [bytes(MIB)]}

    found = walk(model=Net())
    assert {'model.history["val"]', "model.block[0].seen"} <= found.keys()
    assert found["model.history"][1].what == "a dict of 1 list; class Net"


def test_an_iterator_with_empty_slots_inside_is_walked():
    pairs = itertools.zip_longest([1], [bytes(MIB), bytes(MIB)])
    next(pairs), next(pairs)
    assert walk(pairs=pairs)["pairs"][0] > MIB


def test_gradients_count():
    layer = torch.nn.Linear(1024, 1024)
    layer(torch.ones(1024)).sum().backward()
    assert walk(layer=layer)["layer"][0] == pytest.approx(8 * MIB, rel=0.05)


def test_the_largest_are_named_as_closely_as_is_useful():
    def hook(captured):
        return lambda *_: captured

    hooked = torch.nn.Identity()
    hooked.register_forward_hook(hook([bytes(9 * MIB)]))
    census = census_of(
        model=torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(10))),
        trainer=SimpleNamespace(outputs=[bytes(15 * MIB), bytes(15 * MIB)], table=bytes(20 * MIB)),
        hooked=hooked,
    )
    found = [
        (each["expression"], round(each["bytes"] / MIB)) for each in largest(census, HOST).values()
    ]
    assert found == [("model", 40), ("trainer.outputs", 30), ("trainer.table", 20), ("captured", 9)]


class Decoder:
    def close(self):
        pass


@pytest.mark.parametrize(
    ("make", "is_handle"),
    [
        (zlib.compressobj, True),
        (lambda: {"reader": Decoder()}, True),
        (lambda: SimpleNamespace(day=datetime.date(2020, 1, 1), path=Path("a")), False),
        (lambda: (torch.ones(1), np.float32(1), pd.Timestamp(0)), False),
    ],
)
def test_only_what_may_hold_native_memory_is_a_handle(make, is_handle):
    _, node = next(census_of(kept=[make() for _ in range(100)]).variables())
    assert node.total("handles") == pytest.approx(100 * is_handle)


def test_garbage_is_weighed_and_named_and_no_finalizer_runs():
    class Link:
        def __init__(self):
            self.me, self.pixels, self.mask = self, torch.ones(2**14), np.ones(2**13)

        def __del__(self):
            ended.append(1)

    ended = []
    gc.collect()
    gc.disable()
    try:
        alive = [Link() for _ in range(320)][:80]
        sizes, name = garbage.find(lambda: False, is_collector_on=False)
    finally:
        gc.enable()
    assert not ended and len(alive) == 80
    assert sizes["bytes"] == pytest.approx(240 * 2**17, rel=0.1)
    assert (name.culprit, name.traits) == ("Link", ["gc off"])
    assert Path(name.location.split(":")[0]).name == "test_census.py"


def records(count):
    return [{"boxes": [{"corner": [n + 0.5, m + 0.5]} for m in range(60)]} for n in range(count)]


def test_the_survey_reaches_the_innermost_parts_of_records():
    tracemalloc.start()
    nested = records(500)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    [(name, pages)] = copies.survey(census_of(nested=nested))
    assert name["culprit"] == "nested"
    assert sum(each for _, each in pages) == pytest.approx(size, rel=0.35)


@pytest.mark.parametrize(
    ("hold", "advice"),
    [
        (list, "leanloop.pack(dataset)"),
        (lambda items: pd.DataFrame({"record": items}), 'PackedList(frame.to_dict("records"))'),
        (lambda items: dict(enumerate(items)), "Keep its values"),
    ],
)
def test_the_advice_for_copies_suits_the_container(hold, advice):
    [(name, _)] = copies.survey(census_of(held=hold(records(300))))
    report = {"copied": name | {"size": 1, "workers": 1, "whole": 1}, "suspects": []}
    [found] = best_for_each_part([report | {"born": 0, "seen": 1}], 1, None)
    assert advice in found.finding["message"]
