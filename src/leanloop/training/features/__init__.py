"""Training a head on what a frozen body makes of each image, which is computed only once."""

from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
from torch import Tensor, nn

from leanloop.config.schema import Config, TaskKind
from leanloop.data.loader import Loader
from leanloop.data.source import Unreadable
from leanloop.parts.data import open_loader
from leanloop.system.console import log
from leanloop.training.features.body import Body
from leanloop.training.features.extracting import Extracted, extract
from leanloop.training.features.standardising import Standardised
from leanloop.training.run import TrainingRun
from leanloop.vision.images.folder import ImageFiles
from leanloop.vision.images.normalize import Normalize
from leanloop.vision.models.heads import head_names

USUAL_CROP_SCALE = 0.35


@dataclass
class FeatureRows:
    """A split whose samples are (features, label)."""

    files: ImageFiles
    extracted: Extracted
    fingerprint = ""
    is_random = False

    def __len__(self) -> int:
        return len(self.files)

    def labels(self) -> Any:
        return self.files.labels()

    def load(self, index: int, rng: np.random.Generator) -> tuple[Tensor, Any]:
        row, (name, target) = index % self.files.distinct, self.files.index[index]
        if reason := self.extracted.unreadable.get(row):
            raise Unreadable(name, reason)
        return self.extracted.rows[row], self.files.as_loaded(target)


def open_features(
    run: TrainingRun, loader: Loader, model: nn.Module, normalize: Normalize, optimizer: Any
) -> Loader | None:
    """A loader of features for the head, in place of `loader`. None if the whole model must run."""
    cfg, data = run.cfg, loader.data
    if not (cfg.model.freeze and cfg.model.cache_features):
        return None
    splits = {name: each for name, each in data.splits.items() if type(each) is ImageFiles}
    obstacle = _obstacle(cfg, model, has_only_files=len(splits) == len(data.splits))
    body = None if obstacle else Body.of(cfg, model, normalize, run.hardware)
    if not body:
        why = obstacle or "the model's output is not just its head's, of one vector"
        log.info(f"The frozen body runs in every step, since {why}.")
        return None
    log.info(
        "The frozen body sees each image once, so there is no augmentation. "
        "model.cache_features=false has it, and runs the body in every step."
    )
    loader.close()  # its idle workers would keep an old copy of each page that is written
    with run.stage("features"):
        rows = {name: FeatureRows(each, extract(run, body, each)) for name, each in splits.items()}
    if isinstance(body.head, nn.Linear) and body.head.bias is not None:
        Standardised(body.head, rows["train"].extracted).attach(optimizer)
    features = replace(data, splits=rows, indexes=[])
    alone = cfg.replace({"loader.num_workers": 0})  # copying a row is quicker than sending it
    return open_loader(alone, features, run.device, skipped_list=run.folder / "skipped.csv")


def _obstacle(cfg: Config, model: nn.Module, has_only_files: bool) -> str:
    augment, heads = cfg.augment, head_names(model)
    asked = {
        "augment.crop_scale": augment.crop_scale != USUAL_CROP_SCALE,
        "augment.flip": augment.flip == "both",
        "augment.color_jitter": augment.color_jitter,
        "augment.policy": augment.policy != "none",
        "augment.mixup": augment.mixup,
        "augment.transforms": augment.transforms,
        "model.dropout": cfg.model.dropout,
    }
    trained = (name for name, weight in model.named_parameters() if weight.requires_grad)
    if random := [key for key, is_asked in asked.items() if is_asked]:
        return f"{random[0]} is set"
    if not has_only_files:
        return "your own data may differ each time it is loaded"
    if cfg.task.maker not in get_args(TaskKind):
        return "your own task may need the images"
    if len(heads) != 1 or not all(name.startswith(f"{heads[0]}.") for name in trained):
        return "more than one head is trained"
    return ""
