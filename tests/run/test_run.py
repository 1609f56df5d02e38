import os

import pytest
import torch
from running import (
    STEPS,
    Result,
    exhaustive,
    on_small_disk,
    put_files,
    python,
    settings,
    slow,
    train,
)
from smoke_test import STAGES

TOGGLES = [
    "data.storage=list loader.num_workers=0 memory.preallocate=empty",
    "data.storage=numpy loader.num_workers=5 loader.prefetch_factor=4 memory.preallocate=none",
    "data.storage=tensor loader.pin_memory=true",
]
SLOW_TOGGLES = [
    "data.storage=tensor loader.num_workers=2 loader.prefetch_factor=1 loader.start_method=spawn "
    "loader.pin_memory=true memory.preallocate=none",
]
# test_stopping.py compares the weights under both of these start methods too.
FURTHER_TOGGLES = [
    "loader.start_method=spawn",
    "loader.start_method=forkserver",
    "loader.num_workers=64",
]


def test_a_run_learns_and_leaves_its_files(reference):
    summary = reference.summary
    assert (summary["status"], summary["steps"], summary["format_version"]) == (
        "finished",
        STEPS,
        2,
    )
    assert (summary["val_samples"], summary["test_samples"]) == (15, 9)
    assert min(summary["val_accuracy"], summary["test_accuracy"]) > 0.6
    rows = reference.rows("memory.jsonl")
    assert {row["stage"] for row in rows} >= STAGES
    assert sum(row["stage"] == "forward" for row in rows) == 1
    assert summary["peak_bytes"] >= max(row["peak_bytes"] for row in rows) > 0
    assert {"loss", "lr", "samples_per_second", "data_wait"} < reference.rows("metrics.jsonl")[
        0
    ].keys()
    best = torch.load(reference.folder / "checkpoints/best.pt", weights_only=True)
    assert (best["classes"], best["step"]) == (["blue", "green", "red"], summary["best_step"])
    assert reference.output.count("red/3.jpg") == 1
    assert (reference.folder / "skipped.csv").read_text().count("red/3.jpg") == 1


@pytest.mark.parametrize(
    "toggles", [*TOGGLES, *map(slow, SLOW_TOGGLES), *map(exhaustive, FURTHER_TOGGLES)]
)
def test_how_data_is_loaded_never_changes_the_weights(photos, reference, toggles):
    assert train(photos, "run", *toggles.split()).weights == reference.weights


def test_the_seed_does(photos, reference):
    assert train(photos, "run", "seed=1").weights != reference.weights


def test_infinite_sampling_takes_its_length_from_the_epochs(photos):
    assert (
        train(photos, "run", "loader.sampling=infinite", "trainer.epochs=3").summary["steps"] == 17
    )


@pytest.mark.slow
def test_a_batch_too_small_for_batchnorm_leaves_no_trace(tmp_path):
    root = put_files(tmp_path / "five", *(f"{'ab'[n % 2]}/{n}.jpg" for n in range(5)))
    pairs = ["data.val_fraction=0", "loader.batch_size=2", "trainer.epochs=1"]
    run = train(root, "run", *pairs)
    weights = torch.load(run.folder / "checkpoints/best.pt")["model"]
    assert run.summary["steps"] == 3
    assert {int(v) for k, v in weights.items() if "num_batches" in k} == {2}
    assert "loader.batch_size" in train(root, "one", *pairs, "loader.batch_size=1", status=2).output


@pytest.mark.slow
def test_the_stage_table_tells_empty_from_zeros():
    held = {}
    for strategy in ("zeros", "empty", "none"):
        big = ["data.cache=ram", "data.image_size=224", f"memory.preallocate={strategy}"]
        run = train(None, strategy, *big, "trainer.stop_after=1", "loader.batch_size=2", status=75)
        row = next(row for row in run.rows("memory.jsonl") if row["stage"] == "index")
        held[strategy] = row["shared_bytes"], row["main"]["reserved_bytes"]
    assert held["zeros"][0] - held["empty"][0] > 200 * 2**20
    assert held["empty"][1] - held["none"][1] > 150 * 2**20


@pytest.mark.slow
def test_sixteen_workers_in_dockers_shared_memory(photos, tmp_path):
    big = settings(photos, "data.image_size=224", "loader.batch_size=32", "loader.num_workers=16")
    output = python(
        "-m", "leanloop", "train", *big, "run_dir=run", prefix=on_small_disk("/dev/shm", "64m")
    )
    assert output.count("--shm-size") == 1
    resolved = Result(tmp_path / "run", output).summary["resolved"]
    assert (resolved["loader.num_workers"], resolved["loader.prefetch_factor"]) == (10, 1)


def test_a_read_only_home(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert train(None, "run", "trainer.max_steps=1").summary["status"] == "finished"
