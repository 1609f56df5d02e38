"""Several classes for each sample: how well each is ranked, and how well it is called at 50%."""

from collections.abc import Iterable
from itertools import compress
from typing import Any

import numpy as np

from leanloop.cli.verbs.scoring import Mistake, Outcome, Scored, Worst, table
from leanloop.run.plots import figure, png, short, styled
from leanloop.run.world import add_totals
from leanloop.vision.metrics import Ranking, hit_counts, macro, precision_recall_f1

CURVES = 10  # for the commonest classes


def score(batches: Iterable[Scored], classes: list[str], worst: Worst) -> Outcome:
    totals: dict[str, Any] = {}
    for batch in batches:
        actual, predicted = batch.labels.reshape(batch.logits.shape) > 0.5, batch.logits > 0
        more = {"hits": hit_counts(predicted, actual), "ranking": Ranking.of(batch.logits, actual)}
        totals = add_totals(totals, more | {"samples": len(actual)})
        worst.add(batch, (batch.logits.abs() * (predicted != actual)).sum(1))

    def describe(mistake: Mistake) -> dict[str, Any]:
        sides = {"label": mistake.label.flatten(), "predicted": mistake.answers}
        return {key: list(compress(classes, values > 0.5)) for key, values in sides.items()}

    (precision, recall, f1), areas = precision_recall_f1(totals["hits"]), totals["ranking"].areas()
    columns = {"samples": totals["hits"][1], "precision": precision, "recall": recall, "f1": f1}
    columns |= {"auroc": areas["auroc"], "average_precision": areas["map"]}
    means = {"map": macro(areas["map"]), "auroc": macro(areas["auroc"]), "macro_f1": macro(f1)}
    rows, mistakes = table("class", classes, columns), worst.rows(describe)
    common = [n for n in np.argsort(-totals["hits"][1].numpy())[:CURVES] if totals["hits"][1][n]]
    verdict = "Mean average precision {map:.3f}, AUROC {auroc:.3f}, macro F1 {macro_f1:.3f}"
    return Outcome(
        {"samples": totals["samples"], **means, "classes": rows, "mistakes": mistakes},
        _plot(totals["ranking"], {n: classes[n] for n in common}),
        verdict.format(**means),
    )


@styled
def _plot(ranking: Ranking, classes: dict[int, str]) -> bytes:
    drawing = figure(10, 4)
    left, right = drawing.subplots(1, 2)
    left.set(title="Precision and recall", xlabel="recall", ylabel="precision", ylim=(0, 1.02))
    right.set(title="ROC", xlabel="false positive rate", ylabel="recall", ylim=(0, 1.02))
    for column in classes:
        curve = ranking.curve(column)
        left.step(np.r_[0, curve.recall], np.r_[curve.precision[:1], curve.precision], where="pre")
        right.plot(np.r_[0, curve.negatives / curve.negatives[-1]], np.r_[0, curve.recall])
    drawing.legend(left.lines, [*map(short, classes.values())], loc="outside right center")
    return png(drawing)
