"""What a checkpoint says about its run, for `evaluate`, `predict` and `export`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from leanloop.config import Config
from leanloop.data.loader import first_sample
from leanloop.data.source import Data
from leanloop.images.folder import ImageFiles
from leanloop.images.questions.pixels import has_deep_images
from leanloop.recipe.model import input_statistics, is_channels_last
from leanloop.recipe.tasks import Regression, Supervised, Task
from leanloop.references import concealed

# The settings that say how a folder's labels are read, in any folder and in the run's own.
HOW_TO_READ = (
    *("file_column", "label_column", "split_column", "group_column", "label_separator"),
    *("label_pattern", "exclude", "exact_names", "encoding", "na_values", "merge_lookalikes"),
    "as_is",
)


def describe_run(cfg: Config, model: nn.Module, task: Task, data: Data) -> dict[str, Any]:
    options = concealed(cfg, "model", cfg.model.model_extra or {})
    options |= concealed(cfg, "model.options", cfg.model.options)
    architecture = {
        "builder": cfg.model.maker,
        "name": cfg.model.name,
        "dropout": cfg.model.dropout,
        "options": options,
    }
    reading = {key: getattr(cfg.data, key) for key in ("root", "labels", *HOW_TO_READ)}
    scored = data.splits.get("val") or data.splits["train"]
    sample = tree_leaves(first_sample(data, cfg.seed).data)[0]
    is_tensor = isinstance(sample, Tensor)
    return {
        "architecture": architecture,
        "preprocessing": {
            "image_size": cfg.data.image_size,
            "channels": cfg.data.channels,
            "resize_mode": cfg.augment.resize,
            "eval_crop": cfg.augment.eval_crop,
            "interpolation": cfg.augment.interpolation,
            "value_range": cfg.data.value_range,
            "as_displayed": cfg.data.as_displayed,
            "eval_draft": cfg.augment.eval_draft,
            **input_statistics(model, cfg.data.channels),
        },
        "input": {
            "center_crop": getattr(scored, "is_center_cropped", False),
            "channels_last": is_channels_last(cfg),
            "shape": list(sample.shape[1:]) if is_tensor else None,
            "dtype": str(sample.dtype).removeprefix("torch.") if is_tensor else None,
        },
        "data": concealed(cfg, "data", reading),
        "task": _describe_task(task),
        "trained_on": _trained_on(data),
    }


def _trained_on(data: Data) -> dict[str, Any] | None:
    """By the marks, `evaluate` knows a training image in any folder and under any name."""
    if not isinstance(train := data.splits["train"], ImageFiles):
        return None
    some = (path for path, _ in train.index[:: max(1, len(train) // 16)])
    return {
        "marks": torch.from_numpy(train.marks),
        "is_whole": len(train.marks) == train.distinct,
        "has_deep_images": has_deep_images(train.base, some),
    }


def _describe_task(task: Task) -> dict[str, Any]:
    """With "plain" logits, the other verbs need not import the task."""
    is_plain = getattr(type(task), "logits", None) is Supervised.logits
    about: dict[str, Any] = {
        "logits": "plain" if is_plain else "own" if hasattr(task, "logits") else None,
        "kind": getattr(task, "label_kind", "classification"),
    }
    if isinstance(task, Regression):
        about |= {"mean": task.mean.tolist(), "std": task.std.tolist()}
    return about
