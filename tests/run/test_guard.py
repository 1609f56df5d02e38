"""Planted faults, in fresh interpreters so that the memory figures are their own."""

import re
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
            "data.storage=list data.repeat_to=1000000 loader.num_workers=2 loader.batch_size=128 "
            "trainer.max_steps=300",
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


@pytest.mark.parametrize("replacements", [1, 2])
def test_the_first_new_workers_that_last_a_step_get_a_true_reading(replacements):
    """Nothing else shows the pages that they have copied, and earlier ones may not have lasted."""
    monitor = MemoryMonitor()
    watch = WorkerWatch(monitor, may_replace=True)
    for _ in range(replacements):
        watch.approve(WorkerKilled("A worker was killed.", "workers"), 0, {})
    before = monitor.sampler._pss_at
    watch.settled()
    assert monitor.sampler._pss_at > before
