"""evaluate, predict and export, which all start from a checkpoint."""

import csv
import hashlib
import os
import shutil
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import running
import torch
from PIL import Image
from running import COLOURS, put_image, snapshot
from safetensors.torch import load_file
from torchvision import transforms
from torchvision.models import DenseNet
from verbs import command

from leanloop import load_model
from leanloop.cli.verbs import export
from leanloop.cli.verbs.scoring.classification import scores, wilson_interval


@pytest.fixture
def checkpoint(reference, tmp_path):
    return f"checkpoint={shutil.copy(reference.folder / 'checkpoints/best.pt', tmp_path)}"


def predictions(result):
    with (result.folder / "predictions.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_scores():
    result = scores(Counter({(0, 0): 8, (0, 1): 2, (1, 0): 1, (1, 1): 1}), ["a", "b", "c"])
    assert result["confusion"] == [[8, 2, 0], [1, 1, 0], [0, 0, 0]]
    assert (result["accuracy"], result["balanced_accuracy"]) == (0.75, pytest.approx(0.65))
    assert [(row["precision"], row["recall"]) for row in result["classes"]] == [
        (8 / 9, 0.8),
        (1 / 3, 0.5),
        (None, None),
    ]
    assert wilson_interval(81, 263) == pytest.approx([0.2553, 0.3662], abs=1e-4)


def test_scoring_many_classes_takes_memory_in_proportion():
    tracemalloc.start()
    result = scores(Counter({(9999, 9999): 3, (9999, 5): 1}), list(map(str, range(10_000))))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * 10_000
    assert (result["accuracy"], result["confusion"]) == (0.75, None)
    assert result["confusion_counts"] == [[9999, 5, 1], [9999, 9999, 3]]


def test_evaluate_agrees_with_training_and_joins_its_report(reference, tmp_path):
    run = shutil.copytree(reference.folder, tmp_path / "run")
    before = {
        path: content
        for path, content in snapshot(run).items()
        if path.name not in ("report.html", ".written")
    }
    result = command("evaluate", "out", "checkpoint=run").json("evaluation.json")
    assert (result["split"], result["accuracy"]) == ("test", reference.summary["test_accuracy"])
    assert "Confusion matrix" in (run / "report.html").read_text()
    assert before.items() <= snapshot(run).items()

    before = snapshot(run)
    put_image(tmp_path / "other/red/1.jpg")
    command("evaluate", "out", "checkpoint=run", "data.root=other")
    assert snapshot(run) == before


def test_evaluate_matches_another_folders_classes_by_name(checkpoint, tmp_path):
    for name, colour in (("red/1.jpg", "red"), ("red/2.jpg", "red"), ("green/<b>.jpg", "red")):
        put_image(tmp_path / "new" / name, COLOURS[colour])
    (tmp_path / "new/red/3.jpg").touch()
    result = command("evaluate", "out", checkpoint, "data.root=new").json("evaluation.json")
    assert (result["confusion"], result["skipped"]) == ([[0, 0, 0], [0, 0, 1], [0, 0, 2]], 1)
    assert "green/&lt;b&gt;.jpg" in (tmp_path / "out/report.html").read_text()
    put_image(tmp_path / "new/pink/1.jpg")
    assert "pink" in command("evaluate", "out", checkpoint, "data.root=new", status=2).output


def test_predict_saves_the_same_rows_in_memory_and_in_a_file(checkpoint, photos):
    common = [checkpoint, f"data.root={photos / 'train'}", "predict.save=logits"]
    held = command("predict", "held", *common)
    mapped = running.command(
        "predict", "mapped", *common, "memory.limit=2MiB", "memory.preallocate=none"
    )
    assert "mapped file" in mapped.output
    logits, rows = np.load("held/logits.npy"), predictions(held)
    assert np.array_equal(logits, np.load("mapped/logits.npy"))
    assert [list(COLOURS)[n] for n in logits.argmax(1)] == [row["label"] for row in rows]
    assert len(rows) == 44  # one file is broken


@pytest.mark.parametrize(("path", "last"), [("val/red/0.jpg", "0.jpg"), ("train", "red/9.jpg")])
def test_each_embedding_belongs_to_its_row(checkpoint, photos, path, last):
    words = [checkpoint, f"data.root={photos}/{path}", "predict.save=embeddings"]
    rows, weights = predictions(command("predict", "out", *words)), torch.load("best.pt")["model"]
    embeddings = torch.from_numpy(np.load("out/embeddings.npy"))
    logits = embeddings @ weights["classifier.weight"].T + weights["classifier.bias"]
    assert (rows[-1]["path"], rows[-1]["label"]) == (last, "red")
    confidences = [float(row["confidence"]) for row in rows]
    assert confidences == pytest.approx(logits.softmax(1).amax(1).tolist(), abs=1e-5)


def test_bf16_gives_the_same_logits_to_its_rounding(checkpoint, photos):
    words = [checkpoint, f"data.root={photos / 'val'}", "predict.save=logits"]
    for precision in ("fp32", "bf16"):
        command("predict", precision, *words, f"trainer.precision={precision}")
    exact, rounded = np.load("fp32/logits.npy"), np.load("bf16/logits.npy")
    assert 0 < np.abs(rounded - exact).max() < 0.05 * np.abs(exact).max()


def test_a_checkpoint_cannot_name_code_to_run(checkpoint, photos):
    saved = torch.load("best.pt")
    saved["architecture"]["builder"] = "os.system"
    torch.save(saved, "best.pt")
    assert (
        "model.builder"
        in command("predict", "out", checkpoint, f"data.root={photos}", status=2).output
    )


def test_an_export_keeps_someone_elses_onnx_and_is_as_readable_as_any_file(checkpoint, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "model.onnx").write_text("mine")
    assert "left as it was" in command("export", out, checkpoint, "export.onnx=false").output
    assert "model.onnx" in command("export", out, checkpoint, "export.onnx=true", status=2).output
    assert (out / "model.onnx").read_text() == "mine"
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1


@pytest.mark.parametrize("onnx", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_exports_give_the_same_logits_without_leanloop(checkpoint, tmp_path, onnx):
    root = tmp_path / "large"  # enough for libjpeg to offer a reduced size
    for seed, colour in enumerate([*COLOURS.values()] * 3):
        put_image(root / f"{seed}.jpg", colour, seed, size=(300 + seed, 411))
    about = command("export", "out", checkpoint, f"export.onnx={onnx}").json("model.json")
    words = [checkpoint, f"data.root={root}", "predict.save=logits", "trainer.precision=fp32"]
    rows = predictions(command("predict", "out", *words))
    steps = about["preprocessing"]
    crop = [transforms.Resize(steps["resize"]), transforms.CenterCrop(steps["image_size"])]
    prepare = transforms.Compose(
        [*crop, transforms.ToTensor(), transforms.Normalize(steps["mean"], steps["std"])]
    )
    images = torch.stack([prepare(Image.open(root / row["path"])) for row in rows])
    model = DenseNet(**about["architecture"]["arguments"], num_classes=len(about["classes"])).eval()
    model.load_state_dict(load_file("out/model.safetensors"))
    logits = model(images).detach().numpy()
    np.testing.assert_allclose(logits, np.load("out/logits.npy"), atol=1e-4)
    loaded = load_model("best.pt").predict_proba(root / row["path"] for row in rows)
    torch.testing.assert_close(loaded, torch.from_numpy(logits).softmax(1), atol=1e-5, rtol=0)
    if onnx:
        assert (
            about["onnx_sha256"] == hashlib.sha256(Path("out/model.onnx").read_bytes()).hexdigest()
        )
        session = pytest.importorskip("onnxruntime").InferenceSession("out/model.onnx")
        for size in (1, 9):
            (answer,) = session.run(None, {"images": images[:size].numpy()})
            np.testing.assert_allclose(answer, logits[:size], atol=1e-4)
        command("export", "out", checkpoint, "export.onnx=false")
        assert not Path("out/model.onnx").exists()  # it might no longer match the weights


@pytest.mark.slow
def test_a_large_models_onnx_weights_go_into_a_file_of_their_own(checkpoint, monkeypatch):
    monkeypatch.setattr(export, "MOST_INLINE_BYTES", 0)
    (data := Path("out/model.onnx.data")).parent.mkdir()
    data.write_text("mine")
    assert data.name in command("export", "out", checkpoint, status=2).output
    data.unlink()
    about = command("export", "out", checkpoint).json("model.json")
    for key, file in (("onnx_sha256", data.with_suffix("")), ("onnx_data_sha256", data)):
        assert about[key] == hashlib.sha256(file.read_bytes()).hexdigest()
    session = pytest.importorskip("onnxruntime").InferenceSession("out/model.onnx")
    images = torch.rand(3, *session.get_inputs()[0].shape[1:])
    model = DenseNet(**about["architecture"]["arguments"], num_classes=len(about["classes"])).eval()
    model.load_state_dict(load_file("out/model.safetensors"))
    (answer,) = session.run(None, {"images": images.numpy()})
    np.testing.assert_allclose(answer, model(images).detach().numpy(), atol=1e-4)
    command("export", "out", checkpoint, "export.onnx=false")
    assert sorted(os.listdir("out")) == [".written", "model.json", "model.safetensors"]


def test_an_export_copies_only_the_weights_that_are_tied(monkeypatch):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    model[1].weight = model[0].weight
    save_file, copied = export.save_file, []

    def noting(weights, *arguments, **options):
        state = model.state_dict()
        copied.extend(name for name in state if state[name].data_ptr() != weights[name].data_ptr())
        save_file(weights, *arguments, **options)

    monkeypatch.setattr(export, "save_file", noting)
    export._write_weights(model, Path("model.safetensors"))
    assert copied == ["1.weight"]
    torch.testing.assert_close(load_file("model.safetensors"), model.state_dict())
