"""leanloop evaluate: how good a checkpoint is, class by class, and where it goes wrong."""

import heapq
import math
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from tabulate import tabulate

from leanloop.console import log, plain
from leanloop.data.source import Source
from leanloop.errors import UserError
from leanloop.files import write_json
from leanloop.images.folder import ImageFiles
from leanloop.overrides import load_config
from leanloop.run.run_dir import choose_run_dir
from leanloop.tools.labelled import labelled_samples
from leanloop.tools.pictures import figure, png, sheet, short
from leanloop.tools.report import write_report
from leanloop.tools.trained import Trained, load_trained

MISTAKES_SHOWN = 16
Counts = NDArray[np.int64]


class Mistake(NamedTuple):
    confidence: float
    sample: int
    label: int
    guess: int
    image: torch.Tensor


def main(overrides: list[str]) -> None:
    trained = load_trained(load_config(*overrides))
    classes = trained.classes
    split, source = labelled_samples(trained)
    out = choose_run_dir(trained.cfg.run_dir, "evaluate")
    confusion, worst = _tally(trained, split, source, out / "evaluate_skipped.csv")
    if not confusion.any():
        raise UserError("None of the images can be read. Run leanloop check on the folder.")

    result = {
        "checkpoint": str(trained.path),
        "step": trained.saved["step"],
        "data": trained.cfg.data.root,
        "split": split,
        "skipped": len(source) - int(confusion.sum()),
        **scores(confusion, classes),
        "mistakes": [_describe(mistake, source, classes) for mistake in worst],
    }
    pictures = {"confusion.png": _plot(confusion, classes), "mistakes.png": _sheet(worst, classes)}
    _write(out, result, pictures)
    run = trained.path.parent.parent
    is_own_data = trained.cfg.data.root == trained.saved["data"]["root"]
    if is_own_data and run != out and (run / "memory.jsonl").exists():
        with suppress(OSError):  # someone else's run, or a read-only one
            _write(run, result, pictures)
    _print(result)


def _tally(
    trained: Trained, split: str, source: Source, skipped_list: Path
) -> tuple[Counts, list[Mistake]]:
    confusion = np.zeros((len(trained.classes),) * 2, np.int64)
    worst: list[Mistake] = []
    for batch, logits in trained.logits(source, "val" if split == "val" else "test", skipped_list):
        images, labels = batch.data
        confidences, guesses = logits.softmax(1).max(1)
        np.add.at(confusion, (labels.numpy(), guesses.numpy()), 1)
        for n in (guesses != labels).nonzero().flatten().tolist():
            facts = float(confidences[n]), batch.indices[n], int(labels[n]), int(guesses[n])
            worst.append(Mistake(*facts, images[n].clone()))  # a view would keep its whole batch
        worst = heapq.nlargest(MISTAKES_SHOWN, worst, key=lambda mistake: mistake.confidence)
    return confusion, worst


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


def _describe(mistake: Mistake, source: Source, classes: list[str]) -> dict[str, Any]:
    n = mistake.sample
    return {
        "path": source.index[n][0] if isinstance(source, ImageFiles) else f"sample {n}",
        "label": classes[mistake.label],
        "predicted": classes[mistake.guess],
        "confidence": mistake.confidence,
    }


def _sheet(mistakes: list[Mistake], classes: list[str]) -> bytes:
    tiles = [
        (image, f"{short(classes[label])}\nas {short(classes[guess], 13)}, {confidence:.0%}")
        for confidence, _, label, guess, image in mistakes
        if image.dtype == torch.uint8 and image.shape[-1] == 3
    ]
    return sheet(tiles)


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
