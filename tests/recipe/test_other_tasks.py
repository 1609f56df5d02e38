"""Several labels, numbers and other shapes, from training to export."""

import csv
import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image, ImageOps
from running import LAMPS, exhaustive, leanloop, run_ranks, settings
from sklearn import metrics as reference
from verbs import command, train

from leanloop import load_model

LEARN = ["data.val_fraction=0.25", "trainer.epochs=4", "augment.color_jitter=0"]
slow = pytest.mark.slow


def rows(path, delimiter=","):
    with open(path, newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def scored(lamps, run):
    """evaluate on all images, and the table's and predict's rows for them."""
    checkpoint = f"checkpoint={run.folder}"
    same = command("evaluate", "val", checkpoint).json("evaluation.json")
    assert same[run.summary["metric"]] == pytest.approx(run.summary["best_metric"], 1e-5, 1e-5)
    evaluation = command("evaluate", "all", checkpoint, "evaluate.split=all").json(
        "evaluation.json"
    )
    command("predict", "new", checkpoint, f"data.root={lamps}/images")
    predicted = {row["path"]: row for row in rows("new/predictions.csv")}
    truth = rows(lamps / "lamps.csv", ";")
    return evaluation, truth, [predicted[row["file"]] for row in truth]


@slow
def test_several_labels_are_learned(lamps):
    run = train(lamps, "run", *LAMPS["multilabel"], *LEARN, "task.class_weights=balanced")
    assert run.summary["val_map"] > 0.95 and run.summary["val_macro_f1"] > 0.9
    evaluation, truth, predicted = scored(lamps, run)
    actual = [[name in row["tags"] for name in ("blue", "red")] for row in truth]
    chances = np.array([[float(row[name]) for name in ("blue", "red")] for row in predicted])
    assert evaluation["macro_f1"] == pytest.approx(
        reference.f1_score(actual, chances > 0.5, average="macro")
    )
    assert "Mean average precision" in (run.folder / "report.html").read_text()
    assert (run.folder / "curves.png").exists()
    (labels,) = load_model(run.folder).predict(lamps / "images/0.png")
    assert labels == json.loads(predicted[0]["label"])


@slow
def test_numbers_are_learned_and_come_in_their_own_units(lamps):
    run = train(lamps, "run", *LAMPS["regression"], *LEARN, "task.metric=mae")
    assert run.summary["val_r2"] > 0.8 and run.summary["higher_is_better"] is False
    evaluation, truth, predicted = scored(lamps, run)
    actual, guessed = ([float(row["red"]) for row in each] for each in (truth, predicted))
    red, blue = evaluation["targets"]
    assert red["mae"] == pytest.approx(reference.mean_absolute_error(actual, guessed), rel=1e-3)
    assert (red["samples"], blue["samples"]) == (120, 108)
    assert "largest errors" in (run.folder / "report.html").read_text()
    assert load_model(run.folder).predict(lamps / "images/0.png")[0][0] == pytest.approx(
        guessed[0], rel=1e-4
    )


@slow
def test_an_export_of_a_grey_padded_regression_follows_its_own_description(lamps):
    shape = [
        "data.image_size=[16,28]",
        "data.channels=1",
        "data.label_column=red",
        "data.cache=disk",
    ]
    spawned = ["loader.num_workers=1", "loader.start_method=spawn"]
    run = train(lamps, "run", "task=regression", *shape, *spawned, "trainer.max_steps=4")
    about = command("export", "out", f"checkpoint={run.folder}").json("model.json")
    steps = about["preprocessing"]
    assert "centre it on black" in about["input"] and about["classes"] == ["red"]
    image = ImageOps.pad(
        Image.open(lamps / "images/0.png"), steps["image_size"][::-1], Image.BILINEAR
    )
    pixels = (np.asarray(image.convert("L")) / 255 - steps["mean"]) / steps["std"]
    session = onnxruntime.InferenceSession("out/model.onnx")
    (values,) = session.run(["values"], {"images": pixels[None, None].astype(np.float32)})
    assert values[0] == pytest.approx(
        load_model(run.folder).predict(lamps / "images/0.png"), rel=0.01
    )
    for verb in ("plan", "check"):
        assert (
            "cannot" not in command(verb, verb, *settings(lamps, "task=regression", *shape)).output
        )


@slow
@pytest.mark.parametrize(
    "task",
    [
        exhaustive([*LAMPS["multilabel"], "augment.mixup=0.2"]),
        [*LAMPS["regression"], "task.name=own.MedianError", "task.metric=median_error"],
    ],
)
def test_they_resume_and_score_the_same_on_two_ranks(lamps, task):
    whole = train(lamps, "whole", *task)
    train(lamps, "cut", *task, "trainer.stop_after=17", status=75)
    assert command("train", "cut", "resume=cut").weights == whole.weights

    still = [
        *task,
        f"model.weights={whole.folder}",
        "model.freeze=true",
        "optimizer.lr=1e-30",
        "trainer.max_steps=1",
        "loader.num_workers=0",
    ]
    one, two = (
        train(lamps, "one", *still),
        run_ranks("train", *settings(lamps, *still, "run_dir=run")),
    )
    scores = [{k: v for k, v in run.summary.items() if k.startswith("val_")} for run in (one, two)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)
    assert one.summary["higher_is_better"] == ("val_map" in scores[0])


@slow
@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_they_take_a_dataset(task):
    levels = f"{{_target_:own.Levels,flags:{task == 'multilabel'}}}"
    own = [f"+data.datasets.{split}={levels}" for split in ("train", "val")]
    run = train(
        None, "run", f"task={task}", *own, "model.pretrained=false", "augment.color_jitter=0"
    )
    evaluation = command("evaluate", "out", "checkpoint=run", *own).json("evaluation.json")
    assert evaluation[run.summary["metric"]] == pytest.approx(
        run.summary["best_metric"], 1e-5, 1e-5
    )
    about = torch.load("run/checkpoints/best.pt")["task"]
    assert task == "multilabel" or about["mean"] == [115]


@slow
def test_folds_end_with_their_mean_and_spread(lamps):
    folds = ["data.folds=2", "data.fold=0,1", "data.group_column=patient", "trainer.max_steps=3"]
    folds += ["loader.num_workers=0"]
    said = leanloop("train", "-m", *settings(lamps, *LAMPS["regression"], *folds), "run_dir=cv")
    values = [float(row["metric"]) for row in rows("cv/sweep.csv")]
    assert (
        f"mean {np.mean(values):.4f} and the standard deviation {np.std(values, ddof=1):.4f}"
        in said
    )
    assert float(rows("cv/folds.csv")[0]["mean"]) == pytest.approx(np.mean(values))
    evaluation = command("evaluate", "out", "checkpoint=cv/1").json("evaluation.json")
    assert evaluation["r2"] == pytest.approx(values[1], rel=1e-4)
