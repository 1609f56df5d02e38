import shlex
import shutil
import subprocess

import pytest
import torch
from jobs import Job
from running import (
    ROOT,
    STEPS,
    Result,
    command,
    on_small_disk,
    put_image,
    put_text,
    python,
    settings,
    snapshot,
    train,
)


@pytest.fixture
def finished(reference, tmp_path):
    return shutil.copytree(reference.folder, tmp_path / "run")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[content.index(torch.load(path)["model"]["classifier.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(content)


def logged(run):
    return [(row["split"], row["step"], row.get("accuracy")) for row in run.rows("metrics.jsonl")]


def test_resuming_with_other_loading_is_exact_and_its_logs_whole(photos, reference, tmp_path):
    train(photos, "run", "trainer.stop_after=3", status=75)
    for name in ("metrics.jsonl", "memory.jsonl"):
        with (tmp_path / "run" / name).open("a") as log:  # as a killed run leaves them
            log.write('{"step": 4, "split": "train", "stage": "train"}\n{"step": 5, "spl')
    moved = shutil.copytree(photos, tmp_path / "moved")
    assert (
        train(moved, "run", "loader.num_workers=0", "trainer.stop_after=6", status=75).summary[
            "steps"
        ]
        == 6
    )
    run = command("train", "run", "resume=run", "data.storage=list", "loader.num_workers=3")
    assert run.weights == reference.weights
    assert logged(run) == logged(reference)
    assert [r["step"] for r in run.rows("memory.jsonl") if r["stage"] == "train"] == [
        2,
        4,
        6,
        8,
        10,
        12,
    ]
    assert (run.folder / "skipped.csv").read_text().count("3.jpg") == 1


@pytest.mark.slow
def test_the_printed_command_resumes(photos, reference, tmp_path):
    output = python(
        ROOT / "train.py", *settings(photos, "trainer.stop_after=5", "run_dir=a b,c"), status=75
    )
    subprocess.run(shlex.split(output.partition("To resume: ")[2].splitlines()[0]), check=True)
    assert Result(tmp_path / "a b,c", "").weights == reference.weights


def test_a_finished_run_says_so_and_a_longer_length_extends_it(photos, finished):
    before = snapshot(finished)
    assert "has finished" in train(photos, finished).output
    assert snapshot(finished) == before
    run = train(
        photos,
        finished,
        "trainer.epochs=3",
        "loader.batch_size=4",
        "trainer.accumulate_steps=2",
        "data.cache=ram",
        "model.activations=standard",
    )
    assert "schedule is recomputed" in run.output
    assert run.summary["steps"] == 18
    assert [step for split, step, _ in logged(run) if split == "test"] == [18]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("optimizer.lr=0.5", "optimizer.lr was 0.002"),
        ("loader.batch_size=4", "loader.batch_size"),
        ("train/red/new.jpg", "train data changed"),
        ("train/pink/new.jpg", "pink"),
    ],
)
def test_a_change_is_refused_by_name_and_nothing_is_touched(
    photos, finished, tmp_path, change, named
):
    root, before = shutil.copytree(photos, tmp_path / "photos"), snapshot(finished)
    if "=" not in change:
        put_image(root / change)
    assert (
        named
        in train(root, finished, "trainer.epochs=3", *[change] * ("=" in change), status=2).output
    )
    assert snapshot(finished) == before


@pytest.mark.parametrize(
    "damage", [flip_a_bit, lambda path: path.write_bytes(path.read_bytes()[:5000])]
)
@pytest.mark.slow
def test_a_damaged_checkpoint_falls_back_to_the_one_before(photos, reference, tmp_path, damage):
    train(photos, "run", "trainer.stop_after=4", "trainer.checkpoint_every=2", status=75)
    damage(tmp_path / "run/checkpoints/last.pt")
    run = train(photos, "run")
    assert "Falling back to previous.pt, step 2" in run.output
    assert run.weights == reference.weights


@pytest.mark.slow
def test_the_test_scores_the_best_weights_or_none(photos, finished):
    (finished / "summary.json").unlink()  # as if it was killed before its test
    flip_a_bit(finished / "checkpoints/best.pt")
    saved = torch.load(last := finished / "checkpoints/last.pt")
    saved["training"]["progress"]["best_step"] = STEPS
    torch.save(saved, last)
    assert train(photos, finished).summary["test_samples"] == 9

    (finished / "summary.json").unlink()
    saved["training"]["progress"]["best_step"] = 1
    torch.save(saved, last)
    refused = train(photos, finished, status=2)
    assert "best weights" in refused.output and "test_samples" not in refused.summary


@pytest.mark.slow
def test_a_metric_that_is_never_defined_is_refused(photos):
    put_text("undefined.py", """
        from leanloop.recipe.tasks import Classification
        class Task(Classification):
            def metrics(self, totals, samples):
                return super().metrics(totals, samples) | {"accuracy": float("nan")}
    """)  # fmt: skip
    for _ in range(2):
        run = train(photos, "run", "task._target_=undefined.Task", "trainer.max_steps=1", status=2)
        assert "task.metric=loss" in run.output


def test_with_no_whole_checkpoint_nothing_is_overwritten(photos, finished):
    for path in finished.glob("checkpoints/*.pt"):
        flip_a_bit(path)
    before = snapshot(finished)
    assert "new run_dir" in train(photos, finished, status=2).output
    assert snapshot(finished) == before


def test_a_newer_format_is_refused(photos, finished):
    torch.save({"format_version": 99}, finished / "checkpoints/last.pt")
    assert "Upgrade" in train(photos, finished, status=2).output


@pytest.mark.slow
def test_two_live_runs_cannot_share_a_directory(photos):
    first = Job("train", *settings(photos, "trainer.epochs=9999", "run_dir=run"))
    try:
        assert first.wait_for(lambda: "Using" in first.output)
        assert "Another run" in train(photos, "run", status=2).output
    finally:
        first.signal(15)
    assert first.wait() == 75


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_good_checkpoint(photos, tmp_path):
    (tmp_path / "disk").mkdir()
    then_copy = ["sh", "-c", '"$@"; status=$?; cp -r disk/run .; exit $status', "sh"]
    arguments = settings(photos, "trainer.checkpoint_every=1", "run_dir=disk/run")
    prefix = [*on_small_disk(tmp_path / "disk", "4m"), *then_copy]
    output = python("-m", "leanloop", "train", *arguments, prefix=prefix, status=1)
    assert "No space left" in output
    assert "Traceback" not in output
    assert torch.load("run/checkpoints/last.pt")["step"] == 2
    assert train(photos, "run").summary["steps"] == STEPS
