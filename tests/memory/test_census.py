"""One walk: its sizes against known ones, and that it leaves the program as it was."""

import asyncio
import collections
import functools
import gc
import heapq
import itertools
import sys
import threading
import time
import weakref
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from running import python
from torch.utils.checkpoint import checkpoint

from leanloop.memory.leaks import probe, roots
from leanloop.memory.leaks.census import Census
from leanloop.memory.leaks.diagnosis import Diagnosis
from leanloop.memory.leaks.naming import name_of
from leanloop.memory.leaks.threads import InBackward, paused
from leanloop.memory.leaks.trends import NOTICEABLE, Tick, Trends

MIB = 2**20


def walk(**variables):
    """Each large variable's bytes and name, by its expression."""
    starts = [roots.Root(name, value, __file__, 1, "") for name, value in variables.items()]
    with paused(), closing(Census(starts)) as census:
        census.take()
        large = [(name_of(v, node), node.total("bytes")) for v, node in census.variables()]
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


def test_the_variables_of_a_running_function_are_not_kept_alive():
    walked, freed = threading.Event(), []

    def work():
        local = torch.ones(3)
        reference = weakref.ref(local)
        walked.wait()
        del local
        freed.append(reference() is None)

    (thread := threading.Thread(target=work)).start()
    time.sleep(0.1)
    gc.disable()
    try:
        with paused(), closing(Census(roots.own_roots())) as census:
            census.take()
            assert "local" in [variable.root.name for variable, _ in census.variables()]
        walked.set()
        thread.join()
    finally:
        walked.set()
        gc.enable()
    assert freed == [True]


@pytest.mark.parametrize("look", [roots.running_code, lambda: list(roots.own_roots())])
def test_a_function_that_was_seen_frees_its_variables_as_it_returns(look):
    def forward():
        activations = torch.ones(3)
        (thread := threading.Thread(target=look)).start()
        thread.join()
        look()
        return weakref.ref(activations)

    gc.disable()
    try:
        assert forward()() is None
    finally:
        gc.enable()


def test_the_main_thread_is_halted_between_two_calls_and_can_be_interrupted_there():
    script = """if True:
        import hashlib, signal, sys, threading, time
        from leanloop.memory.leaks.threads import paused

        def look():
            with paused():
                print(sys._current_frames()[threading.main_thread().ident].f_code.co_name)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.1)

        try:
            threading.Timer(0.1, look).start()
            while True:
                hashlib.sha256(bytes(2**20))  # which lets go of the GIL
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert python("-c", script).split() == ["__bool__", "interrupted"]


def test_a_thread_that_rests_on_an_in_place_line_hides_only_the_graphs():
    def read():
        count = 0
        count += lock.acquire()

    lock, kept = threading.Lock(), [torch.ones(MIB, requires_grad=True).exp()]
    with lock:
        threading.Thread(target=read).start()
        time.sleep(0.1)
        assert walk(kept=kept)["kept"][0] == pytest.approx(4 * MIB, rel=0.05)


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


def test_reading_the_frames_of_a_busy_thread_starts_no_collection():
    """One that let that thread run on would crash Python 3.11."""
    script = """if True:
        import gc, sys, threading, time
        from leanloop.memory.leaks import threads

        def read():
            for _ in range(2000):
                threads.frames()
                time.sleep(0.0001)

        def on_collection(phase, info):
            if sys._getframe(1).f_code.co_name == "frames" and "start" in sys._getframe(1).f_locals:
                inside.append(phase)
                time.sleep(0.001)

        def descend(depth):
            return depth and descend(depth - 1)

        inside = []
        gc.set_threshold(7)
        sys.setswitchinterval(1e-4)
        gc.callbacks.append(on_collection)
        (reader := threading.Thread(target=read)).start()
        while reader.is_alive():
            descend(60)
            time.sleep(0)
        gc.callbacks.clear()
        assert not inside and gc.get_threshold()[0] == 7 and sys.getswitchinterval() < 1e-3
    """
    python("-c", script)


def test_no_graph_is_read_during_a_backward_that_is_written_in_python():
    class Walking(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, gradient):
            with pytest.raises(InBackward):
                walk(loss=loss)
            return gradient

    x = torch.ones(1, requires_grad=True)
    (loss := Walking.apply(x)).backward()
    assert x.grad == 1


@pytest.mark.slow
def test_walking_beside_training_crashes_nothing():
    walks = python(Path(__file__).with_name("walked_without_pause.py"), "2").split()
    assert len(walks) == 3 and all(map(int, walks))


def test_an_iterator_with_empty_slots_inside_is_walked():
    pairs = itertools.zip_longest([1], [bytes(MIB), bytes(MIB)])
    next(pairs), next(pairs)
    assert walk(pairs=pairs)["pairs"][0] > MIB


def walking(seconds):
    """A thread that walks the whole program again and again."""

    def repeat():
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            with paused(), closing(Census(roots.own_roots())) as census:
                census.take()
            time.sleep(0.005)

    (thread := threading.Thread(target=repeat)).start()
    return thread


def test_what_locals_gave_is_not_rewritten():
    def configure(rate):
        settings = locals()
        walking(0.05).join()
        return settings

    assert configure(0.1) == {"rate": 0.1}


def test_a_profilers_hook_unbinds_no_variable():
    def work(kept):
        sys.setprofile(
            lambda frame, event, _: frame.f_code is work.__code__ and walking(0.01).join()
        )
        try:
            len("")
        finally:
            sys.setprofile(None)
        return kept

    assert work([1]) == [1]


def test_a_walk_holds_nothing_while_the_program_runs():
    thread, array = walking(1), np.ones(10)
    while thread.is_alive():
        array.resize(21 - len(array))  # numpy refuses if anything else refers to it
        sum(range(10_000))
    assert len(array) in (10, 11)


def test_an_interrupt_during_the_survey_before_a_fork_arrives():
    script = """if True:
        import os, signal
        from leanloop.memory.leaks import copies, probe
        probe.attach("reports", os.getpid())
        copies.survey = lambda census: signal.raise_signal(signal.SIGINT)
        try:
            os.fork()
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert python("-c", script) == "interrupted\n"


def test_fork_is_wrapped_only_while_a_probe_runs():
    script = """if True:
        import os
        fork = os.fork
        from leanloop.memory.leaks import probe
        assert os.fork is fork
        probe.attach("reports", os.getpid())
        assert os.fork is not fork
        probe.detach("reports")
        assert os.fork is fork
    """
    python("-c", script)


def test_an_attribute_that_was_empty_at_the_first_walk_is_named_and_not_its_holder():
    class Task:
        history = ()

    task, trends = Task(), Trends()
    task.weights = np.ones(MIB)
    for seconds in (0, 1):
        levels = dict.fromkeys(NOTICEABLE, 0) | {"bytes": (100 + 40 * seconds) * MIB}
        with paused(), closing(Census([roots.Root("task", task, __file__, 1, "")])) as census:
            census.take()
            trends.add(census, Tick(seconds, levels, []), levels, 0)
        task.history += (bytes(40 * MIB),)
    assert [each["culprit"] for each in trends.suspects(least_rises=1)] == ["task.history"]


@pytest.mark.slow
def test_what_an_import_allocates_does_not_dilute_a_leaks_share():
    script = """if True:
        import sys, time, types
        from leanloop.memory.leaks import probe

        def tick():
            time.sleep(0.45)
            watcher._tick()

        def leak():
            for kept in (inputs, scores, targets):
                kept.append(b"x" * 2**21)

        watcher, inputs, scores, targets = probe.Probe(), [], [], []
        tick()
        library = b"x" * 2**24
        tick()
        library *= 8
        sys.modules.update({f"part{n}": types.ModuleType(f"part{n}") for n in range(50)})
        tick()
        for _ in range(8):
            leak()
            tick()
        print(*(each["culprit"] for each in watcher.report["suspects"]))
    """
    Path("late.py").write_text(script)
    assert python("late.py") in ("inputs\n", "scores\n", "targets\n")


def test_a_workers_cache_counts_for_what_it_held_before_the_first_walk():
    name = {"culprit": "cache", "what": "a dict", "location": None, "traits": [], "others": []}
    trend = {"measure": "bytes", "start": 4, "end": 5, "size": 25 * MIB, "gain": 5 * MIB}
    trend |= {"measured": 5 * MIB, "holes": 0, "during": None, "goes_on": True}
    trend |= {"shrank": False, "has_ended": False, "is_level": True, "is_bounded": False}
    report = {"pid": 2, "born": 0, "settled": 0, "seen": 20, "is_worker": True}
    diagnosis = Diagnosis(main=1)
    diagnosis._reports[2] = report | {"suspects": [name | trend]}
    [found] = diagnosis.explanations(lambda part, rate: "")
    assert found.stands_alone and found.finding["culprit"] == "cache"


def test_a_walk_that_runs_out_of_time_is_not_taken_for_shrinking(monkeypatch):
    kept, trends = [], Trends()
    for step, looks in enumerate([1000, 1000, 1000, 3]):
        kept.append(bytes(40 * MIB))
        # A clock that allows so many looks at it, as a starved process's would.
        clock = itertools.chain([0] * looks, itertools.repeat(9))
        monkeypatch.setattr(f"{Census.__module__}.time", SimpleNamespace(monotonic=clock.__next__))
        levels = dict.fromkeys(NOTICEABLE, 0) | {"bytes": 40 * step * MIB}
        with closing(Census([roots.Root("kept", kept, __file__, 1, "")])) as census:
            census.take()
            trends.add(census, Tick(step, levels, []), levels, 0)
    assert census.is_late
    assert [(each["culprit"], each["shrank"]) for each in trends.suspects()] == [("kept", False)]


def suspects_after(values, scope="", running_between=()):
    """Of one walk a second, each of which finds the next value in the same variable."""
    trends = Trends()
    for step, value in enumerate(values):
        levels = dict.fromkeys(NOTICEABLE, 0) | {"bytes": 40 * step * MIB}
        trends.ticks.append(Tick(step - 0.5, levels, [], running_between))
        with paused(), closing(Census([roots.Root("x", value, __file__, 1, scope)])) as census:
            census.take()
            trends.add(census, Tick(step, levels, []), levels, 0)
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
        trends.ticks.append(Tick(step - 0.5, levels, *roots.running_code()))

    def look(step, _item):
        tick(step)
        starts = [root for root in roots.frame_roots() if root.scope == "nsmallest"]
        with paused(), closing(Census(starts)) as census:
            census.take()
            trends.add(census, Tick(step, levels, []), levels, 0)

    for step in (1, 2, 3):
        levels = dict.fromkeys(NOTICEABLE, 0) | {"bytes": 40 * step * MIB}
        if is_seen_between_calls:
            tick(step)
        heapq.nsmallest(1, [bytes(40 * step * MIB)], key=functools.partial(look, step))
    [suspect] = trends.suspects()
    assert (suspect["culprit"], suspect["shrank"]) == ("iterable", is_seen_between_calls)


def suspects_beside_locals(holder, each_walk):
    """Each walk also starts from some of a step's locals, which reach the holder's parts first."""
    trends = Trends()
    for step, variables in enumerate(each_walk):
        levels = dict.fromkeys(NOTICEABLE, 0) | {"bytes": 20 * step * MIB}
        starts = [roots.Root(name, value, __file__, 1, "step") for name, value in variables.items()]
        starts.append(roots.Root("holder", holder, __file__, 1, ""))
        with paused(), closing(Census(starts)) as census:
            census.take()
            trends.add(census, Tick(step, levels, []), levels, 0)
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


@pytest.mark.parametrize("importing, is_starting", [(5, False), (40, True)])
def test_a_pause_ends_the_start_only_if_it_outlasts_the_imports(
    monkeypatch, importing, is_starting
):
    """On a slow machine, the pause between torch's imports and an optimizer's is long too."""
    watcher = probe.Probe()

    def tick(imports):
        for _ in range(imports):
            monkeypatch.setitem(sys.modules, f"module{len(sys.modules)}", None)
        watcher._tick()

    for imports in [30] * importing + [0] * 25:
        tick(imports)
    settled = watcher.report["settled"]
    tick(30)
    assert (watcher.report["settled"] > settled) == is_starting


@pytest.mark.parametrize("loading, is_reported", [(10, False), (30, True)])
def test_loading_before_the_last_import_is_judged_against_the_whole_run(loading, is_reported):
    name = {"culprit": "images", "location": None, "what": "a list", "traits": ["list"]}
    trend = dict.fromkeys(("size", "gain", "measured"), 80 * MIB) | {"measure": "bytes"}
    trend |= dict.fromkeys(("shrank", "has_ended", "is_bounded", "goes_on"), False)
    trend |= {"start": 0, "end": loading, "is_level": True, "holes": 0, "others": [], "during": ""}
    report = {"pid": 2, "born": 0, "settled": 35, "seen": 50, "is_worker": False}
    diagnosis = Diagnosis(main=1)
    diagnosis._reports[2] = report | {"suspects": [name | trend]}
    assert bool(diagnosis.explanations(lambda part, rate: "")) == is_reported
