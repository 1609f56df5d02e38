"""Numbers for each sample: the errors in each target's own units, and a plot of the fit."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from leanloop.cli.verbs.scoring import Mistake, Outcome, Scored, Worst, table
from leanloop.run.plots import COLOURS, figure, png, short, styled
from leanloop.vision.metrics import error_sums, errors, macro

POINTS, PANELS = 3000, 12  # the most that are plotted


def score(batches: Iterable[Scored], targets: list[str], worst: Worst, std: list[float]) -> Outcome:
    sums, samples, stride = torch.zeros(5, len(targets), dtype=torch.float64), 0, 1
    points = torch.empty(0, 2, len(targets))  # of every `stride`th sample
    for batch in batches:
        actual = batch.labels.float().reshape(batch.answers.shape)
        sums += error_sums(batch.answers, actual)
        worst.add(batch, ((batch.answers - actual).abs() / torch.tensor(std)).nansum(1))
        pairs = torch.stack([actual, batch.answers], 1)
        points = torch.cat([points, pairs[-samples % stride :: stride]])
        samples += len(actual)
        if len(points) > POINTS:
            points, stride = points[::2], 2 * stride

    def describe(mistake: Mistake) -> dict[str, Any]:
        sides = {"label": mistake.label.flatten(), "predicted": mistake.answers}
        return {key: [float(f"{v:.7g}") for v in values.tolist()] for key, values in sides.items()}

    each, mistakes = errors(sums), worst.rows(describe)
    means = {name: macro(values) for name, values in each.items()}
    rows = table("target", targets, {"samples": sums[0].long(), **each})
    return Outcome(
        {"samples": samples, **means, "targets": rows, "mistakes": mistakes},
        _plot(points, targets[:PANELS]),
        "MAE {mae:.4g}, RMSE {rmse:.4g}, R\u00b2 {r2:.3f}".format(**means),
    )


@styled
def _plot(points: Tensor, targets: list[str]) -> bytes:
    columns, rows = min(3, len(targets)), -(-len(targets) // 3)
    drawing = figure(3.4 * columns + 0.6, 3.4 * rows)
    for n, name in enumerate(targets):
        axes = drawing.add_subplot(rows, columns, n + 1, xlabel="true", ylabel="predicted")
        actual, predicted = points[:, :, n].T
        axes.scatter(actual, predicted, s=8, alpha=0.5, color=COLOURS[0], linewidths=0)
        middle = float(predicted.nan_to_num().mean())
        axes.axline((middle, middle), slope=1, color="black", linewidth=0.8)
        axes.set_title(short(name))
    return png(drawing)
