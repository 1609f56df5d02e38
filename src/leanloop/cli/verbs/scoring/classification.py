"""One class for each sample: accuracy, class by class, and the confusion matrix."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from leanloop.cli.verbs.scoring import Mistake, Outcome, Scored, Worst, table
from leanloop.run.plots import figure, png, short, styled
from leanloop.run.world import add_totals
from leanloop.vision.metrics import Ranking, log_odds, macro, precision_recall_f1

# The whole matrix grows with the square of the classes, so above this many it is not built.
DENSE_CLASSES = 1000
Counts = Counter[tuple[int, int]]  # by true class and predicted class


def score(batches: Iterable[Scored], classes: list[str], worst: Worst) -> Outcome:
    confusion: Counts = Counter()
    totals: dict[str, Ranking] = {}
    for batch in batches:
        confidences, guesses = batch.answers.max(1)
        confusion.update(zip(batch.labels.tolist(), guesses.tolist(), strict=True))
        worst.add(batch, confidences * (guesses != batch.labels))
        if len(classes) <= DENSE_CLASSES:
            actual = F.one_hot(batch.labels.to(torch.int64), len(classes)).bool()
            totals = add_totals(totals, {"ranking": Ranking.of(log_odds(batch.logits), actual)})

    def describe(mistake: Mistake) -> dict[str, Any]:
        label, guess = classes[int(mistake.label)], classes[int(mistake.answers.argmax())]
        return {"label": label, "predicted": guess, "confidence": mistake.badness}

    areas = {k: macro(v) for k, v in totals["ranking"].areas().items()} if totals else {}
    result: dict[str, Any] = scores(confusion, classes) | areas | {"mistakes": worst.rows(describe)}
    low, high = result["accuracy_interval"]
    return Outcome(
        result,
        _plot(confusion, classes),
        f"Accuracy {result['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}), balanced "
        f"{result['balanced_accuracy']:.1%}",
    )


def scores(confusion: Counts, classes: list[str]) -> dict[str, Any]:
    """A ratio without a denominator is None."""
    right, actual, guessed = np.zeros((3, len(classes)), np.int64)
    for (label, guess), count in confusion.items():
        right[label] += count * (label == guess)
        actual[label] += count
        guessed[guess] += count
    counts = torch.from_numpy(np.stack([right, actual, guessed]))
    precision, recall, f1 = precision_recall_f1(counts)
    columns = {"samples": counts[1], "precision": precision, "recall": recall}
    samples, is_small = int(actual.sum()), len(classes) <= DENSE_CLASSES
    return {
        "samples": samples,
        "accuracy": int(right.sum()) / samples,
        "accuracy_interval": wilson_interval(int(right.sum()), samples),
        "balanced_accuracy": macro(recall),
        "macro_f1": macro(f1),
        "classes": table("class", classes, columns),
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


def wilson_interval(right: int, total: int) -> list[float]:
    """95%. Unlike the normal approximation, it is sound near 100% and for few samples."""
    z = 1.959964
    centre = right + z**2 / 2
    spread = z * math.sqrt(right * (total - right) / total + z**2 / 4)
    return [max(0, (centre - spread) / (total + z**2)), min(1, (centre + spread) / (total + z**2))]


@styled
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
