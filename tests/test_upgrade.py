"""Runs that an earlier release stored."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from running import ROOT, command, put_image, put_text, train

from leanloop import load_config
from leanloop.store.upgrade import upgrade
from leanloop.vision.images.walk import Folder


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/stored/v1", tmp_path / "run")


def make_earliest(run):
    """Leave the run's checkpoints with only the settings that the first release had."""
    first = torch.load(ROOT / "tests/stored/v1/checkpoints/last.pt")
    for path in Path(run).glob("checkpoints/*.pt"):
        saved = torch.load(path)
        training = saved["training"]
        training["settings"] = {k: training["settings"][k] for k in first["training"]["settings"]}
        saved["data"] = {key: saved["data"][key] for key in first["data"]}
        torch.save(saved | {"format_version": 1}, path)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_stored_run_opens_whole(version, tmp_path):
    stored = shutil.copytree(ROOT / "tests/stored" / version, tmp_path / "run")
    command("report", stored)
    assert "densenet_small" in (stored / "report.html").read_text()
    scores = command("evaluate", "scores", f"checkpoint={stored}").json("evaluation.json")
    assert scores["samples"] == 16
    run = command("train", stored, f"resume={stored}")
    assert "Resuming at step 3 of 4" in run.output
    assert [row["step"] for row in run.rows("metrics.jsonl") if row["split"] == "val"] == [2, 4]
    assert not list(stored.rglob("*.bak"))


def test_a_format_1_value_that_is_now_concealed_gets_a_digest(stored):
    saved = torch.load(stored / "checkpoints/last.pt")
    saved["training"]["settings"]["model.options"] = {"key": "s3cr3tVALUE", "password": "ab"}
    assert [*upgrade(saved)["training"]["secrets"]["digests"]] == ["model.options.key"]


def test_a_format_1_config_has_no_interpolations(stored):
    config = yaml.safe_load((stored / "config.yaml").read_text()) | {"note": "${oc.env:HOME}"}
    (stored / "config.yaml").write_text(yaml.safe_dump(config))
    assert load_config(f"resume={stored}").note == "${oc.env:HOME}"


def test_the_pictures_of_a_format_1_check_are_no_data(tmp_path):
    put_text("outputs/check.json", '{"trainable": true}')
    for name in ("outputs/contact_sheet.png", "cats/contact_sheet.png"):
        put_image(tmp_path / name)
    assert list(Folder(tmp_path).images()) == ["cats/contact_sheet.png"]


@pytest.mark.slow
def test_a_run_from_before_its_preset_was_retuned_resumes_with_the_same_command(photos):
    words = ["experiment=scratch", f"data.root={photos}", "model=densenet_small"]
    words += ["data.image_size=16", "trainer.max_steps=4", "trainer.report=false"]
    former = ["augment.policy=trivial", "augment.mixup=0.2"]
    command("train", "same", *words, *former, "trainer.stop_after=2", status=75)
    make_earliest("same")
    shutil.copytree("same", "named")
    assert "mixup was 0.2" in command("train", "same", *words, "augment.mixup=0", status=2).output
    named = command("train", "named", *words, *former)
    assert command("train", "same", *words).weights == named.weights


@pytest.mark.slow
def test_a_run_of_the_first_reader_still_passes_over_a_table(tmp_path):
    for n in range(40):
        put_image(tmp_path / f"d/day{n % 2}/{n}.png", seed=n)
    put_text("d/labels.csv", "file,label\n" + "".join(f"{n}.png,{n % 3}x\n" for n in range(40)))
    train("d", "run", "data.labels=false", "trainer.stop_after=2", status=75)
    make_earliest("run")
    assert train("d", "run").summary["status"] == "finished"
    assert torch.load("run/checkpoints/last.pt")["classes"] == ["day0", "day1"]
