"""One combination of `leanloop compare`, run in a process of its own."""

import hashlib
import sys
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from leanloop.config import Config
from leanloop.data.loader import Loader
from leanloop.data.order import one_pass, plan_steps
from leanloop.data.sampler import Shuffled
from leanloop.data.source import Data, Machine
from leanloop.errors import Stop
from leanloop.files import read_rows, write_json
from leanloop.images.folder import ImageFiles, Index, open_folder
from leanloop.masking import scrubbed
from leanloop.memory.monitor import MemoryMonitor
from leanloop.memory.rows import device_peak
from leanloop.overrides import load_config
from leanloop.recipe.data import build_data, build_loader
from leanloop.recipe.tasks import label_kind
from leanloop.tools.rehearsal import bytes_per_worker, rehearsal

WARM_UP_STEPS = 2
ENTRIES_A_VISIT = 1000


@dataclass
class IndexWalk:
    """Reads each index entry once, in shuffled order, as an epoch would, but decodes nothing."""

    index: Index
    fingerprint: str = ""

    def __len__(self) -> int:
        return -(-len(self.index) // ENTRIES_A_VISIT)

    def load(self, index: int, rng: np.random.Generator) -> int:
        positions = range(len(self.index))[index * ENTRIES_A_VISIT :][:ENTRIES_A_VISIT]
        return sum(len(self.index[n][0]) for n in map(Shuffled(len(self.index), 0), positions))


def open_walkable(cfg: Config, machine: Machine) -> Data:
    data = open_folder(
        cfg.data, cfg.augment, cfg.memory, machine, label_kind(cfg) or "classification"
    )
    train = data.splits["train"]
    assert isinstance(train, ImageFiles)
    data.splits = {**data.splits, "index": IndexWalk(train.index)}
    return data


def run_trial(cfg: Config) -> dict[str, Any]:
    steps = cfg.trainer.max_steps or cfg.compare.steps
    if cfg.data.repeat_to and cfg.data.source == "folder" and not cfg.data.datasets:
        cfg = cfg.replace({"data.source": "leanloop.tools.trial.open_walkable"})
    return _loader_alone(cfg, steps) if cfg.compare.loader_only else _with_model(cfg, steps)


def _with_model(cfg: Config, steps: int) -> dict[str, Any]:
    with rehearsal(cfg, WARM_UP_STEPS + steps) as trainer:
        run = trainer.run
        for batches in run.steps(trainer.loader):
            trainer.train_step(batches)
            if run.step < WARM_UP_STEPS:
                run.meter.restart()
        *_, row = read_rows(run.folder / "metrics.jsonl")
        result = _digest(trainer.model.state_dict().values())
        return _figures(
            trainer.data, trainer.loader, run.monitor, row["samples_per_second"], result
        )


def _loader_alone(cfg: Config, steps: int) -> dict[str, Any]:
    with MemoryMonitor() as monitor:
        data = build_data(cfg)
        plan = plan_steps(cfg.loader, data, cfg.trainer.accumulate_steps)
        with closing(build_loader(cfg, data)) as loader:
            # Every worker has delivered a batch before the timing starts.
            warm = max(WARM_UP_STEPS, loader.workers.count)
            batches = loader.batches("train", plan.batches(range(warm)))
            digests = [_digest(tree_leaves(batch.data)) for batch in batches]
            began = time.perf_counter()
            batches = loader.batches("train", plan.batches(range(warm, warm + steps)))
            samples = sum(batch.size for batch in batches)
            speed = samples / (time.perf_counter() - began)
            return _figures(data, loader, monitor, speed, "".join(digests[:WARM_UP_STEPS]))


def _figures(
    data: Data, loader: Loader, monitor: MemoryMonitor, speed: float, result: str
) -> dict[str, Any]:
    if "index" in data.splits:
        for _ in loader.batches("index", one_pass(len(data.splits["index"]), 1)):
            pass
    return {
        "steady_bytes": monitor.mark("end")["held_bytes"],
        "peak_bytes": monitor.peak_bytes,
        "device_bytes": max(map(device_peak, monitor.stages.values())),
        "worker_bytes": bytes_per_worker(loader),
        "samples_per_second": speed,
        "result": result,
    }


def _digest(tensors: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor):
            digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


if __name__ == "__main__":
    try:
        figures = run_trial(load_config(*sys.argv[2:]))
    except (Stop, MemoryError) as error:
        figures = {"error": scrubbed(str(error))}
    write_json(Path(sys.argv[1]), figures)
