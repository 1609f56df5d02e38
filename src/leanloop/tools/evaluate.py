"""leanloop evaluate: how good a checkpoint is, class by class, and where it goes wrong."""

import heapq
import math
from collections import Counter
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
from leanloop.outputs import refuse_foreign
from leanloop.overrides import load_config
from leanloop.run.run_dir import choose_run_dir
from leanloop.tools.labelled import labelled_samples
from leanloop.tools.pictures import figure, png, sheet, short
from leanloop.tools.report import REPORT_SIGNATURE, write_report
from leanloop.tools.trained import Trained, load_trained

MISTAKES_SHOWN = 16
# The whole matrix grows with the square of the classes, so above this many it is not built.
DENSE_CLASSES = 1000
Counts = Counter[tuple[int, int]]  # by true class and predicted class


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
    _refuse_foreign_files(out)
    confusion, worst = _tally(trained, split, source, out / "evaluate_skipped.csv")
    if not confusion:
        raise UserError("None of the images can be read. Run leanloop check on the folder.")

    result = {
        "checkpoint": str(trained.path),
        "step": trained.saved["step"],
        "data": trained.cfg.data.root,
        "split": split,
        "skipped": len(source) - confusion.total(),
        **scores(confusion, classes),
        "mistakes": [_describe(mistake, source, classes) for mistake in worst],
    }
    pictures = {"confusion.png": _plot(confusion, classes), "mistakes.png": _sheet(worst, classes)}
    _write(out, result, pictures)
    run = trained.path.parent.parent
    is_own_data = trained.cfg.data.root == trained.saved["data"]["root"]
    if trained.cfg.data.datasets not in ({}, trained.settings.get("data.datasets")):
        log.warning("data.datasets is not what the run had, so the run's own report is left alone.")
        is_own_data = False
    if is_own_data and run != out and (run / "memory.jsonl").exists():
        with suppress(OSError, UserError):  # the results are in `out` already
            _refuse_foreign_files(run)
            _write(run, result, pictures)
    _print(result)


def _tally(
    trained: Trained, split: str, source: Source, skipped_list: Path
) -> tuple[Counts, list[Mistake]]:
    confusion: Counts = Counter()
    worst: list[Mistake] = []
    for batch, logits in trained.logits(source, "val" if split == "val" else "test", skipped_list):
        if not isinstance(batch.data, list | tuple):
            raise UserError("evaluate needs samples of (input, label). Set data.fields=[A,B].")
        images, labels = batch.data[:2]
        confidences, guesses = logits.softmax(1).max(1)
        confusion.update(zip(labels.tolist(), guesses.tolist(), strict=True))
        for n in (guesses != labels).nonzero().flatten().tolist():
            facts = float(confidences[n]), batch.indices[n], int(labels[n]), int(guesses[n])
            # A view would keep its whole batch.
            image = images[n].clone() if isinstance(images, torch.Tensor) else torch.empty(0)
            worst.append(Mistake(*facts, image))
        worst = heapq.nlargest(MISTAKES_SHOWN, worst, key=lambda mistake: mistake.confidence)
    return confusion, worst


def scores(confusion: Counts, classes: list[str]) -> dict[str, Any]:
    """A ratio without a denominator is None."""
    right, actual, guessed = np.zeros((3, len(classes)), np.int64)
    for (label, guess), count in confusion.items():
        right[label] += count * (label == guess)
        actual[label] += count
        guessed[guess] += count
    is_small = len(classes) <= DENSE_CLASSES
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
        "confusion": _matrix(confusion, len(classes)).tolist() if is_small else None,
        "confusion_counts": [[*pair, count] for pair, count in sorted(confusion.items())],
    }


def _matrix(confusion: Counts, classes: int) -> NDArray[np.int64]:
    """A row for each true class. Above `DENSE_CLASSES`, neighbouring classes share a row."""
    side = min(classes, DENSE_CLASSES)
    matrix = np.zeros((side, side), np.int64)
    for (label, guess), count in confusion.items():
        matrix[label * side // classes, guess * side // classes] += count
    return matrix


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
        if image.dtype == torch.uint8 and image.shape[2:] == (3,)
    ]
    return sheet(tiles)


def _plot(counts: Counts, classes: list[str]) -> bytes:
    confusion = _matrix(counts, len(classes))
    side = min(10, 2.5 + 0.35 * len(classes))
    drawing = figure(side + 0.5, side)
    axes = drawing.add_subplot(xlabel="predicted", ylabel="true")
    end = len(classes) - 0.5
    shares = confusion / confusion.sum(1, keepdims=True).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, extent=(-0.5, end, end, -0.5))
    if len(classes) <= 30:
        names = [short(name) for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
        axes.set_yticks(range(len(names)), names)
        for row, column in np.argwhere(confusion):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, confusion[row, column], ha="center", va="center", color=colour)
    return png(drawing)


def _refuse_foreign_files(folder: Path) -> None:
    signature = r'{\s*"checkpoint".*"step".*"accuracy_interval"'
    refuse_foreign(folder / "evaluation.json", signature, "confusion.png", "mistakes.png")
    refuse_foreign(folder / "report.html", REPORT_SIGNATURE)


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
