"""leanloop evaluate: how good a checkpoint is, class by class, and where it goes wrong."""

import heapq
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tabulate import tabulate

from leanloop.console import log, plain
from leanloop.data.folder import ImageFiles
from leanloop.data.index import list_files, take_census
from leanloop.data.layout import check_known
from leanloop.data.loader import open_data
from leanloop.data.packed import PackedList
from leanloop.data.source import Source
from leanloop.errors import UserError
from leanloop.files import write_json
from leanloop.overrides import load_config
from leanloop.tools.pictures import figure, png, sheet, short
from leanloop.tools.report import write_report
from leanloop.tools.trained import Trained, load_trained
from leanloop.training.run_dir import choose_run_dir

MISTAKES_SHOWN = 16
Counts = NDArray[np.int64]


def main(overrides: list[str]) -> None:
    trained = load_trained(load_config(*overrides))
    trained.require_classifier("evaluate")
    cfg, classes = trained.cfg, trained.classes
    is_folder = cfg.data.root or trained.saved["training"]["settings"]["data.source"] == "folder"
    split, source = _folder(trained) if is_folder else _generated(trained)
    out = choose_run_dir(cfg.run_dir, "evaluate")

    confusion = np.zeros((len(classes), len(classes)), np.int64)
    worst: list[tuple[float, int, int, int, Any]] = []
    seeded_as = "val" if split == "val" else "test"
    for batch, logits in trained.logits(source, out / "evaluate_skipped.csv", seeded_as):
        images, labels = batch.data
        confidences, guesses = logits.softmax(1).max(1)
        np.add.at(confusion, (labels.numpy(), guesses.numpy()), 1)
        for n in (guesses != labels).nonzero().flatten().tolist():
            # A clone, since a view would keep its whole batch alive.
            mistake = float(confidences[n]), batch.indices[n], int(labels[n]), int(guesses[n])
            worst = heapq.nlargest(MISTAKES_SHOWN, [*worst, (*mistake, images[n].clone())])
    if not confusion.any():
        raise UserError("None of the images can be read. Run leanloop check on the folder.")

    result = {"checkpoint": str(trained.path), "step": trained.saved["step"]}
    result |= {"data": cfg.data.root, "split": split}
    result |= scores(confusion, classes) | {"skipped": len(source) - int(confusion.sum())}
    mistakes = [
        {
            "path": source.index[index][0] if isinstance(source, ImageFiles) else f"sample {index}",
            "label": classes[label],
            "predicted": classes[guess],
            "confidence": confidence,
        }
        for confidence, index, label, guess, _ in worst
    ]
    tiles = [
        (image, f"{short(classes[label])}\nas {short(classes[guess], 13)}, {confidence:.0%}")
        for confidence, _, label, guess, image in worst
        if image.dtype == torch.uint8 and image.shape[-1] == 3
    ]
    pictures = {"confusion.png": _plot(confusion, classes), "mistakes.png": sheet(tiles)}
    _write(out, result | {"mistakes": mistakes}, pictures)
    if (run := trained.path.parents[1]) != out and (run / "memory.jsonl").exists():
        with suppress(OSError):  # someone else's run, or a read-only one
            _write(run, result | {"mistakes": mistakes}, pictures)
    _print(result)


def scores(confusion: Counts, classes: list[str]) -> dict[str, Any]:
    """`confusion` has a row for each true class. A ratio without a denominator is None."""
    right, actual, guessed = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    samples = int(actual.sum())
    return {
        "samples": samples,
        "accuracy": int(right.sum()) / samples,
        "accuracy_interval": wilson_interval(int(right.sum()), samples),
        "balanced_accuracy": float((right[actual > 0] / actual[actual > 0]).mean()),
        "classes": [
            {
                "class": name,
                "samples": int(actual[n]),
                "precision": float(right[n] / guessed[n]) if guessed[n] else None,
                "recall": float(right[n] / actual[n]) if actual[n] else None,
            }
            for n, name in enumerate(classes)
        ],
        "confusion": confusion.tolist(),
    }


def wilson_interval(right: int, total: int, z: float = 1.959964) -> list[float]:
    """95%. Unlike the normal approximation, it is sound near 100% and for few samples."""
    centre = right + z**2 / 2
    spread = z * math.sqrt(right * (total - right) / total + z**2 / 4)
    return [max(0, (centre - spread) / (total + z**2)), min(1, (centre + spread) / (total + z**2))]


def _folder(trained: Trained) -> tuple[str, Source]:
    data, training = trained.cfg.data, trained.saved["training"]
    if data.root in (None, trained.saved["data"]["root"]):
        data.root, data.labels = (
            trained.saved["data"]["root"],
            data.labels or trained.saved["data"]["labels"],
        )
        if data.root and not Path(data.root).exists():
            raise UserError(f"The run's data is no longer at {data.root}. Name it with data.root.")
    data.val_fraction = training["settings"]["data.val_fraction"]
    data.split_seed = training["settings"]["data.split_seed"]
    listing = list_files(data)

    split: str = trained.cfg.evaluate.split
    if split == "auto":
        is_own = data.root == trained.saved["data"]["root"]
        with suppress(UserError):  # a moved copy; a folder need not be trainable to be scored
            is_own |= training["fingerprints"]["train"].endswith(
                take_census(listing).fingerprints["train"]
            )
        split = (
            "test"
            if "test" in listing.given_splits
            else "val"
            if is_own or "val" in listing.given_splits
            else "all"
        )
    files = PackedList(file for file, _ in listing.entries() if split in ("all", file.split))
    if not files:
        raise UserError(f"{listing.root} has no {split} images. Change evaluate.split.")
    check_known(
        {file.label for file in files}, trained.classes, str(listing.root), "the checkpoint"
    )
    numbers = {name: number for number, name in enumerate(trained.classes)}
    return split, trained.files(listing.base, PackedList((f.path, numbers[f.label]) for f in files))


def _generated(trained: Trained) -> tuple[str, Source]:
    cfg, settings = trained.cfg, trained.saved["training"]["settings"]
    if settings["data.source"] == "stream":
        cfg.data.source = "stream"
    # Code is named on the command line, never taken from the file.
    if needed := [
        k for k in ("source", "function") if getattr(cfg.data, k) != settings[f"data.{k}"]
    ]:
        overrides = " ".join(f"data.{key}={settings[f'data.{key}']}" for key in needed)
        raise UserError(
            f"This run's samples come from your own code. Add {overrides}, or data.root."
        )
    cfg.seed = settings["seed"]
    names = ("num_classes", "train_samples", "val_samples", "options")
    cfg.data = cfg.data.model_copy(update={name: settings[f"data.{name}"] for name in names})
    splits = open_data(cfg).splits
    split = (
        cfg.evaluate.split
        if cfg.evaluate.split != "auto"
        else "test"
        if "test" in splits
        else "val"
    )
    if split not in splits:
        raise UserError(
            f"There is no {split} split. Set evaluate.split to one of {', '.join(splits)}."
        )
    return split, splits[split]


def _plot(confusion: Counts, classes: list[str]) -> bytes:
    side = min(10, 2.5 + 0.35 * len(classes))
    drawing = figure(side + 0.5, side)
    axes = drawing.add_subplot(xlabel="predicted", ylabel="true")
    shares = confusion / confusion.sum(1, keepdims=True).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    if len(classes) <= 30:
        names = [short(name) for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
        axes.set_yticks(range(len(names)), names)
        for row, column in np.argwhere(confusion):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, confusion[row, column], ha="center", va="center", color=colour)
    return png(drawing)


def _write(folder: Path, result: dict[str, Any], pictures: dict[str, bytes]) -> None:
    write_json(folder / "evaluation.json", result)
    for name, content in pictures.items():
        (folder / name).write_bytes(content)
    write_report(folder)


def _print(result: dict[str, Any]) -> None:
    rows = [row | {"class": plain(row["class"])} for row in result["classes"]]
    log.info(tabulate(rows, "keys", floatfmt=".3f", missingval="-", disable_numparse=[0]))
    low, high = result["accuracy_interval"]
    log.info(
        f"\nAccuracy {result['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}), balanced "
        f"{result['balanced_accuracy']:.1%}, on {result['samples']:,} images "
        f"(evaluate.split={result['split']}); {result['skipped']:,} unreadable left out."
    )
