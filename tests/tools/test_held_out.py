"""No score counts a training image, and no run goes on with other files."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from running import SMALL, put_image
from verbs import command, train

import leanloop
from leanloop.cli.verbs import trained
from leanloop.parts import hardware
from leanloop.vision.images import twins


@pytest.fixture
def mixed(photos, tmp_path):
    """All of the run's images under other names and without splits, and one new one."""
    for n, file in enumerate(sorted(photos.glob("*/*/*.jpg"))):
        (tmp_path / "mixed" / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, tmp_path / "mixed" / file.parent.name / f"copy_{n}.jpg")
    put_image(tmp_path / "mixed/red/new.jpg", seed=5000)
    return tmp_path / "mixed"


def test_evaluate_leaves_out_what_the_run_trained_on(reference, mixed):
    arguments = f"checkpoint={reference.folder}", f"data.root={mixed}", "loader.num_workers=0"
    result = command("evaluate", "unseen", *arguments)
    assert result.json("evaluation.json")["samples"] == 15 + 9 + 1
    assert "45 images that the run trained on" in result.output
    result = command("evaluate", "all", *arguments, "evaluate.split=all")
    assert result.json("evaluation.json")["samples"] == 44 + 15 + 9 + 1


def test_evaluate_refuses_a_folder_of_training_images(reference, photos):
    arguments = f"checkpoint={reference.folder}", f"data.root={photos / 'train'}"
    assert "evaluate.split=all" in command("evaluate", "out", *arguments, status=2).output


def test_evaluate_asks_if_it_cannot_know_every_training_image(photos, mixed, monkeypatch):
    monkeypatch.setattr(twins, "MOST_MARKED", 10)
    settings = f"data.root={photos}", "trainer.max_steps=1", "loader.num_workers=0", "run_dir=run"
    leanloop.train(leanloop.load_config(*SMALL, *settings))
    result = command("evaluate", "out", "checkpoint=run", f"data.root={mixed}", status=2)
    assert "that the run trained on" in result.output


def test_a_run_does_not_resume_on_other_files_of_the_same_size(photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "photos")
    train(root, "run", "trainer.stop_after=1", status=75)
    file = root / "train/blue/0.jpg"
    file.write_bytes(file.read_bytes()[:-10] + bytes(8) + b"\xff\xd9")
    assert "other samples than before" in train(root, "run", status=2).output
    train(photos, "run", "trainer.stop_after=2", status=75)


@pytest.mark.parametrize(
    ("run", "device", "used"),
    [("fp32", "bf16", "fp32"), ("bf16", "bf16", "bf16"), ("fp16", "fp32", "fp32")],
)
def test_a_model_is_used_in_the_precision_of_its_run(reference, monkeypatch, run, device, used):
    for module in (hardware, trained):
        monkeypatch.setattr(module, "best_precision", lambda _: device)
    saved = torch.load(reference.folder / "checkpoints/best.pt", weights_only=True)
    torch.save(saved | {"precision": run}, "run.pt")
    loaded, seen = leanloop.load_model("run.pt"), []
    loaded.model.classifier.register_forward_hook(lambda *args: seen.append(args[-1].dtype))
    loaded.predict(put_image(Path("one.jpg")))
    assert seen == [hardware.DTYPES[used]]


def test_predict_asks_about_dark_scans_unless_the_run_knows_their_range(reference):
    rng = np.random.default_rng(0)
    for path, most in [
        ("dark/1.png", 4095),
        *((f"scans/{n % 2}/{n}.png", 65535) for n in range(8)),
    ]:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, most, (16, 16), np.uint16)).save(path)
    result = command("predict", "a", f"checkpoint={reference.folder}", "data.root=dark", status=2)
    assert "data.value_range=[0,4095]" in result.output
    train("scans", "run", "trainer.max_steps=1")
    assert "Labelled 1 images" in command("predict", "b", "checkpoint=run", "data.root=dark").output


def test_training_images_are_known_without_marks_and_from_an_image_folder(reference, photos, mixed):
    saved = torch.load(reference.folder / "checkpoints/best.pt", weights_only=True)
    torch.save(saved | {"trained_on": None}, "unmarked.pt")
    dataset = f"{{_target_:torchvision.datasets.ImageFolder,root:{photos}/val}}"
    settings = *SMALL, "trainer.max_steps=1", "loader.num_workers=0", "run_dir=run"
    leanloop.train(leanloop.load_config(*settings, f"+data.datasets.train={dataset}"))
    for checkpoint, unseen in (("unmarked.pt", 15 + 9 + 1), ("run", 44 + 9 + 1)):
        arguments = f"checkpoint={checkpoint}", f"data.root={mixed}", "loader.num_workers=0"
        result = command("evaluate", f"out{unseen}", *arguments)
        assert result.json("evaluation.json")["samples"] == unseen
