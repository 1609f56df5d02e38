"""A run's memory as a function of its settings, from a miniature run and from shapes."""

from dataclasses import dataclass

import torch

from leanloop.config import Config
from leanloop.data.folder import ImageFiles, cache_size
from leanloop.data.loader import bytes_in
from leanloop.data.workers import Crew, fit_shared_memory, wanted_crew
from leanloop.memory.machine import memory_room
from leanloop.memory.sizes import GIB, MIB
from leanloop.models.build import build_model, choose_activations, without_initial_weights
from leanloop.tools.activations import activation_bytes
from leanloop.tools.rehearsal import bytes_per_worker, rehearsal, take_steps
from leanloop.training.hardware import DTYPES
from leanloop.training.state import Run

PROBE_BATCH = 2
PROBE_WORKERS = 2
PROBE_INDEX = 20_000
# Held memory over live tensors: the heap has holes, and more of them when large blocks are kept.
HEAP_OVERHEAD = {False: 1.0, True: 1.0}


@dataclass
class Footprint:
    device: torch.device
    runtime: int
    parameters: int  # with their gradients, the optimizer's state and their average
    index: int
    index_copy: int  # in each worker
    cache: int
    worker: int
    sample: int  # as it travels
    activations: dict[str, int]  # for each sample, by model.activations

    def crew(self, cfg: Config) -> Crew:
        return fit_shared_memory(wanted_crew(cfg.loader, 1), self.sample * cfg.loader.batch_size, 1)

    def host(self, cfg: Config) -> dict[str, int]:
        workers, batch = self.crew(cfg).workers, self.sample * cfg.loader.batch_size
        parts = {
            "runtime": self.runtime,
            "index": (self.index + workers * self.index_copy) * (cfg.data.storage != "mmap"),
            "cache": self.cache * (cfg.data.cache == "ram"),
            "workers": workers * self.worker,
            # Each worker's loose samples, and the trainer's last two batches.
            "batches_in_flight": (workers + 2) * batch,
        }
        if self.device.type == "cuda":  # the prefetched ones are pinned as well
            parts["batches_in_flight"] += self.crew(cfg).batches_in_flight * batch
            return parts
        step = self._step(cfg)
        overhead = HEAP_OVERHEAD[cfg.memory.keep_freed]
        parts["batches_in_flight"] += step.pop("float_batch")
        return parts | step | {"activations": int(step["activations"] * overhead)}

    def on_device(self, cfg: Config) -> dict[str, int]:
        return self._step(cfg) if self.device.type == "cuda" else {}

    def _step(self, cfg: Config) -> dict[str, int]:
        size = cfg.loader.batch_size
        return {
            "float_batch": 4 * self.sample * size,
            "parameters_and_optimizer": self.parameters,
            "activations": self.activations[choose_activations(cfg)] * size,
        }


def measure_footprint(cfg: Config) -> Footprint:
    small = without_initial_weights(cfg)
    small.loader.batch_size, small.trainer.accumulate_steps = PROBE_BATCH, 1
    small.loader.num_workers = min(PROBE_WORKERS, wanted_crew(cfg.loader, 1).workers)
    small.data.repeat_to = cfg.data.repeat_to and min(cfg.data.repeat_to, PROBE_INDEX)
    small.data.cache, small.memory.limit, small.model.activations = (
        "none",
        "auto",
        choose_activations(cfg),
    )  # type: ignore[assignment]
    small.trainer.compile = small.trainer.tensorboard = False
    with rehearsal(small) as run:
        dtype = DTYPES[run.learner.hardware.precision]
        each = activation_bytes(
            small, run.learner.model, run.data.classes, run.loader.example.data, dtype
        )
        state = _state_bytes(run)
        if each * PROBE_BATCH < min(GIB, memory_room()[1] // 4):
            take_steps(run, 3)
            unmeasured = 0
        else:  # even the miniature is large; allow for the state and the kernels that it would add
            unmeasured = state + 50 * MIB
        on_host = run.learner.hardware.device.type != "cuda"
        worker, index = bytes_per_worker(run.loader), sum(i.held_bytes for i in run.data.indexes)
        forked = run.loader.crew.start_method == "fork"
        index_copy = sum(i.copy_per_worker(forked) for i in run.data.indexes)
        torch.cuda.empty_cache()
        held = run.records.monitor.peak_bytes + unmeasured
        others = state * on_host + index + run.loader.crew.workers * worker
        growth = (cfg.data.repeat_to or 1) / (small.data.repeat_to or 1)
        footprint = Footprint(
            run.learner.hardware.device,
            runtime=held - others - each * PROBE_BATCH * (on_host and not unmeasured),
            parameters=state,
            index=int(index * growth),
            index_copy=int(index_copy * growth),
            cache=cache_size([s for s in run.data.splits.values() if isinstance(s, ImageFiles)]),
            worker=worker,
            sample=bytes_in(run.loader.example),
            activations={choose_activations(cfg): each},
        )
        if cfg.model.builder == "densenet" and "lean" not in footprint.activations:
            small.model.activations = "lean"
            lean = build_model(small, len(run.data.classes))
            footprint.activations["lean"] = activation_bytes(
                small, lean, run.data.classes, run.loader.example.data, dtype
            )
    return footprint


def _state_bytes(run: Run) -> int:
    parameters = list(run.learner.model.parameters())
    trained = sum(parameter.nbytes for parameter in parameters if parameter.requires_grad)
    moments = 1 if run.cfg.optimizer.name.lower() == "sgd" else 2
    copies = 2 if run.learner.average else 1
    return copies * sum(parameter.nbytes for parameter in parameters) + (1 + moments) * trained
