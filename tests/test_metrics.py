"""Each task's metrics against scikit-learn's, however the samples are batched."""

import operator
import pickle
import tracemalloc
from functools import reduce

import numpy as np
import pytest
import torch
from running import put_text
from sklearn import metrics as reference
from sklearn.utils.class_weight import compute_class_weight
from torch.nn import functional as F

from leanloop import load_config
from leanloop.cli.verbs.scoring import Scored, Worst, classification
from leanloop.parts.task import choose_metric
from leanloop.recipe.data import build_data
from leanloop.recipe.tasks import Classification, build_task
from leanloop.run.directions import is_higher_better
from leanloop.run.world import add_totals
from leanloop.vision import metrics

CPU, CLASSES = torch.device("cpu"), list("abcd")


def scores(outputs, labels, *overrides, batch=50, ranks=1):
    task = build_task(load_config(*overrides), CLASSES, lambda x: x, CPU)
    batches = zip(outputs.split(batch), labels.split(batch), strict=True)
    totals = [task.totals(torch.nn.Identity(), each) for each in batches]
    by_rank = [reduce(add_totals, totals[rank::ranks], {}) for rank in range(ranks)]
    return task.metrics(reduce(add_totals, by_rank), len(labels))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_classification():
    labels = torch.multinomial(torch.tensor([8.0, 4, 2, 1]), 333, replacement=True)
    logits = torch.randn(333, 4) + F.one_hot(labels)
    guesses, chances = logits.argmax(1), logits.double().softmax(1)
    assert scores(logits, labels, "task.metric=auroc", ranks=3) == pytest.approx(
        {
            "loss": reference.log_loss(labels, chances),
            "accuracy": reference.accuracy_score(labels, guesses),
            "balanced_accuracy": reference.balanced_accuracy_score(labels, guesses),
            "macro_f1": reference.f1_score(labels, guesses, average="macro"),
            "auroc": reference.roc_auc_score(labels, chances, multi_class="ovr"),
            "map": reference.average_precision_score(F.one_hot(labels), chances),
        }
    )


def test_multilabel_with_ties():
    labels = (torch.rand(333, 4) < torch.tensor([0.5, 0.2, 0.1, 0.02])).float()
    logits = (torch.randn(333, 4) + 2 * labels - 1).round(decimals=1)
    assert scores(logits, labels, "task=multilabel", ranks=2) == pytest.approx(
        {
            "loss": reference.log_loss(labels.flatten(), logits.double().sigmoid().flatten()),
            "macro_f1": reference.f1_score(labels, logits > 0, average="macro"),
            "auroc": reference.roc_auc_score(labels, logits),
            "map": reference.average_precision_score(labels, logits),
        }
    )


def test_regression_leaves_out_unknown_targets():
    targets = torch.randn(333, 4) * torch.tensor([1, 10, 100, 0.1]) + 5000
    outputs = targets + torch.randn(333, 4)
    targets[::7, 1] = torch.nan
    found = scores(outputs, targets, "task=regression", ranks=2)
    pairs = [
        (t[~t.isnan()].double(), o[~t.isnan()].double())
        for t, o in zip(targets.T, outputs.T, strict=True)
    ]
    for name, function in {
        "mae": reference.mean_absolute_error,
        "rmse": reference.root_mean_squared_error,
        "r2": reference.r2_score,
    }.items():
        assert found[name] == pytest.approx(np.mean([function(*pair) for pair in pairs]), rel=1e-5)


def test_many_close_scores_are_ranked_exactly_in_flat_memory_on_any_ranks(monkeypatch):
    monkeypatch.setattr(metrics, "BYTES_IN_MEMORY", 50_000)
    actual = torch.rand(100_000, 4) < 0.05
    logits = (torch.randn(100_000, 4) + actual) / 1000 - 20

    def total(rank, ranks):
        batches = list(zip(logits.split(900), actual.split(900), strict=True))[rank::ranks]
        return reduce(operator.add, (metrics.Ranking.of(*batch) for batch in batches))

    tracemalloc.start()
    one = total(0, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < logits.nbytes / 3
    three = reduce(operator.add, (pickle.loads(pickle.dumps(total(n, 3))) for n in range(3)))
    expected = {
        "auroc": reference.roc_auc_score(actual, logits),
        "map": reference.average_precision_score(actual, logits),
    }
    for ranking in (one, three):
        found = {name: metrics.macro(each) for name, each in ranking.areas().items()}
        assert found == pytest.approx(expected, abs=1e-12)


def test_spare_outputs_count_neither_in_validation_nor_in_evaluate():
    labels = torch.arange(200) % 4
    outputs = torch.randn(200, 9) + F.one_hot(labels, 9)
    validated, logits = scores(outputs, labels, "task.metric=map"), outputs[:, :4]
    batch = Scored(list(range(200)), None, labels, logits, logits.softmax(1))
    evaluated = classification.score([batch], CLASSES, Worst(str)).result
    assert validated["accuracy"] == reference.accuracy_score(labels, logits.argmax(1))
    for name in Classification.metric_names[1:]:
        assert validated[name] == pytest.approx(evaluated[name], abs=1e-12)


@pytest.mark.parametrize(
    ("names", "is_higher"),
    [
        ("accuracy top5 macro_f1 r2 mAP50 mean_iou PSNR recall@5 recall_at_fpr dice_score", True),
        ("perplexity wer CER val_fid dice_loss top1_error word_error_rate brier_score", False),
        ("score gap accuracy_drop neg_log_likelihood one_minus_iou loss_ratio", None),
    ],
)
def test_the_direction_of_a_metrics_name(names, is_higher):
    assert {name: is_higher_better(name) for name in names.split()} == dict.fromkeys(
        names.split(), is_higher
    )


def direction(members, *overrides):
    cfg = load_config(*overrides)
    task = type("Mine", (Classification,), members)(cfg, CLASSES, None)
    choose_metric(cfg.task, task)
    return task.best_metric, task.higher_is_better


def test_a_direction_holds_only_for_the_metric_that_it_was_given_for():
    assert direction({}) == ("accuracy", True)
    assert direction({"best_metric": "wer"}) == ("wer", False)
    assert direction({}, "task.metric=fid") == ("fid", False)
    assert direction({"best_metric": "odd", "higher_is_better": False}) == ("odd", False)
    assert direction({"best_metric": "odd"}, "task.higher_is_better=false") == ("odd", False)
    for members, overrides in (({"best_metric": "odd"}, []), ({}, ["task.metric=odd"])):
        with pytest.raises(ValueError, match="higher_is_better=False"):
            direction(members, *overrides)


def test_balanced_weights_count_each_sample_whatever_its_batch(tmp_path):
    labels = [0] * 9 + [1] * 3 + [2]
    for n, label in enumerate(labels):
        put_text(tmp_path / f"{label}/{n}.jpg", "")
    cfg = load_config(
        f"data.root={tmp_path}",
        "data.val_fraction=0",
        "task.class_weights=balanced",
        "task.label_smoothing=0",
    )
    task = build_task(cfg, CLASSES[:3], lambda x: x, CPU)
    task.study_labels(cfg, data := build_data(cfg), CPU)
    weights = torch.tensor(compute_class_weight("balanced", classes=np.arange(3), y=labels)).float()
    logits, labels = torch.randn(13, 3), torch.tensor(labels)
    parts = zip(logits.split(5), labels.split(5), strict=True)
    in_parts = sum(task.loss(torch.nn.Identity(), part) * len(part[1]) for part in parts) / 13
    torch.testing.assert_close(in_parts, F.cross_entropy(logits, labels, weights))
    with pytest.raises(ValueError, match="each of the 3 classes"):
        task.study_labels(cfg.replace({"task.class_weights": [1.0, 2.0]}), data, CPU)


def test_a_metric_that_the_task_lacks():
    with pytest.raises(ValueError, match="use auto, loss, mae, rmse, r2"):
        build_task(load_config("task=regression", "task.metric=auroc"), CLASSES, None, CPU)
