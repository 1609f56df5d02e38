"""How the data and its loader are built."""

from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from leanloop.config import Config
from leanloop.console import log
from leanloop.data.batch import Batch
from leanloop.data.loader import CPU, Loader, first_sample
from leanloop.data.renewal import Supervisor
from leanloop.data.skipped import SkipLog
from leanloop.data.source import Data, Machine
from leanloop.data.unread import refuse_unread, watching
from leanloop.errors import UserError
from leanloop.images.datasets import open_datasets
from leanloop.images.folder import open_folder
from leanloop.images.normalize import Normalize
from leanloop.images.stream import open_stream
from leanloop.memory.buffers import describe_buffer
from leanloop.plugins import locate
from leanloop.recipe.model import normalizer
from leanloop.recipe.tasks import label_kind

ALONE = Machine()


def build_data(cfg: Config, machine: Machine = ALONE) -> Data:
    with watching(cfg, "data", "augment") as unread:
        data = _open(cfg, machine)
        if unread():  # a source may read a setting only when it loads
            first_sample(data, cfg.seed)
        keys = machine.once(unread)
    reader = "your Dataset" if cfg.data.datasets else f"data.source={cfg.data.source}"
    refuse_unread(cfg, keys, reader)
    return data


def _open(cfg: Config, machine: Machine) -> Data:
    if cfg.data.num_classes == 1 and cfg.task.maker == "classification":
        raise UserError("data.num_classes=1 leaves nothing to classify. Use 2 or more.")
    if cfg.data.datasets:
        return open_datasets(cfg, machine, label_kind(cfg))
    if cfg.data.source == "folder":
        return open_folder(
            cfg.data, cfg.augment, cfg.memory, machine, label_kind(cfg) or "classification"
        )
    if cfg.data.source == "stream":
        return open_stream(cfg)
    open_source = locate("data.source", cfg.data.source, "folder, stream")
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
    normalize = normalizer(cfg, model, cfg.memory.preallocate)
    sample = tree_leaves(example.data)[0]
    is_image = isinstance(sample, torch.Tensor) and sample.dim() == 4 and len(sample) == 1
    if is_image and device.type == "cpu":  # a GPU's allocator commits and reuses by itself
        batch = sample.expand(cfg.loader.batch_size, *sample.shape[1:])
        if size := normalize.reserve(batch):
            log.info(
                f"The buffer for normalised batches: {describe_buffer(size, cfg.memory.preallocate)}."
            )
    return normalize
