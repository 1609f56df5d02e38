"""Signals, dead workers, bugs and divergence."""

import os
import signal
import time
from pathlib import Path

import faults
import psutil
import pytest
import torch
from jobs import Job
from running import Result, exhaustive, settings, slow, train

HANGS = "augment.transforms=[{_target_:plants.HangsOnRequest}]"


def under_way(photos, *overrides):
    job = Job("train", *settings(photos, "task.name=plants.Slow", *overrides), "run_dir=run")
    metrics = Path("run/metrics.jsonl")
    assert job.wait_for(lambda: metrics.exists() and metrics.stat().st_size), job.output
    return job


def assert_gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(alive, processes)):
        assert time.monotonic() < deadline, "a worker outlived the run"
        time.sleep(0.05)


def is_writing_to_a_pipe(process):
    threads = Path(f"/proc/{process.pid}/task").iterdir()
    return any("pipe_write" in (thread / "wchan").read_text() for thread in threads)


def saved_step():
    return torch.load("run/checkpoints/last.pt")["step"]


@pytest.mark.parametrize(
    ("name", "group", "method"),
    [
        ("SIGTERM", True, "fork"),
        slow("SIGINT", True, "fork"),
        slow("SIGHUP", True, "fork"),
        slow("SIGUSR1", False, "fork"),
        exhaustive("SIGUSR2", True, "fork"),
        slow("SIGTERM", True, "spawn"),
        slow("SIGUSR1", True, "forkserver"),
    ],
)
def test_a_signal_saves_at_the_next_step(photos, reference, monkeypatch, name, group, method):
    monkeypatch.setenv("STEP_SECONDS", "0.15")
    job = under_way(photos, f"loader.start_method={method}")
    workers = job.children()
    job.signal(getattr(signal, name), group)
    assert job.wait() == 75, job.output
    assert "Traceback" not in job.output
    summary = Result(Path("run"), "").summary
    assert (summary["status"], summary["steps"]) == ("interrupted", saved_step())
    assert_gone(workers)
    monkeypatch.delenv("STEP_SECONDS")
    assert train(photos, "run", "task.name=plants.Slow").weights == reference.weights


@pytest.mark.slow
def test_a_signal_during_validation_validates_again_on_resume(photos, reference, monkeypatch):
    monkeypatch.setenv("SLOW_VALIDATION", "1")
    job = under_way(photos)
    assert job.wait_for(Path("validating").exists)
    job.signal(signal.SIGTERM)
    assert (job.wait(), saved_step()) == (75, 6)
    monkeypatch.delenv("SLOW_VALIDATION")
    run = train(photos, "run", "task.name=plants.Slow")
    assert [row["step"] for row in run.rows("metrics.jsonl") if row["split"] == "val"] == [6, 12]
    assert run.weights == reference.weights


@pytest.mark.slow
def test_a_signal_while_waiting_inside_a_step_still_saves(photos):
    job = under_way(photos, "trainer.epochs=9999", "trainer.accumulate_steps=3", HANGS)
    Path("hang").touch()
    time.sleep(0.5)
    job.signal(signal.SIGTERM)
    time.sleep(1.5)
    Path("hang").unlink()
    assert job.wait() == 75
    assert saved_step() == Result(Path("run"), "").summary["steps"]


@pytest.mark.parametrize("verb", ["train", "plan"])
def test_a_signal_that_trips_up_a_library_is_still_a_signal(photos, verb):
    job = Job(verb, *settings(photos, "data.source=plants.source_with_fragile_clean_up"))
    assert job.wait_for(Path("indexing").exists), job.output
    job.signal(signal.SIGTERM)
    assert job.wait() == 75, job.output
    assert "Traceback" not in job.output


def test_a_signal_during_indexing(photos):
    job = Job("train", *settings(photos, "data.repeat_to=1000000000", "run_dir=run"))
    assert job.wait_for(Path("run/memory.jsonl").exists)
    job.signal(signal.SIGTERM)
    assert job.wait(30) == 75
    assert Result(Path("run"), "").summary["status"] == "interrupted"


@pytest.mark.parametrize("started", [2, 8])
@pytest.mark.slow
def test_a_signal_while_the_workers_start(photos, started):
    job = Job("train", *settings(photos, "loader.num_workers=8", "trainer.epochs=999"))
    children = Path(f"/proc/{job.pid}/task/{job.pid}/children")
    assert job.wait_for(lambda: len(children.read_text().split()) >= started)
    workers = job.children()
    job.signal(signal.SIGTERM)
    assert job.wait(30) == 75
    assert "Traceback" not in job.output, job.output
    assert_gone(workers)


def test_a_second_ctrl_c_stops_at_once(photos, monkeypatch):
    monkeypatch.setenv("STEP_SECONDS", "600")
    job = Job("train", *settings(photos, "task.name=plants.Slow", "run_dir=run"))
    log = Path("run/memory.jsonl")
    assert job.wait_for(lambda: log.exists() and "first_batch" in log.read_text())
    for _ in range(2):
        time.sleep(0.3)
        job.signal(signal.SIGINT, group=True)
    assert job.wait(30) == 75


@pytest.mark.slow
def test_nothing_outlives_a_killed_run(photos):
    job = under_way(
        photos,
        "trainer.epochs=9999",
        "data.cache=ram",
        "data.storage=tensor",
        "loader.num_workers=3",
    )
    workers = job.children()
    job.signal(signal.SIGKILL)
    assert len(workers) == 3
    assert_gone(workers)
    assert not [name for name in os.listdir("/dev/shm") if "leanloop" in name]


@pytest.mark.parametrize("method", ["fork", slow("forkserver"), exhaustive("spawn")])
def test_a_killed_worker_is_replaced_and_the_weights_are_the_same(
    photos, reference, monkeypatch, method
):
    monkeypatch.setenv("STEP_SECONDS", "0.1")
    job = under_way(photos, "loader.num_workers=2", f"loader.start_method={method}")
    max(job.children(), key=lambda child: child.pid).kill()
    assert job.wait() == 0, job.output
    run = Result(Path("run"), job.output)
    assert "Traceback" not in run.output
    assert "worker_killed" in [finding["kind"] for finding in run.summary["findings"]]
    assert run.weights == reference.weights


@pytest.mark.slow
def test_workers_that_are_killed_at_the_same_sample_are_given_up(photos):
    fatal = "augment.transforms=[{_target_:plants.KillsItsWorker}]"
    run = train(photos, "run", fatal, "loader.num_workers=4", status=3)
    assert "One worker alone cannot make the batch" in run.output
    assert run.summary["fitted"] == ["loader.num_workers=1", "loader.prefetch_factor=1"]
    assert saved_step() == run.summary["steps"] > 0


@pytest.mark.parametrize(("death", "status"), [(signal.SIGKILL, 3), (signal.SIGSEGV, 1)])
@pytest.mark.slow
def test_a_dead_worker_is_named_and_the_run_saved(photos, death, status):
    job = under_way(photos, "trainer.epochs=9999", "memory.fit=off")
    (worker,) = job.children()
    worker.send_signal(death)
    assert job.wait() == status
    assert f"Worker 0 (pid {worker.pid})" in job.output
    assert "Traceback" not in job.output
    assert saved_step() == Result(Path("run"), "").summary["steps"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("blow", "then", "status"),
    [
        ("SIGKILL", "memory.fit=off", 3),
        ("SIGSTOP", "loader.timeout=2", 1),
        ("SIGSTOP", "SIGTERM", 75),
    ],
)
def test_a_worker_lost_in_the_middle_of_a_message_does_not_hang_the_run(blow, then, status):
    ragged = [
        "data.source=plants.open_ragged",
        "task.name=plants.WaitsOnRequest",
        "augment.color_jitter=0",
    ]
    Path("hang").touch()
    job = Job("train", *settings(None, *ragged, *[then] * ("=" in then), "run_dir=run"))
    assert job.wait_for(Path("stepping").exists), job.output
    (worker,) = job.children()
    assert job.wait_for(lambda: is_writing_to_a_pipe(worker))
    worker.send_signal(getattr(signal, blow))
    Path("hang").unlink()
    if then == "SIGTERM":
        time.sleep(1)
        job.signal(signal.SIGTERM)
    assert job.wait(20) == status, job.output
    assert "Traceback" not in job.output
    assert saved_step() == Result(Path("run"), "").summary["steps"]
    assert_gone([worker])


@pytest.mark.slow
def test_a_hung_worker_is_named(photos):
    job = under_way(photos, "trainer.epochs=9999", "loader.timeout=2", HANGS)
    workers = job.children()
    Path("hang").touch()
    assert job.wait() == 1
    assert f"(pid {workers[0].pid}) hung" in job.output
    assert_gone(workers)


@pytest.mark.parametrize(
    ("fault", "status", "recorded", "said"),
    [
        ("full container", 3, "out_of_memory", "Only 1.0 MiB were left at step 7, stage forward"),
        ("bug", 1, "failed", "a bug in the task"),
        ("nan", 1, "diverged", "optimizer.lr"),
        ("allocation", 3, "out_of_memory", "host allocation failed at step 7, stage forward"),
        ("device allocation", 3, "out_of_memory", "loader.batch_size=4 trainer.accumulate_steps=2"),
    ],
)
@pytest.mark.slow
def test_trouble_inside_a_step_keeps_the_last_checkpoint(
    photos, monkeypatch, fault, status, recorded, said
):
    monkeypatch.setenv("FAULT", fault)
    run = train(
        photos, "run", "task.name=plants.GoesBad", "trainer.checkpoint_every=3", status=status
    )
    assert said in run.output
    assert (run.summary["status"], saved_step()) == (recorded, 6)
    assert ("To resume" in run.output) == (recorded != "diverged")


@pytest.mark.slow
def test_a_run_that_fails_before_any_save_does_not_offer_to_resume(photos, monkeypatch):
    monkeypatch.setenv("FAULT", "bug")
    run = train(photos, "run", "task.name=plants.GoesBad", "trainer.eval_every=12", status=1)
    assert "a bug in the task" in run.output and "To resume" not in run.output


def test_the_guard_saves_when_the_container_runs_short(photos, monkeypatch):
    monkeypatch.setenv("FAULT", "tight container")
    run = train(photos, "run", "task.name=plants.GoesBad", status=3)
    assert "almost out of memory at step 8" in run.output
    assert saved_step() == 8


def test_one_bad_step_is_passed_over(photos):
    run = train(photos, "run", "task.name=plants.SeesOneNan")
    assert [row.get("non_finite_steps") for row in run.rows("metrics.jsonl")].count(1) == 1
    assert run.summary["val_accuracy"] > 0.6


@pytest.mark.slow
@pytest.mark.exhaustive
def test_killed_at_random_moments(tmp_path):
    assert faults.count_losses(tmp_path, 3, seed=6) == 0
