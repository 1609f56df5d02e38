"""How the data and its loader are built."""

from functools import partial
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from leanloop.config import Config, DataConfig
from leanloop.console import log
from leanloop.data.batch import Batch
from leanloop.data.generated import Stream, taking_rng
from leanloop.data.loader import CPU, Loader
from leanloop.data.renewal import Supervisor
from leanloop.data.skipped import SkipLog
from leanloop.data.source import Data, Machine
from leanloop.errors import UserError
from leanloop.images import demo
from leanloop.images.folder import open_folder
from leanloop.images.normalize import Normalize
from leanloop.memory.buffers import describe_buffer
from leanloop.plugins import locate
from leanloop.recipe.model import input_statistics

ALONE = Machine()


def build_data(cfg: Config, machine: Machine = ALONE) -> Data:
    if cfg.data.source == "folder":
        return open_folder(cfg.data, cfg.augment, cfg.memory, machine)
    if cfg.data.source == "stream":
        return _open_stream(cfg.data, has_labels=cfg.task.name == "classification")
    open_source = locate("data.source", cfg.data.source, "folder, stream")
    with cfg.editable():
        data: Data = open_source(cfg, machine)
    return data


def build_loader(
    cfg: Config,
    data: Data,
    device: torch.device = CPU,
    machine: Machine = ALONE,
    run_dir: Path | None = None,
    supervisor: Supervisor | None = None,
) -> Loader:
    skips = SkipLog(cfg.data, run_dir and run_dir / "skipped.csv")
    return Loader(cfg.loader, data, cfg.seed, skips, device, machine.ranks, supervisor)


def build_normalize(
    cfg: Config, model: torch.nn.Module, example: Batch, device: torch.device
) -> Normalize:
    """The float batch is allocated now, so that a shortage shows before the first step."""
    mean, std = input_statistics(model).values()
    normalize = Normalize(mean, std, cfg.memory.preallocate, cfg.memory.limit)
    sample = tree_leaves(example.data)[0]
    if isinstance(sample, torch.Tensor) and sample.dim() == 4 and len(sample) == 1:
        batch = sample.to(device).expand(cfg.loader.batch_size, *sample.shape[1:])
        if size := normalize.reserve(batch):
            log.info(f"Float batch: {describe_buffer(size, cfg.memory.preallocate)}.")
    return normalize


def _open_stream(cfg: DataConfig, has_labels: bool) -> Data:
    classes = [str(number) for number in range(cfg.num_classes)]
    if cfg.function != "demo":
        make = taking_rng(locate("data.function", cfg.function, "demo"))
    elif cfg.num_classes == len(demo.CLASSES):
        make, classes = partial(demo.draw_sample, size=cfg.image_size), list(demo.CLASSES)
    else:
        raise UserError(
            f"The demo makes {len(demo.CLASSES)} classes. Set data.num_classes to that."
        )
    labels = cfg.num_classes if has_labels else None
    lengths = {"train": cfg.train_samples, "val": cfg.val_samples}
    splits = {name: Stream(make, length, cfg.function, labels) for name, length in lengths.items()}
    return Data(splits, classes)
