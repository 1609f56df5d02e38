"""Other people's files, closed terminals, and a system that runs short of something."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import own
import pytest
import torch
from jobs import Job
from running import (
    EXACT,
    STEPS,
    Result,
    command,
    exhaustive,
    on_small_disk,
    put_image,
    put_text,
    python,
    settings,
    snapshot,
    train,
)

import leanloop
from leanloop import recipe
from leanloop.cli.verbs import compare, run_guarded
from leanloop.run.checkpoints import Checkpoints
from leanloop.store.files import write_bytes, write_text
from leanloop.store.outputs import RECORD, is_foreign, record
from leanloop.vision.images.walk import Folder

OUTPUTS = {
    "train": "config.yaml summary.json metrics.jsonl memory.jsonl skipped.csv",
    "check": "check.json samples.csv contact_sheet.png",
    "evaluate": "evaluation.json confusion.png mistakes.png report.html evaluate_skipped.csv",
    "predict": "predictions.csv logits.npy predict_skipped.csv",
    "export": "model.json model.safetensors",
    "plan": "plan.json",
    "compare": "compare.csv compare.png trial_1.log",
}


def arguments(verb, photos, reference):
    if verb in ("train", "check", "plan"):
        return settings(photos)
    if verb == "compare":
        return settings(photos, "compare.steps=1", "seed=0,1")
    trained = [f"checkpoint={reference.folder / 'checkpoints/best.pt'}", "export.onnx=false"]
    return [*trained, f"data.root={photos / 'train'}", "evaluate.split=all", "predict.save=logits"]


def run_here(verb, folder, *words):
    words = [*words, *EXACT, "loader.num_workers=0", f"run_dir={folder}"]
    if verb == "train":
        return leanloop.train(leanloop.load_config(*words))
    if verb == "compare":
        return compare.main(words, recipe.__name__)
    return run_guarded(verb, leanloop.load_config(*words), recipe)


@pytest.mark.slow
@pytest.mark.parametrize("verb", OUTPUTS)
def test_no_verb_replaces_someone_elses_file(verb, photos, reference, tmp_path):
    for number, name in enumerate(OUTPUTS[verb].split()):
        (folder := tmp_path / str(number)).mkdir()
        (folder / name).write_text('{"mine": 1}')
        with pytest.raises(ValueError, match=f"holds {name},"):
            run_here(verb, folder, *arguments(verb, photos, reference))
        (folder / ".lock").unlink(missing_ok=True)
        assert snapshot(folder) == {folder / name: b'{"mine": 1}'}


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["check", "evaluate", "export", "plan", exhaustive("compare")])
def test_every_verb_replaces_its_own_files(verb, photos, reference):
    for _ in range(2):
        result = command(verb, "out", *arguments(verb, photos, reference))
    assert all((result.folder / name).exists() for name in OUTPUTS[verb].split())


@pytest.mark.slow
def test_predict_replaces_only_its_own_files_and_only_as_it_wrote_them(photos, reference):
    words, out = arguments("predict", photos, reference), Path("out")
    for _ in range(2):
        run_here("predict", out, *words)
    for name in OUTPUTS["predict"].split():
        written = (out / name).read_bytes()
        (out / name).write_bytes(written + b"mine.jpg,red,1\n")
        before = snapshot(out)
        with pytest.raises(ValueError, match=f"holds {name},"):
            run_here("predict", out, *words)
        assert snapshot(out) == before
        (out / name).write_bytes(written)

    (out / "embeddings.npy").write_text("mine")
    run_here("predict", out, *words, "predict.save=none", f"data.root={photos / 'val'}")
    assert [path.name for path in out.glob("*.npy")] == ["embeddings.npy"]


@pytest.mark.parametrize("name", ["best.pt", "previous.pt", "last.pt"])
@pytest.mark.parametrize("is_resumed", [True, False])
def test_someone_elses_checkpoint_is_moved_aside(name, is_resumed, tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for step in range(3):
        checkpoints.save({"format_version": 2, "step": step}, is_best=True)
    torch.save({"format_version": 2, "step": 2, "note": "mine"}, checkpoints.folder / name)
    mine = (checkpoints.folder / name).read_bytes()
    checkpoints = Checkpoints(tmp_path) if is_resumed else checkpoints
    for step in range(3, 6):
        checkpoints.save({"format_version": 2, "step": step}, is_best=True)
    assert {path.name: path.read_bytes() for path in tmp_path.rglob("*.bak")} == {
        f"{name}.1.bak": mine
    }
    assert [torch.load(path)["step"] for path in checkpoints.existing()] == [5, 4, 5]


def test_a_file_is_ours_on_either_side_of_its_rename_and_after_a_torn_record(tmp_path):
    write_text(path := tmp_path / "a b.csv", "old")
    with (tmp_path / RECORD).open("a") as file:
        file.write("\n12ab")
    (draft := tmp_path / "draft").write_text("new")
    record(path, draft)
    assert not is_foreign(path)
    draft.replace(path)
    assert not is_foreign(path)
    path.write_text("mine")
    with pytest.raises(ValueError, match="did not write"):
        write_text(path, "newer")
    assert path.read_text() == "mine"


@pytest.mark.slow
def test_a_copy_of_a_runs_config_is_kept_and_so_is_someone_elses_hydra_folder(photos, reference):
    shutil.copy(reference.folder / "config.yaml", ".")
    assert "holds config.yaml," in train(photos, ".", status=2).output
    os.remove("config.yaml")
    put_text(".hydra/overrides.yaml", "- mine")
    put_text("train.log", "$ mine")
    assert train(photos, ".", "trainer.max_steps=1").summary["steps"] == 1
    assert snapshot(Path(".hydra")) == {Path(".hydra/overrides.yaml"): b"- mine"}
    assert Path("train.log").read_text() == "$ mine"


@pytest.mark.slow
def test_a_run_resumes_with_an_edited_config_and_keeps_a_copy(reference):
    run = shutil.copytree(reference.folder, Path("run"))
    edited = (run / "config.yaml").read_text().replace("max_steps: null", "max_steps: 13 # mine")
    (run / "config.yaml").write_text(edited)
    assert command("train", run, "resume=run").summary["steps"] == 13
    assert {path.name: path.read_text() for path in run.glob("*.bak")} == {
        "config.yaml.1.bak": edited
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "moment", [RECORD, *map(exhaustive, ("metrics.jsonl", "skipped.csv")), "checkpoints/last.pt"]
)
def test_a_killed_run_still_knows_its_files(photos, reference, moment):
    job = Job("train", *settings(photos, "run_dir=run"))
    assert job.wait_for(Path("run", moment).exists)
    job.signal(signal.SIGKILL, group=True)
    job.wait()
    run = train(photos, "run")
    assert run.weights == reference.weights
    assert not list(run.folder.rglob("*.bak")) and "alone" not in run.output


@pytest.mark.slow
def test_watch_and_train_keep_each_others_logs(photos, reference):
    watch = ["-m", "leanloop", "watch", "trainer.report=false"]
    run = shutil.copytree(reference.folder, Path("run"))
    assert "a training run" in python(*watch, f"run_dir={run}", "--", "true", status=2)
    for _ in range(2):
        python(*watch, "run_dir=watched", "--", "true")
    assert "leanloop watch" in train(photos, "watched", status=2).output


def test_only_recorded_pictures_are_left_out_of_the_data(tmp_path):
    for folder in ("ours", "theirs"):
        put_image(tmp_path / folder / "a.png")
        put_text(tmp_path / folder / "evaluation.json", "{}")
    write_bytes(tmp_path / "ours/confusion.png", (tmp_path / "ours/a.png").read_bytes())
    put_image(tmp_path / "theirs/confusion.png")
    assert list(Folder(tmp_path).images()) == ["ours/a.png", "theirs/a.png", "theirs/confusion.png"]


@pytest.mark.slow
def test_someone_elses_report_is_kept_and_the_run_still_finishes(photos, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    run = train(photos, tmp_path, "trainer.report=true", "trainer.max_steps=1")
    assert "No report was written" in run.output
    command("report", tmp_path, status=2)
    assert (tmp_path / "report.html").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize(
    "content", ['{"status": "finished"}', *map(exhaustive, ("[1]", "5", '{"sta'))]
)
def test_a_malformed_summary_stops_neither_the_report_nor_the_run(
    photos, reference, tmp_path, content
):
    run = shutil.copytree(reference.folder, tmp_path / "run")
    (run / "summary.json").write_text(content)
    assert "malformed" in command("report", run).output
    assert train(photos, run, "trainer.max_steps=13").summary["steps"] == 13


@pytest.mark.slow
def test_a_run_directory_that_is_moved_gets_a_short_message(photos):
    endless = ["trainer.epochs=9999", "trainer.report=true", "run_dir=run"]
    job = Job("train", *settings(photos, *endless))
    assert job.wait_for(Path("run/checkpoints/last.pt").exists)
    os.rename("run", "moved")
    assert job.wait() == 1
    assert "was moved" in job.output
    assert "Traceback" not in job.output, job.output
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("trainer.max_steps=2", "trainer.max_steps"),
        ("trainer.epochs=50 trainer.patience=1", "trainer.patience"),
    ],
)
def test_a_finished_run_names_what_ended_it(overrides, named):
    words = own.settings(*overrides.split())
    command("train", "run", *words)
    assert f"raise {named}." in command("train", "run", *words).output


@pytest.mark.slow
def test_a_run_under_nohup_ignores_a_hangup_and_a_closed_pipe(photos, monkeypatch):
    monkeypatch.setenv("STEP_SECONDS", "0.2")
    words = settings(photos, "task.name=plants.Slow", "run_dir=run")
    with subprocess.Popen(
        ["nohup", sys.executable, "-m", "leanloop", "train", *words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as job:
        next(line for line in job.stdout if b"Using" in line)
        job.stdout.close()
        time.sleep(0.5)
        job.send_signal(signal.SIGHUP)
        assert job.wait(120) == 0
    assert Result(Path("run"), "").summary["steps"] == STEPS


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["predict", *map(exhaustive, ("check", "evaluate", "export"))])
def test_a_full_disk_gets_a_short_message_in_any_verb(verb, photos, reference, tmp_path):
    (tmp_path / "disk").mkdir()
    words = [*arguments(verb, photos, reference), "run_dir=disk"]
    prefix = on_small_disk(tmp_path / "disk", "4k")
    output = python("-m", "leanloop", verb, *words, prefix=prefix, status=1)
    assert "No space left" in output
    assert "Traceback" not in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "greed"),
    [
        (24, "loader.num_workers=16"),
        exhaustive(64, "loader.num_workers=16"),
        (40, "loader.prefetch_factor=64 trainer.max_steps=99 trainer.eval_every=99"),
    ],
)
def test_too_few_file_descriptors_get_a_short_message(photos, limit, greed):
    words = settings(photos, *greed.split(), "run_dir=run")
    prefix = ["sh", "-c", f'ulimit -n {limit} && exec "$@"', "sh"]
    output = python("-m", "leanloop", "train", *words, prefix=prefix, status=1)
    assert "ulimit -n" in output
    assert "Traceback" not in output
