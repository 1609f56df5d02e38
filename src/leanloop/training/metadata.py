"""What a checkpoint says about its run, for `evaluate`, `predict` and `export`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from leanloop.config.references import concealed
from leanloop.config.schema import Config
from leanloop.data.conventions import listed_files
from leanloop.data.loader import Loader, first_sample
from leanloop.data.source import Data
from leanloop.parts.hardware import Hardware
from leanloop.parts.model import choose_activations, input_statistics, is_channels_last, keeps_freed
from leanloop.store.upgrade import HOW_TO_READ
from leanloop.vision.images.dataset_source import DatasetSource
from leanloop.vision.images.folder import ImageFiles
from leanloop.vision.images.questions.pixels import has_deep_images
from leanloop.vision.images.twins import marks, step_for

# The settings that decide how an image is prepared, by their names in a checkpoint.
PREPROCESSING = {
    "image_size": "data.image_size",
    "channels": "data.channels",
    "resize_mode": "augment.resize",
    "eval_crop": "augment.eval_crop",
    "interpolation": "augment.interpolation",
    "value_range": "data.value_range",
    "as_displayed": "data.as_displayed",
    "eval_draft": "augment.eval_draft",
}


def describe_run(cfg: Config, model: nn.Module, task: Any, data: Data) -> dict[str, Any]:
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
        # numpy's strings and numbers would make a checkpoint unloadable.
        "classes": [name.item() if isinstance(name, np.generic) else name for name in data.classes],
        "architecture": architecture,
        "preprocessing": {
            **{name: cfg.value_of(key) for name, key in PREPROCESSING.items()},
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


def resolved_settings(cfg: Config, hardware: Hardware, loader: Loader) -> dict[str, Any]:
    """What each `auto` came to, and what the model has decided."""
    return {
        "trainer.device": str(hardware.device),
        "trainer.precision": hardware.precision,
        "trainer.threads": hardware.threads,
        "model.activations": choose_activations(cfg),
        "memory.keep_freed": keeps_freed(cfg),
        "loader.num_workers": loader.workers.count,
        "loader.prefetch_factor": loader.workers.prefetch,
        "loader.start_method": loader.workers.start_method,
        "loader.pin_memory": loader.pinned,
        **{key: cfg.value_of(key) for key in cfg.origin.from_model},
    }


def _trained_on(data: Data) -> dict[str, Any] | None:
    """By the marks, `evaluate` knows a training image in any folder and under any name."""
    train = data.splits["train"]
    if isinstance(train, ImageFiles):
        some = (path for path, _ in train.index[:: max(1, len(train) // 16)])
        found, count, is_deep = train.marks, train.distinct, has_deep_images(train.base, some)
    elif isinstance(train, DatasetSource) and (paths := listed_files(train.dataset)):
        found, count, is_deep = marks("", paths[:: step_for(len(paths))]), len(paths), False
    else:
        return None
    is_whole = len(found) == count
    return {"marks": torch.from_numpy(found), "is_whole": is_whole, "has_deep_images": is_deep}


def _describe_task(task: Any) -> dict[str, Any]:
    """A task may add to it with `checkpoint_entry()`."""
    about = {
        "logits": "own" if hasattr(task, "logits") else None,
        "kind": getattr(task, "label_kind", "classification"),
    }
    return about | (task.checkpoint_entry() if hasattr(task, "checkpoint_entry") else {})
