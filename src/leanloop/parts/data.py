"""The data that `data` names, and the loader that `loader` describes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from leanloop.config.plugins import locate
from leanloop.config.schema import Config, TaskKind
from leanloop.config.unread import refuse_unread, watching
from leanloop.data.loader import CPU, Loader, first_sample
from leanloop.data.order import StepPlan
from leanloop.data.pinning import Pinner
from leanloop.data.renewal import Supervisor
from leanloop.data.skipped import SkipLog
from leanloop.data.source import Data, Machine
from leanloop.data.workers import WorkerSettings, choose_workers, wanted_workers
from leanloop.memory import gpu
from leanloop.memory.sizes import MIB, format_size
from leanloop.system.console import log
from leanloop.system.errors import UserError
from leanloop.vision.images.datasets import open_datasets
from leanloop.vision.images.folder import open_folder
from leanloop.vision.images.stream import open_stream


def open_data(cfg: Config, machine: Machine, label_kind: Any) -> Data:
    """`label_kind` says how labels are read, and is None for a task that takes whole samples."""
    with watching(cfg, "data", "augment") as unread:
        data = _open(cfg, machine, label_kind)
        if unread():  # a source may read a setting only when it loads
            first_sample(data, cfg.seed)
        keys = machine.once(unread)
    reader = "your Dataset" if cfg.data.datasets else f"data.source={cfg.data.source}"
    refuse_unread(cfg, keys, reader)
    return data


def _open(cfg: Config, machine: Machine, label_kind: TaskKind | None) -> Data:
    if cfg.data.num_classes == 1 and cfg.task.maker == "classification":
        raise UserError("data.num_classes=1 leaves nothing to classify. Use 2 or more.")
    if cfg.data.datasets:
        return open_datasets(cfg, machine, label_kind)
    if cfg.data.source == "folder":
        return open_folder(
            cfg.data, cfg.augment, cfg.memory, machine, label_kind or "classification"
        )
    if cfg.data.source == "stream":
        return open_stream(cfg)
    open_source = locate("data.source", cfg.data.source, "folder, stream")
    data: Data = open_source(cfg, machine)
    return data


def open_loader(
    cfg: Config,
    data: Data,
    device: torch.device = CPU,
    ranks_on_machine: int = 1,
    skipped_list: Path | None = None,
    supervisor: Supervisor | None = None,
) -> Loader:
    for stream in data.streams.values():
        stream.batch_size = cfg.loader.batch_size
    batch_bytes = first_sample(data, cfg.seed).nbytes * cfg.loader.batch_size
    workers = choose_workers(workers_for(cfg, ranks_on_machine), batch_bytes, ranks_on_machine)
    if data.streams and workers.count > 1:
        log.info("A stream is read in order, so it gets one worker.")
        workers = replace(workers, count=1)
    _warn_of_copies(data, workers)
    if cfg.loader.pin_memory is True and not gpu.is_gpu(device):
        log.warning(f"loader.pin_memory=true does nothing on {device.type}, so it is off.")
    return Loader(
        data,
        cfg.seed,
        SkipLog(skipped_list, cfg.data.on_error, cfg.data.max_skipped),
        workers,
        balanced=cfg.loader.balanced,
        timeout=cfg.loader.timeout,
        pinner=Pinner(device) if cfg.loader.pin_memory and gpu.is_gpu(device) else None,
        supervisor=supervisor,
    )


def workers_for(cfg: Config, ranks_on_machine: int = 1) -> WorkerSettings:
    count, prefetch = cfg.loader.num_workers, cfg.loader.prefetch_factor
    return wanted_workers(count, prefetch, cfg.loader.start_method, ranks_on_machine)


def plan_steps(cfg: Config, data: Data, rank: int = 0, world_size: int = 1) -> StepPlan:
    size, by_epoch = len(data.splits["train"]), cfg.loader.sampling == "epoch"
    accumulate_steps = cfg.trainer.accumulate_steps
    return StepPlan(size, cfg.loader.batch_size, accumulate_steps, by_epoch, rank, world_size)


def _warn_of_copies(data: Data, workers: WorkerSettings) -> None:
    count, method = workers.count, workers.start_method
    each = sum(index.copy_per_worker(method == "fork") for index in data.indexes)
    if each * count > 50 * MIB:
        log.warning(
            f"With data.storage={data.indexes[0].storage} and {method}, each worker copies the "
            f"index: about {format_size(each)} each, {format_size(each * count)} in all. "
            "Use data.storage=mmap."
        )
