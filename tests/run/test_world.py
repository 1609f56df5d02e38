"""Real ranks on the loopback interface, under torchrun where it plays a part."""

import os
import re
import signal
import time
from pathlib import Path

import psutil
import pytest
from running import (
    ROOT,
    STEPS,
    command,
    exhaustive,
    finish,
    finish_ranks,
    free_port,
    launch,
    run_ranks,
    settings,
    start_ranks,
    train,
)

from leanloop.store.files import read_json

pytestmark = pytest.mark.slow
HALVED = "loader.batch_size=4"  # two ranks then make the usual global batch


def ranks_of(job, once):
    deadline = time.monotonic() + 200
    while not any(Path().glob(once)):
        assert job.poll() is None and time.monotonic() < deadline, Path("log").read_text()
        time.sleep(0.02)
    return psutil.Process(job.pid).children()


def assert_scored_once(run):
    alone = command("evaluate", "scores", f"checkpoint={run.folder}", "evaluate.split=val", HALVED)
    assert run.summary["val_samples"] == 15
    assert run.summary["val_accuracy"] == alone.json("evaluation.json")["accuracy"]


@pytest.fixture(scope="module")
def two_ranks(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("PYTHONWARNINGS", "always::DeprecationWarning,always::FutureWarning")
        return finish(launch(settings(photos, HALVED, "run_dir=run")), folder / "run")


def test_two_ranks_share_one_run(two_ranks):
    assert two_ranks.summary["steps"] == STEPS
    assert {row["rank"] for row in two_ranks.rows("memory.jsonl") if row["stage"] == "end"} == {
        0,
        1,
    }
    assert two_ranks.output.count("Run directory") == two_ranks.output.count("red/3.jpg") == 1
    assert not re.search("(Deprecation|Future)Warning: (?!This process)", two_ranks.output)
    assert_scored_once(two_ranks)


def test_two_agents_as_two_nodes(photos, two_ranks):
    port, arguments = free_port(), settings(photos, HALVED, "run_dir=run")
    agents = [
        launch(arguments, 1, ["--nnodes=2", f"--node-rank={n}"], port, "log" + "1" * n)
        for n in (0, 1)
    ]
    run, _ = (finish(agent) for agent in agents)
    assert run.weights == two_ranks.weights
    assert_scored_once(run)


def test_a_signal_to_one_rank_stops_all_and_resumes_exactly(photos, two_ranks, monkeypatch):
    monkeypatch.setenv("STEP_SECONDS", "0.3")
    arguments = settings(
        photos, HALVED, "task.name=plants.Slow", "trainer.checkpoint_every=1", "run_dir=run"
    )
    job = launch(arguments)
    ranks_of(job, "run/checkpoints/last.pt")[1].send_signal(signal.SIGUSR1)
    stopped = finish(job, succeeds=False)
    assert stopped.summary["status"] == "interrupted"
    assert "--nproc-per-node=2" in stopped.output.partition("To resume")[2].splitlines()[0]
    assert run_ranks("train", *arguments, "data.storage=numpy").weights == two_ranks.weights


def test_max_restarts_recovers_from_a_killed_rank(photos, two_ranks, monkeypatch):
    monkeypatch.setenv("STEP_SECONDS", "0.3")
    arguments = settings(photos, HALVED, "task.name=plants.Slow", "trainer.checkpoint_every=2")
    job = launch(arguments, options=["--max-restarts=1"])
    ranks_of(job, "outputs/*/checkpoints/last.pt")[1].kill()
    (folder,) = Path("outputs").iterdir()
    run = finish(job, folder)
    assert "Resuming at step" in run.output
    assert run.weights == two_ranks.weights


def test_three_ranks_take_over_from_one_with_empty_tails_and_one_index(photos):
    shared = ["data.cache=disk", "data.cache_dir=cache", "task.name=plants.Slow"]
    train(
        photos,
        "run",
        *shared,
        "loader.batch_size=42",
        "trainer.epochs=10",
        "trainer.stop_after=1",
        status=75,
    )
    smaller = ["loader.batch_size=7", "trainer.accumulate_steps=2"]
    jobs = start_ranks("train", "resume=run", *smaller, ranks=3)
    assert jobs[0].wait_for(Path("run/checkpoints/best.pt").exists), jobs[0].output
    indexes = [
        {
            line.split()[4]
            for line in Path(f"/proc/{rank.pid}/maps").read_text().splitlines()
            if "/leanloop-" in line
        }
        for rank in jobs
    ]
    assert set.intersection(*indexes)
    assert finish_ranks(jobs).summary["steps"] == 20
    assert len(os.listdir("cache")) == 3


def test_the_memory_limit_is_the_machines(photos, two_ranks):
    limit = f"memory.limit={int(two_ranks.summary['peak_bytes'] * 0.75)}"
    run = finish(launch(settings(photos, HALVED, limit, "run_dir=run")), succeeds=False)
    assert run.summary["status"] == "out_of_memory"


def test_the_segmentation_example_under_ddp(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    example = ["--config-dir", ROOT / "examples", "experiment=segmentation", "trainer.device=cpu"]
    small = ["loader.batch_size=16", "loader.num_workers=0", "trainer.report=false"]
    run_ranks("train", *example, *small, f"run_dir={tmp_path}")
    summary = read_json(tmp_path / "summary.json")
    assert summary["val_samples"] == 65
    assert summary["val_iou"] > 0.8


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("bug", "a bug in the task"), exhaustive("device allocation", "The GPU ran out of memory")],
)
def test_a_failing_rank_says_why_and_exits_without_the_others(photos, monkeypatch, fault, reason):
    monkeypatch.setenv("FAULT", fault)
    job = launch(settings(photos, HALVED, "task.name=plants.FailsAsUnderNccl", "run_dir=run"))
    assert reason in finish(job, succeeds=False).output
