"""Planted faults, in fresh interpreters so that the memory figures are their own."""

import re
import sys
from pathlib import Path

import pytest
from running import Result, exhaustive, python, settings

from leanloop import MemoryMonitor
from leanloop.data.pool import WorkerKilled
from leanloop.run.worker_watch import WorkerWatch

pytestmark = pytest.mark.slow
LEAKY = ["task.name=plants.KeepsGraphs", "data.image_size=64", "trainer.max_steps=60"]


def fresh(name, *overrides, status=0):
    arguments = settings(None, *overrides, f"run_dir={name}")
    return Result(Path(name), python("-m", "leanloop", "train", *arguments, status=status))


@pytest.mark.parametrize(
    ("fault", "kinds", "said"),
    [
        (
            "data.storage=list data.repeat_to=1000000 loader.num_workers=2 loader.batch_size=32 "
            "trainer.max_steps=500",
            {"workers_growth"},
            r"index.* \(a list of 1,000,000 tuples.* copied by each of 2 .*data.storage=mmap",
        ),
        (
            "data.source=plants.open_remembering loader.start_method=spawn trainer.epochs=3",
            {"workers_growth"},
            r"\.decoded \(a dict of [\d,]+ arrays; .*plants.py:\d+\).* mapped file",
        ),
        exhaustive(
            " ".join(LEAKY),
            {"main_growth"},
            r"(self|task)\.history \(a tuple of .* keeps its graph",
        ),
        exhaustive(
            "task.name=plants.KeepsValidationOutputs trainer.max_steps=270 trainer.eval_every=90",
            {"main_growth"},
            r"(self|task)\.outputs .* only during validation",
        ),
        (
            "task.name=plants.KeepsBatches data.image_size=128 trainer.max_steps=100",
            {"shared_growth", "open_files_growth"},
            r"(self|task)\.kept .* clone\(\)",
        ),
        (
            "augment.transforms=[{_target_:plants.SlowTransform}] trainer.max_steps=12",
            {"loader_starved"},
            "waits for data",
        ),
    ],
    ids=[
        "list index",
        "worker cache",
        "kept graphs",
        "validation",
        "kept batches",
        "slow transform",
    ],
)
def test_a_planted_fault_gets_its_finding(fault, kinds, said):
    run = fresh("run", *fault.split())
    found = {finding["kind"]: finding["message"] for finding in run.summary["findings"]}
    assert found.keys() - ({"loader_starved"} - kinds) == kinds
    assert all(re.search(said, found[kind]) for kind in kinds), found
    assert all(message[-40:] in run.output for message in found.values())


def test_freed_memory_is_not_taken_for_a_leak():
    run = fresh("run", "task.name=plants.LeavesHoles", "trainer.max_steps=60")
    assert "main_growth" not in {finding["kind"] for finding in run.summary["findings"]}
    held = [row["held_bytes"] for row in run.rows("memory.jsonl") if row["stage"] == "train"]
    assert held[-1] < 1.1 * held[1]


def test_the_guard_stops_a_leak_and_its_advice_resumes(monkeypatch):
    monkeypatch.setenv("FIXED", "1")
    limit = f"memory.limit={int(fresh('healthy', *LEAKY).summary['peak_bytes'] * 1.2)}"
    monkeypatch.delenv("FIXED")
    leaky = fresh("run", *LEAKY, limit, "data.storage=list", status=3)
    assert leaky.summary["status"] == "out_of_memory"
    stopped_at = leaky.summary["steps"]
    assert "main process's memory grew" in leaky.summary["message"]
    assert ".history (a tuple of" in leaky.summary["message"]
    assert "batch_size" not in leaky.summary["message"]

    monkeypatch.setenv("FIXED", "1")
    advice = re.findall(r"\w+\.\w+=\w+", leaky.summary["message"].partition("try ")[2])
    output = python("-m", "leanloop", "train", "resume=run", *advice)
    assert advice
    assert f"Resuming at step {stopped_at} " in output
    assert leaky.summary["steps"] == 60


WALKING_WORKER = """
import mmap, os, signal, time, types
from leanloop import MemoryMonitor
from leanloop.memory.budget import MemoryBudget
from leanloop.run.worker_watch import WorkerWatch
MIB = 2**20
tree = lambda depth: [tree(depth - 1) for _ in range(12)] if depth else bytes(4000)
inherited = tree(3)  # with an object on each page, which reading it copies

def private(pid):
    lines = open(f"/proc/{pid}/smaps_rollup").read().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if "Private_Dirty" in line)

with MemoryMonitor() as monitor:
    monitor.sampler._is_older = lambda share: False  # as when PSS samples have used their share
    watch, pool = WorkerWatch(monitor, True), types.SimpleNamespace(pids=[], kill=lambda: None)
    watch.watch(pool)
    if not (pid := os.fork()):
        native = mmap.mmap(-1, 2000 * MIB, mmap.MAP_PRIVATE)
        while True:
            native.write(bytes(MIB))
            time.sleep(0.05)
    try:
        pool.pids.append(pid)
        monitor.sampler.read()
        while True:  # until the worker is halted with a whole walk behind it and none going on
            os.kill(pid, signal.SIGSTOP)
            os.waitpid(pid, os.WUNTRACED)
            has_begun = monitor.unseen_copies([pid])
            if has_begun and not monitor.diagnosis.copied_since(time.time(), [pid]):
                break
            os.kill(pid, signal.SIGCONT)
            time.sleep(0.1)
        now, little_room = monitor.sampler.estimate(), MemoryBudget(0, 14 * MIB, 2**40, 2**40)
        hidden = private(pid) - now.workers.private
        assert 5 * MIB < hidden < monitor.unseen_copies([pid]), hidden / MIB
        assert watch.kill_if_near_limit(now, little_room)
        assert not watch.kill_if_near_limit(monitor.sampler.read(), little_room)
    finally:
        os.kill(pid, 9)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and PSS")
def test_the_guard_allows_for_what_the_search_for_leaks_copies_in_a_worker():
    Path("walking.py").write_text(WALKING_WORKER)
    python("walking.py")


@pytest.mark.parametrize("replacements", [1, 2])
def test_the_first_new_workers_that_last_a_step_get_a_true_reading(replacements):
    """Nothing else shows the pages that they have copied, and earlier ones may not have lasted."""
    monitor = MemoryMonitor()
    watch = WorkerWatch(monitor, may_replace=True)
    for _ in range(replacements):
        watch.approve(WorkerKilled("A worker was killed.", "workers"), 0, {})
    before = monitor.sampler.pss_as_of
    watch.settled()
    assert monitor.sampler.pss_as_of > before
