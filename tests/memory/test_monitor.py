import json
import re
import sys
import time

import psutil
import pytest
from running import python, read_rows

from leanloop import MemoryMonitor
from leanloop.memory import measure

MIB = 2**20
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs PSS")

SCRIPT = """
import mmap, os, sys, time
from leanloop import MemoryMonitor
MIB = 2**20
with MemoryMonitor("memory.jsonl") as monitor:
    monitor.mark("start")
    block = b"x" * (200 * MIB)
    del block
    monitor.mark("spiked")
    shared = mmap.mmap(-1, 100 * MIB)
    for n in range(0, 100 * MIB, 4096):
        shared[n] = 1
    ready, children = os.pipe(), []
    for _ in range(3):
        if not (pid := os.fork()):
            own = b"x" * (20 * MIB) + shared[::4096]
            os.write(ready[1], b"!")
            time.sleep(60)
        children.append(pid)
        os.read(ready[0], 1)
    monitor.mark("forked")
    with open("file", "w+b") as file:
        file.truncate(200 * MIB)
        mapped = mmap.mmap(file.fileno(), 0)
    mapped[::4096]
    monitor.mark("mapped")
    for pid in children:
        os.kill(pid, 9)
assert "torch" not in sys.modules
"""


@linux
def test_it_counts_the_tree_once_and_catches_a_spike(tmp_path):
    python("-c", SCRIPT)
    start, spiked, forked, mapped = read_rows(tmp_path / "memory.jsonl")
    assert spiked["peak_bytes"] - start["held_bytes"] == pytest.approx(200 * MIB, rel=0.1)
    assert spiked["held_bytes"] - start["held_bytes"] < 10 * MIB
    assert forked["held_bytes"] - start["held_bytes"] == pytest.approx(160 * MIB, rel=0.1)
    assert (forked["workers"]["count"], round(forked["shared_bytes"] / MIB)) == (3, 100)
    assert mapped["held_bytes"] - forked["held_bytes"] < 5 * MIB


def test_it_finds_a_leak_in_someone_elses_loop():
    loop = """
import json, leanloop
kept = []
with leanloop.MemoryMonitor(limit="4GiB") as monitor:
    for step in range(40):
        kept.append(b"x" * 2**21)
        monitor.mark("train", step)
print(json.dumps(monitor.findings))
"""
    (finding,) = json.loads(python("-c", loop).splitlines()[-1])
    assert finding["kind"] == "main_growth"
    assert "a minute and reaches the limit in" in finding["message"]


@pytest.mark.slow
def test_a_variable_that_comes_and_goes_does_not_displace_a_named_leak():
    loop = """
import time, leanloop
kept, scratch = [b"x" * 2**20], [b"x" * 2**22]

def fill(items, count):
    for _ in range(count):
        time.sleep(0.3)
        items.append(b"x" * 20 * 2**20)
        monitor.look_now()

with leanloop.MemoryMonitor(limit="4GiB") as monitor:
    fill(kept, 4)
    assert [finding["culprit"] for finding in monitor.findings] == ["kept"]
    kept.clear()
    scratch[0] = b"x" * 2**20
    monitor.look_now()
    fill(scratch, 7)
print([finding["culprit"] for finding in monitor.findings])
"""
    assert python("-c", loop).splitlines()[-1] == "['kept']"


def test_unnamed_growth_is_announced_only_after_the_first_steps():
    loop = """
import ctypes, leanloop
malloc = ctypes.CDLL(None).malloc
from leanloop.memory import verdicts as module
module.SETTLING_SECONDS, malloc.restype = 0, ctypes.c_void_p
with leanloop.MemoryMonitor(limit="4GiB") as monitor:
    monitor.forget_warm_up(until_step=40)
    for step in range(50):
        print("step", step, flush=True)
        ctypes.memset(ctypes.c_void_p(malloc(2**21)), 1, 2**21)
        monitor.mark("train", step)
        monitor.diagnose(is_final=False)
"""
    assert "step 40\nThe main process's memory grows" in python("-c", loop)


def test_it_finds_a_starved_loop():
    with MemoryMonitor() as monitor:
        list(monitor.timed(time.sleep(0.12) for _ in range(12)))
    assert "loader_starved" in [finding["kind"] for finding in monitor.findings]


@pytest.mark.parametrize("missing", [rb"Pss_\w+:.*\n", rb"(?s).*"], ids=["old kernel", "no /proc"])
def test_without_pss_anon_it_falls_back_and_says_so(monkeypatch, missing):
    real = measure.read_proc
    monkeypatch.setattr(measure, "read_proc", lambda name: re.sub(missing, b"", real(name)))
    with MemoryMonitor() as monitor:
        row = monitor.mark("loaded")
    expected = psutil.Process().memory_full_info()
    assert row["measure"] == ("pss_total" if sys.platform == "linux" else "uss")
    assert row["main"]["held_bytes"] == pytest.approx(getattr(expected, "pss", expected.uss), 0.1)
    assert "loaded" in monitor.table()


WORKER = """
import json, os, time
from leanloop.memory import sampler
from leanloop import MemoryMonitor
sampler.Sampler._is_older = lambda self, share: False  # no PSS sample is ever due
go, done = os.pipe(), os.pipe()
if not (pid := os.fork()):
    spike = b"x" * (300 * 2**20)  # an earlier and higher one must not hide it
    del spike
    os.write(done[1], b"!")
    os.read(go[0], 1)
    spike = b"x" * (200 * 2**20)
    del spike
    kept = b"x" * (50 * 2**20)
    os.write(done[1], b"!")
    time.sleep(60)
os.read(done[0], 1)
with MemoryMonitor() as monitor:
    before = monitor.mark("train")
    os.write(go[1], b"!")
    os.read(done[0], 1)
    print(json.dumps([before, monitor.mark("train")]))
os.kill(pid, 9)
"""


@linux
def test_a_workers_spike_and_growth_show_between_pss_samples():
    before, after = json.loads(python("-c", WORKER))
    assert after["estimated"]
    assert after["peak_bytes"] - before["held_bytes"] == pytest.approx(200 * MIB, rel=0.05)
    assert after["held_bytes"] - before["held_bytes"] == pytest.approx(50 * MIB, rel=0.1)


DYING_WORKER = """
import json, os, threading, time
from leanloop.memory.tree import Tree
held, errors = b"x" * (200 * 2**20), []
for threads in (0, 3):
    tree, ready = Tree(), os.pipe()
    alone = tree.estimate().held
    if not (pid := os.fork()):
        own = b"x" * (600 * 2**20)  # which takes a while to free
        for _ in range(threads):
            threading.Thread(target=time.sleep, args=[60]).start()
        os.write(ready[1], b"!")
        time.sleep(60)
    os.read(ready[0], 1)
    tree.sample_pss()
    os.kill(pid, 9)
    time.sleep(0.002)
    tree.sample_pss()
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    errors.append(tree.estimate().held - alone)
    os.waitpid(pid, 0)
print(json.dumps(errors))
"""


@linux
@pytest.mark.slow
def test_a_pss_sample_while_a_worker_exits_does_not_lose_its_share_of_the_forked_pages():
    assert json.loads(python("-c", DYING_WORKER)) == pytest.approx([0, 0], abs=10 * MIB)


@linux
@pytest.mark.slow
def test_the_search_for_leaks_does_not_grow_a_worker_that_reads_a_shared_cache():
    script = """
import mmap, os, time, psutil, torchvision
from leanloop import MemoryMonitor
cache = mmap.mmap(-1, 240 * 2**20)
cache[::4096]
with MemoryMonitor():
    if not (pid := os.fork()):
        before = psutil.Process().memory_full_info().uss
        for start in range(0, len(cache), 2**21):
            cache[start : start + 2**21 : 4096]
            time.sleep(0.05)
        print(psutil.Process().memory_full_info().uss - before, flush=True)
        os._exit(0)
    os.waitpid(pid, 0)
"""
    assert int(python("-c", script)) < 8 * MIB
