"""A checkpoint as a model that is ready to use. Nothing that the file names is ever imported."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from leanloop.config import Config
from leanloop.console import progress_bar
from leanloop.data.batch import Batch
from leanloop.data.loader import Loader, first_sample
from leanloop.data.order import one_pass
from leanloop.data.skipped import SkipLog
from leanloop.data.source import Data, Source
from leanloop.errors import UserError
from leanloop.fit.activations import activation_bytes, inference, trace
from leanloop.fit.footprint import Footprint, Snapshot, loading_footprint
from leanloop.fit.passes import fitted_pass
from leanloop.images.folder import ImageFiles, Index
from leanloop.images.normalize import Normalize
from leanloop.memory.allocator import reuse_freed_memory
from leanloop.memory.budget import Room
from leanloop.memory.tree import read_tree
from leanloop.outputs import refuse_foreign
from leanloop.recipe.model import BUILT_IN, build_model, without_weights
from leanloop.run.checkpoints import Checkpoint, read_checkpoint
from leanloop.run.hardware import DTYPES, Hardware, set_up_hardware
from leanloop.saved import checkpoint_in

# timm options that would make it read a file or a URL.
_LOADING_OPTIONS = ("pretrained", "checkpoint_path", "cache_dir")


@dataclass
class Trained:
    cfg: Config  # the caller's, with the checkpoint's architecture and preprocessing
    path: Path
    saved: Checkpoint
    model: nn.Module

    @property
    def classes(self) -> list[str]:
        return list(self.saved["classes"])

    def files(self, base: Path, index: Index) -> ImageFiles:
        data = self.cfg.data
        return ImageFiles(
            str(base), index, data.image_size, self.cfg.augment.eval_crop, data.value_range
        )

    def logits(
        self, source: Source, split: str, skipped_list: Path
    ) -> Iterator[tuple[Batch, Tensor]]:
        """Each batch with the model's answers, on the CPU."""
        preprocessing, hardware = self.saved["preprocessing"], set_up_hardware(self.cfg.trainer)
        refuse_foreign(skipped_list, "path,split,reason")
        skipped_list.unlink(missing_ok=True)
        data, skips = Data({split: source}, self.classes), SkipLog(self.cfg.data, skipped_list)
        device = hardware.device
        with (
            fitted_pass(self.cfg, self._footprint(data, hardware), split) as (cfg, guard),
            closing(Loader(cfg.loader, data, cfg.seed, skips, device, 1, guard.workers)) as loader,
            progress_bar("Reading", total=len(source), unit=" images") as bar,
        ):
            reuse_freed_memory(cfg.memory.keep_freed)
            model, statistics = self.model.to(device), (preprocessing["mean"], preprocessing["std"])
            normalize = Normalize(*statistics, cfg.memory.preallocate, cfg.memory.limit)
            for batch in loader.batches(split, one_pass(len(source), cfg.loader.batch_size)):
                if batch.size:
                    with guard.bounding(device), torch.no_grad(), hardware.autocast():
                        logits = model(normalize(batch.to(device)[0]))
                    yield batch, logits.float().cpu()
                bar.update(batch.size + len(batch.skipped))

    def _footprint(self, data: Data, hardware: Hardware) -> Footprint:
        cfg, held = self.cfg.replace({"data.cache": "none"}), read_tree().held
        now = Snapshot(Room.now(cfg.memory.limit, held), held, held, hardware)
        footprint = loading_footprint(cfg, data, self.model, now)
        example, dtype = first_sample(data, cfg.seed), DTYPES[hardware.precision]
        measure = partial(trace, inference, self.model, example, cfg.loader.batch_size, dtype)
        room = None if cfg.model.builder in BUILT_IN else max(0, now.room.available)
        each = activation_bytes(measure, room) if example.size else 0
        return replace(footprint, cache=0, activations=lambda way: each)


def load_trained(cfg: Config, any_task: bool = False) -> Trained:
    if not cfg.checkpoint:
        raise UserError("Name the weights with checkpoint=RUN or checkpoint=FILE.")
    path = checkpoint_in(cfg.checkpoint)
    saved = read_checkpoint(path)
    if not any_task and (task := saved["training"]["settings"]["task.name"]) != "classification":
        raise UserError(
            f"This verb is for classifiers, and {path} was trained with task.name={task}. "
            "Its scores are in the run's summary.json, and leanloop export gives its weights."
        )
    architecture: dict[str, Any] = saved["architecture"]
    if (builder := architecture["builder"]) not in (*BUILT_IN, cfg.model.builder):
        raise UserError(
            f"{path} was built by your own code. To run it, add model.builder={builder}."
        )
    options = {
        k: v for k, v in architecture["options"].items() if not k.startswith(_LOADING_OPTIONS)
    }

    preprocessing = saved["preprocessing"]
    changes = {
        **{f"model.{key}": architecture[key] for key in ("builder", "name", "dropout")},
        "model.options": options,
        "model.activations": "standard",
        "data.image_size": preprocessing["image_size"],
        "data.value_range": cfg.data.value_range or preprocessing["value_range"],
        "augment.eval_crop": preprocessing["eval_crop"],
    }
    cfg = without_weights(cfg).replace(changes)
    model = build_model(cfg, len(saved["classes"]))
    model.load_state_dict(saved["model"])
    return Trained(cfg, path, saved, model.eval())
