"""evaluate, predict and export on runs that were made by a team's own code."""

import csv
import shlex
import shutil
from pathlib import Path

import own
import pytest
import running
import torch
from PIL import Image
from running import put_text
from verbs import command, train

pytestmark = pytest.mark.slow
MODEL = "model._target_=own.Net"
AS_THEY_ARE = "predict.transform=center_crop"


def labels():
    with open("out/predictions.csv", newline="") as file:
        return [(row["label"], float(row["confidence"])) for row in csv.DictReader(file)]


@pytest.fixture(scope="module")
def inverted_run(photos, tmp_path_factory):
    prepare = "{_target_:hydra.utils.get_object,path:own.PREPARE}"
    words = [*own.QUICK, MODEL, "+model.width=6", "optimizer.lr=0.01"]
    words += own.image_folders(photos, transform=prepare)
    return running.command(
        "train", tmp_path_factory.mktemp("run"), *words, "trainer.epochs=6"
    ), words


@pytest.fixture
def inverted(inverted_run):
    """The settings of a finished run in run/, whose Dataset has a transform of its own."""
    run, words = inverted_run
    shutil.copytree(run.folder, "run")
    return words


def test_predict_uses_the_runs_own_preprocessing_or_refuses(inverted, photos):
    words = ["checkpoint=run", f"data.root={photos / 'test'}", MODEL]
    refusal = command("predict", "out", *words, status=2).output
    assert "predict.transform=" in command("evaluate", "out", *words, status=2).output

    model = own.Net(3, 6).eval()
    model.load_state_dict(torch.load("run/checkpoints/best.pt")["model"])
    files = sorted(photos.glob("test/*/*"))
    best = model(torch.stack([own.PREPARE(Image.open(file)) for file in files])).softmax(1).max(1)
    for transform in ("predict.transform=own.PREPARE", shlex.split(refusal.split(" had ")[1])[0]):
        command("predict", "out", *words, transform)
        assert [label for label, _ in labels()] == [file.parent.name for file in files]
        assert [sure for _, sure in labels()] == pytest.approx(best.values.tolist(), abs=1e-4)

    half = "+predict.transform={_target_:torchvision.transforms.PILToTensor}"
    assert "gives uint8" in command("predict", "out", *words, half, status=2).output


def test_evaluate_and_export_state_what_is_true(inverted):
    import onnxruntime

    assert "not trusted" in command("evaluate", "out", "checkpoint=run", MODEL, status=2).output
    for words in (inverted, ["--config-path", "run/.hydra"]):
        scores = command("evaluate", "out", "checkpoint=run", *words).json("evaluation.json")
        assert (scores["samples"], scores["accuracy"]) == (9, 1)

    about = command("export", "exported", "checkpoint=run", MODEL).json("model.json")
    assert about["preprocessing"] == {"shape": [3, 8, 8], "dtype": "float32"}
    assert "crop" not in about["input"] and "mean" not in about["input"]
    model, images = own.Net(3, 6).eval(), torch.randn(5, 3, 8, 8)
    model.load_state_dict(torch.load("run/checkpoints/best.pt")["model"])
    session = onnxruntime.InferenceSession("exported/model.onnx")
    logits = torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
    torch.testing.assert_close(logits, model(images), atol=1e-4, rtol=1e-4)


def test_nothing_that_a_checkpoint_names_is_imported(photos):
    command("train", "run", *own.settings("+model.activation=tanh", form="pil"))
    words = ["checkpoint=run", f"data.root={photos / 'test'}", AS_THEY_ARE]
    advice = command("predict", "out", *words, status=2).output.split(", or ")[-1]
    assert shlex.split(advice) == [MODEL, "++model.options.activation=tanh"]
    command("predict", "out", *words, *shlex.split(advice))

    first = labels()
    assert (
        "tanh"
        in command("predict", "out", *words, MODEL, "+model.activation=relu", status=2).output
    )
    command("predict", "out", *words, MODEL, "+model.activation=tanh", "+model.width=9")
    assert labels() == first

    put_text("trap.py", "open('sprung', 'w')")
    saved, trap = torch.load("run/checkpoints/best.pt"), {"_target_": "trap.Thing"}
    saved["architecture"] |= {"builder": "trap.Thing", "options": {"width": trap}}
    saved["task"]["logits"] = "own"
    names = {"model._target_": "trap.Thing", "task._target_": "trap.Thing"}
    saved["training"]["settings"] |= names | {"data.datasets": {"val": trap}}
    torch.save(saved, "trap.pt")
    for verb in ("predict", "evaluate", "export"):
        for named in ([], [MODEL, "task._target_=own.Shifted"]):
            command(verb, "other", "checkpoint=trap.pt", words[1], *named, status=2)
    assert not Path("sprung").exists()


def test_other_data_is_scored_as_asked_and_spares_the_runs_report(photos):
    words = own.settings(form="pil")
    command("train", "run", *words)
    words.append("checkpoint=run")
    root = f"data.root={photos / 'test'}"
    assert AS_THEY_ARE in command("evaluate", "out", *words, root, status=2).output
    folder = command("evaluate", "out", *words, root, AS_THEY_ARE)
    assert folder.json("evaluation.json")["samples"] == 9
    other = command("evaluate", "out", *words, "+data.datasets.val.length=6")
    assert other.json("evaluation.json")["samples"] == 6
    assert not Path("run/evaluation.json").exists()


def test_a_transforms_tensor_is_resized_as_the_datasets_was(photos):
    to_tensor = "{_target_:torchvision.transforms.ToTensor}"
    words = [*own.QUICK, MODEL, *own.image_folders(photos, transform=to_tensor)]
    command("train", "run", *words, "optimizer.lr=0.01")
    words = ["checkpoint=run", MODEL, f"data.root={photos / 'test'}"]
    command("predict", "out", *words, f"+predict.transform={to_tensor}")
    model = own.Net(3).eval()
    model.load_state_dict(torch.load("run/checkpoints/best.pt")["model"])
    files = sorted(photos.glob("test/*/*"))
    images = torch.stack([own.transforms.ToTensor()(Image.open(file)) for file in files])
    best = model(own.transforms.Resize((8, 8))(images)).softmax(1).amax(1)
    assert [sure for _, sure in labels()] == pytest.approx(best.tolist(), abs=1e-4)


def test_a_model_that_onnx_cannot_hold_is_still_exported():
    put_text("awkward.py", """
        import own, types
        class Named(own.Net):
            def forward(self, x):
                return types.SimpleNamespace(logits=super().forward(x))
        class Branching(own.Net):
            def forward(self, x):
                return super().forward(x if x.sum().tolist() > 0 else x.numpy())
    """)  # fmt: skip
    command("train", "run", *own.settings(model="awkward.Named"))
    command("export", "named", "checkpoint=run", "model._target_=awkward.Named")
    assert Path("named/model.onnx").exists()
    words = ["checkpoint=run", "model._target_=awkward.Branching"]
    assert "ONNX cannot hold" in command("export", "out", *words).output
    assert Path("out/model.safetensors").exists()
    command("export", "out", *words, "export.onnx=true", status=2)


def test_a_task_that_only_changes_the_loss_need_not_be_named(photos):
    run = train(photos, "run", "task.name=own.Focal")
    scores = command("evaluate", "out", "checkpoint=run").json("evaluation.json")
    assert scores["accuracy"] == run.summary["test_accuracy"]
    command("predict", "out", "checkpoint=run", f"data.root={photos / 'test'}")
    assert len(labels()) == 9


def test_a_task_with_logits_of_its_own_is_asked_for_them(photos):
    task = "task._target_=own.Shifted"
    run = train(photos, "run", task, "+task.shift=1", "trainer.epochs=5")
    assert task in command("evaluate", "out", "checkpoint=run", status=2).output
    scores = command("evaluate", "out", "checkpoint=run", task).json("evaluation.json")
    assert scores["accuracy"] == run.summary["test_accuracy"] > 0.6
