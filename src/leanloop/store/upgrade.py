"""Bringing what an earlier release stored to the current format. Nothing else asks a run's age.

Whatever used to be a default is written out as a setting, so that the run resumes, evaluates and
predicts as it did.
"""

import math
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from leanloop.system.masking import is_credential, masked, slow_digest
from leanloop.system.nested import leaves, literal, with_texts

FORMAT_VERSION = 2  # of checkpoints and saved settings
Stored = dict[str, Any]

# Format 1 had none of these settings, and behaved as their values say.
_NEW_IN_FORMAT_2 = {
    "data.na_values": [],
    "data.merge_lookalikes": False,
    "data.as_displayed": False,
    "data.resize_arrays": False,
    "model.cache_features": False,
    "augment.eval_draft": True,
    "optimizer.decay_norms_and_biases": False,
}
_RULES_NEW_IN_FORMAT_2 = [
    *("copies", "held_out", "inner_splits", "subfolders", "masks", "labels", "missing_files"),
    *("joined_labels", "numbers", "unknown_labels", "spelling", "long_rows", "encoding"),
    *("first_rows", "value_range", "stacks", "unread_settings"),
]
# The earliest runs of format 1 lack these as well. Their reader also took less from a folder.
_NEW_IN_FORMAT_1: Stored = {
    **{f"{section}._target_": None for section in ("model", "task", "optimizer", "schedule")},
    **{f"data.{name}_column": None for name in ("file", "label", "split", "group")},
    **dict.fromkeys(("data.fields", "data.folds", "data.label_separator", "data.label_pattern")),
    **dict.fromkeys(("task.class_weights", "predict.transform")),
    **dict.fromkeys(("data.encoding", "task.metric", "schedule.interval"), "auto"),
    **dict.fromkeys(("memory.device_limit", "model.channels_last"), "auto"),
    "data.datasets": {},
    "data.exclude": ["*.[pP][bBgGnNpP][mM]"],
    "data.exact_names": True,
    "data.channels": 3,
    "data.fold": 0,
    "memory.fit": "safe",
    "augment.resize": "crop",
    "augment.interpolation": "bilinear",
    "optimizer.layer_decay": 1.0,
    "schedule.options": {},
    "trainer.deterministic": False,
}
_RULES_NEW_IN_FORMAT_1 = ["other_tables", "split_flags"]
# The settings that say how a folder's labels are read, which a checkpoint's `data` holds.
HOW_TO_READ = (
    *("file_column", "label_column", "split_column", "group_column", "label_separator"),
    *("label_pattern", "exclude", "exact_names", "encoding", "na_values", "merge_lookalikes"),
    "as_is",
)
# Format 1 kept no record of its files. Each of these tells by how it starts that leanloop wrote
# it, and the files that are listed with it too. Those that people edit, such as predictions.csv,
# are left out, since nothing shows whether they did.
_SIGNATURES_IN_FORMAT_1 = {
    "config.yaml": (
        r"data:.*\n  tensorboard: .*\nresume: null",
        *("memory.jsonl", "metrics.jsonl", "skipped.csv", "mlflow_run.json", "wandb_run.json"),
        *("hydra.yaml", "overrides.yaml"),
    ),
    **{f"checkpoints/{name}.pt": (r"PK.*format_version",) for name in ("last", "previous", "best")},
    "train.log": (r"\$ .*\nRun directory: ",),
    "summary.json": (r'{\s*"format_version": 1,',),
    "memory.jsonl": (r'{"stage": "watch"',),
    "report.html": (r"<!doctype html>.* · \w+</title>.*\.finding {",),
    "evaluation.json": (
        r'{\s*"checkpoint".*"step".*"split".*"skipped"',
        *("confusion.png", "mistakes.png", "curves.png", "scatter.png", "evaluate_skipped.csv"),
    ),
    "check.json": (r'{\s*"trainable"', "contact_sheet.png"),
    "compare.csv": ("overrides,peak_bytes,steady_bytes,", "compare.png"),
    "multirun.yaml": (
        r"hydra:.*\n  tensorboard: ",
        *("sweep.csv", "folds.csv", "optimization_results.yaml"),
    ),
}


def upgrade(stored: Stored) -> Stored:
    """A checkpoint, or a run's settings, in the current format."""
    if stored.get("format_version", 1) != 1:
        return stored
    upgraded = _checkpoint(stored) if "format_version" in stored else _config(stored)
    return upgraded | {"format_version": FORMAT_VERSION}


def upgrade_config_file(stored: Stored) -> Stored:
    """A run's config.yaml, for OmegaConf. In format 1, a `${` in it was plain text."""
    return upgrade(stored if "format_version" in stored else with_texts(stored, literal))


def unrecorded_files(folder: Path, present: Collection[str]) -> list[str]:
    """Which of the files in a folder that has no record an earlier release wrote."""
    names: list[str] = []
    for name in (name for name in _SIGNATURES_IN_FORMAT_1 if name.partition("/")[0] in present):
        if name == "config.yaml" and not {"memory.jsonl", "hydra.yaml"} & {*present}:
            continue  # someone's copy of a run's settings
        signature, *companions = _SIGNATURES_IN_FORMAT_1[name]
        with suppress(OSError), (folder / name).open("rb") as file:
            if re.match(signature.encode(), file.read(2**16), re.DOTALL):
                names += [name, *companions]
    return [name for name in names if (folder / name).exists()]


def _written_out(old: Stored) -> Stored:
    """What to add to, or change in, the settings of a format 1 run, all by their dotted keys."""
    new = {key: value for key, value in _NEW_IN_FORMAT_1.items() if key not in old}
    is_earliest, old = "data.folds" in new, new | old
    new |= _NEW_IN_FORMAT_2
    new["data.as_is"] = _RULES_NEW_IN_FORMAT_2 + _RULES_NEW_IN_FORMAT_1 * is_earliest
    if old["data.group_column"] is None:
        new["data.group_column"] = False
    if old["schedule._target_"] and old["schedule.interval"] == "auto":
        new["schedule.interval"] = "step"
    if (metric := old["task.metric"]) != "auto":
        words = set(metric.lower().split("_"))
        new["task.higher_is_better"] = not words & {"loss", "mae", "rmse", "mse", "error"}
    return new


def _config(stored: Stored) -> Stored:
    if "tensorboard" not in stored.get("trainer", {}):
        return stored  # no run wrote it, and the schema will say what it lacks
    config = {name: dict(part) if isinstance(part, dict) else part for name, part in stored.items()}
    old = {
        f"{name}.{key}": value
        for name, part in config.items()
        if isinstance(part, dict)
        for key, value in part.items()
    }
    for key, value in ({"task.higher_is_better": "auto"} | _written_out(old)).items():
        section, name = key.split(".")
        config[section][name] = value
    loggers = config.setdefault("logger", {})
    if config["trainer"].pop("tensorboard"):
        loggers.setdefault("tensorboard", {"_target_": "leanloop.trackers.tensorboard.TensorBoard"})
    return config


def _checkpoint(stored: Stored) -> Stored:
    training = stored["training"]
    old = training["settings"] | {f"data.{key}": value for key, value in stored["data"].items()}
    new = _written_out(old)
    rates = {
        group.get("peak_lr") for group in training.get("optimizer", {}).get("param_groups", ())
    }
    if "data.folds" in new and rates == {old["optimizer.lr"]}:  # it may have found no head
        new["optimizer.head_lr_factor"] = 1.0
    settings = old | new
    arguments: Stored = {
        f"{part} arguments": {} for part in ("model", "task", "optimizer", "schedule")
    }
    is_plain = settings["task.name"] == "classification"
    return {
        "input": {
            "center_crop": settings["data.source"] == "folder",
            "channels_last": "auto",
            "shape": None,
            "dtype": None,
        },
        "task": {"logits": "plain" if is_plain else "own", "kind": "classification"},
        **stored,
        "trained_on": None,
        "precision": "fp32",  # it was not recorded, and fp32 is right for any weights
        "data": stored["data"] | {key: settings[f"data.{key}"] for key in HOW_TO_READ},
        "preprocessing": {
            "channels": 3,
            "resize_mode": "crop",
            "interpolation": "bilinear",
            **stored["preprocessing"],
            "as_displayed": False,
            "eval_draft": True,
        },
        "training": {
            "task": None,  # the earliest runs did not save it, so it stays as it is built
            **training,
            "scaler": dict.fromkeys(("skipped", "streak", "longest_streak"), 0)
            | training["scaler"],
            "settings": arguments | settings,
            "contents": {},
            "secrets": _secrets(settings),
            "former_defaults": _former_defaults(settings, new, training),
        },
    }


def _secrets(settings: Stored) -> Stored:
    """Format 1 stored every value, so the digests of those that are now concealed can be made."""
    salt = os.urandom(16).hex()
    by_key = {key.removesuffix(" arguments"): value for key, value in settings.items()}
    values = leaves(masked(by_key, hides=is_credential))
    digests = {k: slow_digest(ascii(v), salt) for k, v in values if masked(v, k) != v}
    return {"salt": salt, "digests": digests}


def _former_defaults(settings: Stored, new: Stored, training: Stored) -> Stored:
    """The settings that the run's command would now give other values, unless it names them."""
    keys = [
        key for key in new if key.startswith(("data.", "augment.", "optimizer.", "model.cache"))
    ]
    keys += [key for key in ("schedule.interval", "task.higher_is_better") if key in new]
    is_own_source = settings["data.source"] not in ("folder", "stream")
    has_own_data = is_own_source or settings["data.function"] != "demo" or settings["data.datasets"]
    rates = ["optimizer.lr", "optimizer.head_lr_factor"]
    if has_own_data:
        keys += ["data.image_size", "data.num_classes", "task.label_smoothing", *rates]
    if settings["data.datasets"]:
        keys += ["augment.resize", "augment.flip"]
    if settings["schedule._target_"]:
        keys += ["schedule.warmup"]
    if settings["model._target_"]:
        keys += ["model.dropout"]
    if settings["model.builder"] == "timm":
        keys += ["data.image_size", "augment.resize", "augment.eval_crop", "augment.interpolation"]
    if settings["task._target_"] or settings["task.name"] != "classification":
        keys += ["task.label_smoothing", "augment.resize", "augment.flip"]
    if settings["optimizer._target_"] or settings["optimizer.name"].lower() != "adamw":
        keys += ["optimizer.weight_decay", "optimizer.momentum", *rates]
    if "data.folds" in new and settings["augment.policy"] == "trivial":  # experiment=scratch had it
        keys += ["augment.policy", "augment.mixup"]
    former = {key: settings[key] for key in keys}
    steps = int(training["fingerprints"]["train"].partition(":")[0]) / training["global_batch"]
    if has_own_data and training["total_steps"] in (2 * math.ceil(steps), math.ceil(2 * steps)):
        former["trainer.epochs"] = 2  # the demo's
    return former
