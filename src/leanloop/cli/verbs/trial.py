"""One combination of `leanloop compare`, run in a process of its own."""

import hashlib
import logging
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from leanloop.config.overrides import load_config
from leanloop.config.schema import Config
from leanloop.data.loader import Loader
from leanloop.data.order import one_pass
from leanloop.data.sampler import Shuffled
from leanloop.data.source import Data
from leanloop.memory.measure import read_process
from leanloop.memory.monitor import MemoryMonitor
from leanloop.memory.rows import device_peak
from leanloop.parts.data import open_loader, plan_steps
from leanloop.run.guard import guarded
from leanloop.store.files import read_rows, write_json
from leanloop.system.console import log
from leanloop.system.errors import Stop
from leanloop.system.masking import scrubbed
from leanloop.training.job import claiming
from leanloop.training.recipe import Recipe
from leanloop.training.run import TrainingRun
from leanloop.vision.images.folder import ImageFiles, Index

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


def _with_index_walk(cfg: Config, data: Data) -> Data:
    if cfg.data.repeat_to and isinstance(train := data.splits["train"], ImageFiles):
        data.splits = {**data.splits, "index": IndexWalk(train.index)}
    return data


class _WalkingRun(TrainingRun):
    def begin(self, data: Data) -> None:
        super().begin(_with_index_walk(self.cfg, data))


def _with_model(cfg: Config, recipe: Recipe, steps: int) -> dict[str, Any]:
    log.setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        cfg = cfg.replace(_only_steps(WARM_UP_STEPS + steps) | {"run_dir": folder})
        with claiming(cfg) as claim, _WalkingRun(cfg, claim) as run:
            trainer = recipe.Trainer(run)
            for batches in run.steps(trainer.loader):
                trainer.train_step(batches)
                if run.step < WARM_UP_STEPS:
                    run.meter.restart()
            *_, row = read_rows(run.folder / "metrics.jsonl")
            speed, result = row["samples_per_second"], _digest(trainer.model.state_dict().values())
            return _figures(trainer.data, trainer.loader, run.monitor, speed, result)


def _only_steps(steps: int) -> dict[str, Any]:
    """The settings under which `run.steps()` gives this many, with no save or log row between."""
    return {
        **{f"trainer.{key}": steps for key in ("max_steps", "eval_every", "log_every")},
        **{f"trainer.{key}": None for key in ("stop_after", "checkpoint_every")},
        "trainer.checkpoint_minutes": float("inf"),
        "trainer.report": False,
        "logger": {},
        "memory.fit": "off",
    }


def _loader_alone(cfg: Config, recipe: Recipe, steps: int) -> dict[str, Any]:
    with guarded(cfg.memory.limit, "loading", may_replace_workers=False, probe=False) as guard:
        data = _with_index_walk(cfg, recipe.build_data(cfg))
        plan = plan_steps(cfg, data)
        with closing(open_loader(cfg, data, supervisor=guard.workers)) as loader:
            # Every worker has delivered a batch before the timing starts.
            warm = max(WARM_UP_STEPS, loader.workers.count)
            batches = loader.batches("train", plan.batches(range(warm)))
            digests = [_digest(tree_leaves(batch.data)) for batch in batches]
            began = time.perf_counter()
            batches = loader.batches("train", plan.batches(range(warm, warm + steps)))
            samples = sum(batch.size for batch in batches)
            speed = samples / (time.perf_counter() - began)
            return _figures(data, loader, guard.monitor, speed, "".join(digests[:WARM_UP_STEPS]))


def _figures(
    data: Data, loader: Loader, monitor: MemoryMonitor, speed: float, result: str
) -> dict[str, Any]:
    if "index" in data.splits:
        for _ in loader.batches("index", one_pass(len(data.splits["index"]), 1)):
            pass
    workers = [read_process(pid)[0].private for pid in loader.pool.current.pids]
    return {
        "steady_bytes": monitor.mark("end")["held_bytes"],
        "peak_bytes": monitor.peak_bytes,
        "device_bytes": max(map(device_peak, monitor.stages.values())),
        "worker_bytes": sum(workers) // max(1, len(workers)),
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
    recipe_name, output, *overrides = sys.argv[1:]
    try:
        cfg, recipe = load_config(*overrides), cast(Recipe, import_module(recipe_name))
        trial = _loader_alone if cfg.compare.loader_only else _with_model
        figures = trial(cfg, recipe, cfg.trainer.max_steps or cfg.compare.steps)
    except (Stop, MemoryError) as error:
        figures = {"error": scrubbed(str(error))}
    write_json(Path(output), figures)
