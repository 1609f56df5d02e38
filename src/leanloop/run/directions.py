"""Whether a higher or a lower score is better, from its name."""

import re

from leanloop.memory.terms import term
from leanloop.system.errors import UserError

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


def direction_of(metric: str) -> bool:
    """Whether higher is better. It asks if the name does not tell."""
    if (is_higher := is_higher_better(metric)) is None:
        setting = term("higher_is_better")
        raise UserError(
            f"{metric} picks best.pt, but its name does not tell which way is better.\n"
            f"  If higher is better, add: {setting}={term('True')}\n"
            f"  If lower is better, add: {setting}={term('False')}"
        )
    return is_higher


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
