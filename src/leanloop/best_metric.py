"""Which score picks best.pt, and whether a higher or a lower one is better."""

import re
from typing import Any

from leanloop.config import TaskConfig
from leanloop.errors import UserError

_HIGHER = {
    *("accuracy", "acc", "top", "precision", "recall", "sensitivity", "specificity", "tpr", "f"),
    *("fbeta", "auc", "auroc", "auprc", "ap", "map", "mcc", "kappa", "qwk", "r", "pearson"),
    *("spearman", "correlation", "iou", "miou", "dice", "jaccard", "pq", "psnr", "ssim", "snr"),
    *("bleu", "rouge", "meteor", "cider", "ndcg", "mrr", "reward", "likelihood", "f1", "r2"),
}
_LOWER = {
    *("loss", "error", "err", "mae", "mse", "rmse", "rmsle", "msle", "mape", "smape", "nll"),
    *("perplexity", "ppl", "bpc", "bpd", "wer", "cer", "eer", "fpr", "fnr", "fid", "kid", "fvd"),
    *("lpips", "ece", "brier", "crps", "epe", "mpjpe", "hausdorff", "chamfer", "logloss"),
}
_QUALIFIERS = {"score", "rate", "mean", "avg", "macro", "micro", "weighted", "total", "val", "k"}
_ONLY_ALONE = {"top", "f", "r"}  # top1 is an accuracy, but error_top1 is an error
_REVERSING = {"neg", "negative", "negated", "minus", "inv", "inverse", "delta", "non", "not"}


def choose_metric(cfg: TaskConfig, task: Any) -> None:
    """Set the task's `best_metric` and `higher_is_better`, or ask if the direction is unknown."""
    metric = task.best_metric if cfg.metric == "auto" else cfg.metric
    is_higher: bool | None
    if cfg.higher_is_better != "auto":
        is_higher = cfg.higher_is_better
    elif metric == task.best_metric and _states_direction(task):
        is_higher = task.higher_is_better
    elif (is_higher := is_higher_better(metric)) is None:
        raise UserError(
            f"{metric} picks best.pt, but its name does not tell which way is better.\n"
            "  If higher is better, add: task.higher_is_better=true\n"
            "  If lower is better, add: task.higher_is_better=false"
        )
    for name, value in {"best_metric": metric, "higher_is_better": is_higher}.items():
        if getattr(task, name, None) != value:  # it may be a property
            setattr(task, name, value)


def is_higher_better(metric: str) -> bool | None:
    """The last word decides, so `dice_loss` is a loss, and `error_map` is in doubt."""
    words = re.findall("f1|r2|[a-z]+", metric.lower())
    if "at" in words:  # as in recall_at_fpr
        words = words[: words.index("at")]
    words = [word for word in words if word not in _QUALIFIERS]
    words = [word for word in words if word not in _ONLY_ALONE] or words
    if not words or _REVERSING.intersection(words):
        return None
    if words[-1] in _LOWER:
        return False
    return True if words[-1] in _HIGHER and _LOWER.isdisjoint(words) else None


def _states_direction(task: Any) -> bool:
    """A direction that is inherited from the class of another metric says nothing of this one."""
    for owner in (task, *type(task).__mro__):
        names = getattr(owner, "__dict__", {})
        if "higher_is_better" in names or "best_metric" in names:
            return "higher_is_better" in names
    return hasattr(task, "higher_is_better")
