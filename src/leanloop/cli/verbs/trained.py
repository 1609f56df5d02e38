"""A checkpoint as a model that is ready to use. Nothing that the file names is ever imported."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from leanloop.cli.verbs.preparing import PreparedFiles, preparation
from leanloop.config.references import (
    concealed,
    given_again,
    overrides_for,
    with_paths_from_environment,
)
from leanloop.config.schema import GIVEN, Config, Pluggable, TaskKind
from leanloop.data.batch import Batch
from leanloop.data.loader import first_sample
from leanloop.data.order import one_pass
from leanloop.data.source import Data, Source
from leanloop.memory.allocator import reuse_freed_memory
from leanloop.memory.bounds import lifted
from leanloop.memory.tree import read_tree
from leanloop.parts.data import open_loader
from leanloop.parts.devices import on_mps
from leanloop.parts.hardware import DTYPES, Hardware, best_precision, set_up_hardware
from leanloop.parts.model import (
    BUILT_IN,
    input_statistics,
    is_channels_last,
    keeps_freed,
    normalizer,
)
from leanloop.run.checkpoints import Checkpoint, read_checkpoint, state_in
from leanloop.run.guard import Guard
from leanloop.run.states import Stateful, load_state
from leanloop.run.tracing import activation_bytes, inference, trace
from leanloop.store.outputs import new_log
from leanloop.store.saved import checkpoint_in
from leanloop.system.console import first_few, for_shell, progress_bar
from leanloop.system.errors import UserError
from leanloop.system.masking import comparable
from leanloop.training.fit.footprint import Footprint, Snapshot, loading_footprint
from leanloop.training.fit.passes import fitted_pass
from leanloop.training.metadata import PREPROCESSING
from leanloop.training.recipe import Recipe, refuse_other_recipe
from leanloop.training.resume import changed_secrets, fixed_settings, refuse_own_loop
from leanloop.vision.images.colour import PixelRules
from leanloop.vision.images.folder import ImageFiles, Index
from leanloop.vision.images.normalize import Normalize
from leanloop.vision.images.notes import Reading, as_is, with_readings
from leanloop.vision.images.questions.pixels import ask_about_pixels

# Options that would make timm or torchvision read a file or a URL.
_LOADING_OPTIONS = ("pretrained", "checkpoint_path", "cache_dir", "weights")


@dataclass
class Trained:
    cfg: Config  # the caller's, with the checkpoint's architecture and preprocessing
    path: Path
    saved: Checkpoint
    model: nn.Module
    recipe: Recipe

    @property
    def classes(self) -> list[str]:
        return list(self.saved["classes"])

    @property
    def settings(self) -> dict[str, Any]:
        """The run's own, as far as they were fixed."""
        return dict(self.saved["training"]["settings"])

    @property
    def kind(self) -> TaskKind:
        kind: TaskKind = self.saved["task"]["kind"]
        return kind

    @property
    def has_own_datasets(self) -> bool:
        """Whether the command names the same Datasets as the run did."""
        named = concealed(self.cfg, "data.datasets", self.cfg.data.datasets)
        return bool(comparable(named) == comparable(self.settings["data.datasets"]))

    def precision(self, device: torch.device) -> str:
        """The run's own, so that its scores repeat. fp32 stands in where the device lacks that."""
        if self.cfg.trainer.precision != "auto":
            return self.cfg.trainer.precision
        own: str = self.saved["precision"]
        return own if own == best_precision(device) else "fp32"

    def files(self, base: Path, index: Index) -> ImageFiles:
        # If the run saw 16-bit or float images, a dark one must stay as dark as it was then.
        is_range_known = (self.saved["trained_on"] or {}).get("has_deep_images", False)
        ask_about_pixels(base, (path for path, _ in index), self.cfg.data, is_range_known)
        prepare, about = preparation(self.cfg, self.saved), (self.kind, len(self.classes))
        return PreparedFiles(
            str(base), index, prepare.framing, PixelRules.of(self.cfg.data), *about, prepare=prepare
        )

    def answers(self, logits: Tensor) -> Tensor:
        """A probability for each class, or each target in its own units."""
        if self.kind == "regression":
            mean, std = (logits.new_tensor(self.saved["task"][key]) for key in ("mean", "std"))
            return logits * std + mean
        return logits.sigmoid() if self.kind == "multilabel" else logits.softmax(1)

    def classifier(self, device: torch.device) -> Callable[[Any], Tensor]:
        """From a batch to a score for each class, as the run's task works them out."""
        cfg, steps = self.cfg, self.saved["preprocessing"]
        memory = cfg.memory.preallocate, cfg.memory.limit
        normalize = Normalize(steps["mean"], steps["std"], *memory, is_channels_last(cfg))
        task: Any = self.recipe.build_task(
            _with_task(cfg, self.saved, self.path), self.classes, normalize, device
        )
        if not hasattr(task, "logits"):
            raise _no_classifier(self.path)
        if isinstance(task, Stateful):
            load_state("task", task, state_in(self.saved, "task"))
        if isinstance(task, nn.Module):
            task.eval()
        # A borrowed model may have more outputs than there are classes.
        return lambda batch: task.logits(self.model, batch)[:, : len(self.classes)].float()

    def logits(
        self, source: Source, split: str, guard: Guard, skipped_list: Path
    ) -> Iterator[tuple[Batch, Tensor]]:
        """Each batch with its logits, on the CPU."""
        with lifted():  # a GPU's driver reserves far more than it uses
            hardware = set_up_hardware(self.cfg)
        hardware = replace(hardware, precision=self.precision(hardware.device))
        classify = self.classifier(hardware.device)
        data, device = Data({split: source}, self.classes), hardware.device
        with (
            new_log(skipped_list),
            fitted_pass(self.cfg, self._footprint(data, hardware, guard), guard, split) as cfg,
            closing(open_loader(cfg, data, device, 1, skipped_list, guard.workers)) as loader,
            progress_bar("Reading", total=len(source), unit=" images") as bar,
        ):
            reuse_freed_memory(keeps_freed(cfg))
            if device.type != "cpu":
                guard.stop_bounding()
            self.model.to(device)
            for batch in loader.batches(split, one_pass(len(source), cfg.loader.batch_size)):
                if batch.size:
                    with torch.no_grad(), hardware.autocast():
                        logits = classify(batch.to(device))
                    yield batch, logits.cpu()
                bar.update(batch.size + len(batch.skipped))

    def _footprint(self, data: Data, hardware: Hardware, guard: Guard) -> Footprint:
        cfg, held = self.cfg.replace({"data.cache": "none"}), read_tree().held
        now = Snapshot(guard.room(held), held, held, hardware)
        footprint = loading_footprint(cfg, data, self.model, now)
        example, dtype = first_sample(data, cfg.seed), DTYPES[hardware.precision]
        size, normalize = cfg.loader.batch_size, normalizer(cfg, None)
        measure = partial(trace, inference, self.model, example, size, dtype, normalize)
        room = None if cfg.model.maker in BUILT_IN else max(0, now.room.available)
        each = activation_bytes(measure, room) if example.size else 0
        return replace(footprint, cache=0, activations=lambda way: each)


def load_trained(cfg: Config, recipe: Recipe, any_task: bool = False) -> Trained:
    if not cfg.checkpoint:
        raise UserError("Name the weights with checkpoint=RUN or checkpoint=FILE.")
    path = checkpoint_in(cfg.checkpoint)
    saved = read_checkpoint(path)
    refuse_own_loop(saved)
    refuse_other_recipe(saved, recipe)
    saved["data"] = with_paths_from_environment(saved["data"])
    if changed := [k for k in changed_secrets(saved, cfg) if k.startswith(("model.", "task."))]:
        text = f"{first_few(changed)} has another value than in the run. Give the run's own."
        reading = Reading("If it does not affect the model", as_is(cfg.data, "changed_secrets"))
        raise UserError(with_readings(text, [reading]))
    if not any_task:
        _with_task(cfg, saved, path)
    preprocessing, layout = saved["preprocessing"], cfg.model.channels_last
    if layout == "auto" and not on_mps(cfg.trainer.device):
        layout = saved["input"]["channels_last"]
    changes = {
        **_architecture(cfg, saved, path),
        "model.activations": "standard" if cfg.model.activations == "standard" else "auto",
        "model.channels_last": layout,
        **{key: preprocessing[name] for name, key in PREPROCESSING.items()},
        "data.value_range": cfg.data.value_range or preprocessing["value_range"],
        "data.resize_arrays": saved["training"]["settings"]["data.resize_arrays"],
        "data.as_is": list(dict.fromkeys(saved["data"]["as_is"] + cfg.data.as_is)),
    }
    cfg = cfg.replace(changes).without_weights()
    model = recipe.build_model(cfg, len(saved["classes"]))
    load_state("model", model, saved["model"])
    return Trained(cfg, path, saved, model.eval(), recipe)


def load_pretrained(cfg: Config, recipe: Recipe) -> Trained:
    """The model that a run would start from, for its embeddings. Its head has learned nothing."""
    if not (cfg.model.pretrained or cfg.model.weights or cfg.model.maker not in BUILT_IN):
        raise UserError("Embeddings need weights. Give checkpoint=RUN or model.pretrained=true.")
    cfg, classes = cfg.replace({"task.target": None, "task.name": "classification"}), ["0", "1"]
    model = recipe.build_model(cfg, len(classes), classes)
    as_if_saved = {
        "classes": classes,
        "task": {"logits": "plain", "kind": "classification"},
        "preprocessing": input_statistics(model, cfg.data.channels),
        "input": {"center_crop": True},
        "precision": "bf16",  # where the hardware has it
        "trained_on": None,
        "training": {"settings": fixed_settings(cfg)},
    }
    return Trained(cfg, Path(), as_if_saved, model.eval(), recipe)


def _architecture(cfg: Config, saved: Checkpoint, path: Path) -> dict[str, Any]:
    about, target = saved["architecture"], saved["training"]["settings"]["model._target_"]
    changes = {f"model.{key}": about[key] for key in ("name", "dropout")}
    if cfg.model.target == GIVEN:
        return changes
    if target:
        if target != GIVEN:
            return {"model": _as_saved("model", cfg, target, about["options"], path)} | changes
        if not cfg.model.target:
            raise UserError(
                f"{path} is of a model that was given in Python. Name its class with "
                "model._target_=, or use leanloop.load_model(path, model=...)."
            )
        return changes
    if (builder := about["builder"]) not in (*BUILT_IN, cfg.model.builder):
        raise UserError(
            f"{path} was built by your own code. To run it, add model.builder={builder}."
        )
    options = {k: v for k, v in about["options"].items() if not k.startswith(_LOADING_OPTIONS)}
    options = given_again(cfg, "model.options", options)
    return changes | {"model.target": None, "model.builder": builder, "model.options": options}


def _with_task(cfg: Config, saved: Checkpoint, path: Path) -> Config:
    """The settings of a task that gives the run's logits. Its own code is needed only at times."""
    settings = saved["training"]["settings"]
    name, target = settings["task.name"], settings["task._target_"]
    logits = saved["task"]["logits"]
    cfg = cfg.replace({"task.metric": "auto"})
    if not logits:
        raise _no_classifier(path)
    if logits == "plain":
        return cfg.replace({"task.target": None, "task.name": "classification"})
    options = settings["task.options"]
    if target:
        arguments = settings["task arguments"] | options
        return cfg.replace({"task": _as_saved("task", cfg, target, arguments, path)})
    if cfg.task.name != name:
        raise UserError(f"{path} was trained with your own task. To run it, add task.name={name}.")
    return cfg.replace({"task.options": given_again(cfg, "task.options", options)})


def _as_saved(
    section: str, cfg: Config, target: str, saved: dict[str, Any], path: Path
) -> Pluggable:
    """With the checkpoint's arguments. Text might name code, so it must have been given again."""
    texts = [k for k, v in saved.items() if any(isinstance(x, str) for x in tree_leaves(v))]
    named: Pluggable = getattr(cfg, section)
    given = concealed(cfg, section, named.model_extra or {})
    given |= concealed(cfg, f"{section}.options", named.options)
    wanted = [] if named.target else [f"{section}._target_={target}"]
    wanted += overrides_for(f"{section}.options", {key: saved[key] for key in texts}, given)
    if wanted:
        raise UserError(
            f"{path} was made by your own code, which a checkpoint is not trusted to name. To run "
            f"it, add the run's experiment, or {for_shell(*wanted)}"
        )
    return named.with_arguments(saved | {key: named.arguments[key] for key in texts})


def _no_classifier(path: Path) -> UserError:
    return UserError(
        f"This is for classifiers, and the task of {path} has no logits(model, batch). Its scores "
        "are in the run's summary.json, and leanloop export gives its weights."
    )
