"""A run's memory as a function of its settings, from a miniature run and from shapes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch

from leanloop.config import Activations, Config
from leanloop.data.workers import WorkerSettings, fit_shared_memory, wanted_workers
from leanloop.images.folder import ImageFiles, cache_size
from leanloop.memory.machine import memory_room
from leanloop.memory.sizes import GIB, MIB
from leanloop.recipe.loop import Trainer
from leanloop.recipe.model import build_model, choose_activations, without_weights
from leanloop.tools.activations import activation_bytes
from leanloop.tools.rehearsal import bytes_per_worker, rehearsal

PROBE_BATCH = 2
PROBE_STEPS = 3
PROBE_WORKERS = 2
PROBE_INDEX = 20_000
KERNELS = 50 * MIB  # what a first step adds, for when even the miniature is too large to take one
# The heap has holes between its blocks: this share of the activations, up to a ceiling, since large
# blocks bypass it. Under memory.keep_freed they do not, and the share is larger and less certain.
HOLES, MOST_HOLES, HOLES_IF_KEPT = 0.3, 80 * MIB, 0.6


@dataclass
class Footprint:
    device: torch.device
    runtime: int
    parameters: int  # with their gradients, the optimizer's state and their average
    index: int
    index_copy: int  # in each worker
    cache: int
    worker: int
    sample: int  # as the workers send it
    activations: Callable[[Activations], int]  # for each sample, given model.activations

    def workers(self, cfg: Config) -> WorkerSettings:
        return fit_shared_memory(wanted_workers(cfg.loader), self.sample * cfg.loader.batch_size)

    def host(self, cfg: Config) -> dict[str, int]:
        workers, batch = self.workers(cfg).count, self.sample * cfg.loader.batch_size
        parts = {
            "runtime": self.runtime,
            "index": 0 if cfg.data.storage == "mmap" else self.index + workers * self.index_copy,
            "cache": self.cache if cfg.data.cache == "ram" else 0,
            "workers": workers * self.worker,
            # Each worker's samples before collating, and the trainer's last two batches.
            "batches_in_flight": (workers + 2) * batch,
        }
        if self.device.type == "cuda":  # the prefetched ones are pinned as well
            parts["batches_in_flight"] += self.workers(cfg).batches_in_flight * batch
            return parts
        step = self._step(cfg)
        live = step["activations"]
        holes = HOLES_IF_KEPT * live if cfg.memory.keep_freed else min(HOLES * live, MOST_HOLES)
        if choose_activations(cfg) == "checkpoint":  # every layer concatenates to another size
            holes *= 3
        parts["batches_in_flight"] += step.pop("float_batch")
        return parts | step | {"activations": int(live + holes)}

    def on_device(self, cfg: Config) -> dict[str, int]:
        return self._step(cfg) if self.device.type == "cuda" else {}

    def _step(self, cfg: Config) -> dict[str, int]:
        size = cfg.loader.batch_size
        return {
            "float_batch": 4 * self.sample * size,
            "parameters_and_optimizer": self.parameters,
            "activations": self.activations(choose_activations(cfg)) * size,
        }


def measure_footprint(cfg: Config) -> Footprint:
    small = _miniature(cfg)
    with rehearsal(small, PROBE_STEPS) as trainer:
        run, loader, indexes = trainer.run, trainer.loader, trainer.data.indexes
        state, per_sample = _state_bytes(trainer), activation_bytes(trainer, trainer.model)
        can_step = per_sample * PROBE_BATCH < min(GIB, memory_room()[1] // 4)
        if can_step:
            for batches in run.steps(loader):
                trainer.train_step(batches)
        worker, index = bytes_per_worker(loader), sum(each.held_bytes for each in indexes)

        # The runtime is whatever the miniature held that no other part accounts for.
        runtime = run.monitor.peak_bytes - index - loader.workers.count * worker
        if not can_step:
            runtime += KERNELS
        elif run.device.type != "cuda":
            runtime -= state + per_sample * PROBE_BATCH

    @cache
    def activations(way: Activations) -> int:
        if way == choose_activations(cfg):
            return per_sample
        other = small.replace({"model.activations": way})
        return activation_bytes(trainer, build_model(other, len(trainer.data.classes)))

    scale = (cfg.data.repeat_to or 1) / (small.data.repeat_to or 1)
    copy = sum(each.copy_per_worker(loader.workers.start_method == "fork") for each in indexes)
    return Footprint(
        device=run.device,
        runtime=runtime,
        parameters=state,
        index=int(index * scale),
        index_copy=int(copy * scale),
        cache=cache_size([s for s in trainer.data.splits.values() if isinstance(s, ImageFiles)]),
        worker=worker,
        sample=loader.example.nbytes,
        activations=activations,
    )


def _miniature(cfg: Config) -> Config:
    changes = {
        "loader.batch_size": PROBE_BATCH,
        "loader.num_workers": min(PROBE_WORKERS, wanted_workers(cfg.loader).count),
        "data.repeat_to": cfg.data.repeat_to and min(cfg.data.repeat_to, PROBE_INDEX),
        "data.cache": "none",
        "memory.limit": "auto",
        "model.activations": choose_activations(cfg),
        "trainer.accumulate_steps": 1,
        "trainer.compile": False,
    }
    return without_weights(cfg).replace(changes)


def _state_bytes(trainer: Trainer) -> int:
    cfg, parameters = trainer.run.cfg, list(trainer.objective.parameters())
    trained = sum(parameter.nbytes for parameter in parameters if parameter.requires_grad)
    moments = 1 if cfg.optimizer.name.lower() == "sgd" else 2
    copies = 2 if cfg.trainer.ema else 1
    return copies * sum(parameter.nbytes for parameter in parameters) + (1 + moments) * trained
