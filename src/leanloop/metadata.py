"""What a checkpoint says about its run, for `evaluate`, `predict` and `export`."""

import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import Subset
from torchvision.datasets import DatasetFolder

from leanloop.config import Config
from leanloop.data.loader import first_sample
from leanloop.data.source import Data
from leanloop.images.folder import ImageFiles
from leanloop.images.questions.pixels import has_deep_images
from leanloop.images.twins import marks, step_for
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
    train = data.splits["train"]
    if isinstance(train, ImageFiles):
        some = (path for path, _ in train.index[:: max(1, len(train) // 16)])
        found, count, is_deep = train.marks, train.distinct, has_deep_images(train.base, some)
    elif paths := _listed_paths(getattr(train, "dataset", None)):
        found, count, is_deep = marks("", paths[:: step_for(len(paths))]), len(paths), False
    else:
        return None
    is_whole = len(found) == count
    return {"marks": torch.from_numpy(found), "is_whole": is_whole, "has_deep_images": is_deep}


def _listed_paths(dataset: Any) -> list[str]:
    if isinstance(dataset, Subset):
        paths = _listed_paths(dataset.dataset)
        return paths and [paths[n] for n in dataset.indices]
    samples = dataset.samples if isinstance(dataset, DatasetFolder) else []
    return [os.path.abspath(sample[0]) for sample in samples]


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
