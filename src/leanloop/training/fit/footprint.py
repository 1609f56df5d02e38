"""A run's memory as a function of its settings, from what it holds so far and from shapes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, get_args

import torch
from torch import nn

from leanloop.config.schema import Activations, Config, TaskKind
from leanloop.data.loader import CPU, first_sample
from leanloop.data.source import Data
from leanloop.data.workers import WorkerSettings, fit_shared_memory
from leanloop.memory import gpu
from leanloop.memory.budget import START, MemoryBudget
from leanloop.memory.sizes import GIB, MIB
from leanloop.parts.data import workers_for
from leanloop.parts.hardware import DTYPES, Hardware
from leanloop.parts.model import BUILT_IN, choose_activations, evaluating, keeps_freed, normalizer
from leanloop.parts.task import split_loss
from leanloop.run.peak import CPU_KERNELS, HOLES, USABLE_ON_DEVICE, autocast_bytes, heap_holes
from leanloop.run.tracing import Work, activation_bytes, trace
from leanloop.training.fit.decoding import Decoding, sample_decoding
from leanloop.training.recipe import Recipe
from leanloop.vision.images.folder import ImageFiles, cache_size
from leanloop.vision.models.recompute import recompute_blocks

GPU_KERNELS = GIB  # on the host: the libraries that a first step loads
FORKED_WORKER = 11 * MIB  # the pages of the interpreter that it comes to write
WITHOUT_TORCHVISION = 0.8  # of the imports, for a spawned worker that needs no further transforms
LEAN_CONVOLUTION = MIB // 2  # in 16 bits on a CPU: further kernels, for its products and tiles
PINNED_BATCHES = 3  # one being received, one in use, and one whose copy is still under way


@dataclass
class Footprint:
    """Of one rank. `room` is for all the ranks on its machine."""

    room: MemoryBudget
    runtime: int  # held now, apart from the parts below
    imports: int
    lengths: dict[str, int]  # of the splits
    decoding: dict[str, Decoding]
    ranks: int = 1
    device: torch.device = CPU
    device_room: int = 0  # for tensors and workspaces, beside CUDA's own context
    weights: int = 0
    gradients: int = 0
    lean_kernels: int = 0
    training_state: int = 0  # gradients, the optimizer's moments, and copies of the weights
    index: int = 0
    index_copy: int = 0  # in each worker
    cache: int = 0
    sample: int = 0  # as the workers send it
    activations: Callable[[Activations], int] = lambda mode: 0  # for each sample

    def workers(self, cfg: Config) -> WorkerSettings:
        batch = self.sample * cfg.loader.batch_size
        return fit_shared_memory(workers_for(cfg, self.ranks), batch, self.ranks)

    def host(self, cfg: Config) -> dict[str, int]:
        workers, size = self.workers(cfg), cfg.loader.batch_size
        count, batch = workers.count, self.sample * size
        busy = {split: self._busy_workers(cfg, split) for split in self.lengths}
        decoding = (each.peak(busy[split], size) for split, each in self.decoding.items())
        parts = {
            "runtime": self.runtime + (GPU_KERNELS if gpu.is_gpu(self.device) else CPU_KERNELS),
            "index": 0 if cfg.data.storage == "mmap" else self.index + count * self.index_copy,
            "cache": self.cache if cfg.data.cache == "ram" else 0,
            "workers": self._worker_bytes(workers),
            "decoding": max(decoding, default=0),
            # A worker has its batch as samples and collated, and the trainer its last two.
            "batches_in_flight": (2 * max(busy.values()) + 2) * batch,
        }
        if gpu.is_gpu(self.device):  # torch rounds each pinned block up to a power of two
            pinned = PINNED_BATCHES * 2 ** (batch - 1).bit_length()
            return parts | {"pinned": pinned if cfg.loader.pin_memory else 0}
        step = self._step(cfg)
        live = step["activations"]
        holes = heap_holes(live)
        if keeps_freed(cfg):  # then no block bypasses the heap
            holes = int(HOLES * live)
        elif choose_activations(cfg) == "checkpoint":  # recomputing allocates ever other sizes
            holes *= 2
        if choose_activations(cfg) == "lean":
            parts["runtime"] += self.lean_kernels
        holes -= min(holes, self.gradients // 2)  # which fill some of those that backward leaves
        parts["batches_in_flight"] += step.pop("float_batch")
        return parts | step | {"activations": live + holes}

    def on_device(self, cfg: Config) -> dict[str, int]:
        batch = self.sample * cfg.loader.batch_size
        return {"batch": batch} | self._step(cfg) if gpu.is_gpu(self.device) else {}

    def total(self, cfg: Config) -> int:
        return self.ranks * sum(self.host(cfg).values()) + sum(self.on_device(cfg).values())

    def excess(self, cfg: Config, error: float = 1.0) -> tuple[int, int]:
        """By how much the host and the device would be too full, if this were `error` too low."""
        workers = self.workers(cfg)
        queued = workers.count * workers.prefetch * self.sample * cfg.loader.batch_size
        usable = self.room.held + self.room.headroom(START, self.ranks * queued)
        host = error * self.ranks * sum(self.host(cfg).values()) - usable
        device = error * sum(self.on_device(cfg).values()) - USABLE_ON_DEVICE * self.device_room
        return max(0, int(host)), max(0, int(device))

    def _busy_workers(self, cfg: Config, split: str) -> int:
        """No more can be than there are batches in a pass, or between two validations."""
        trainer, batches = cfg.trainer, -(-self.lengths[split] // cfg.loader.batch_size)
        if split == "train" and self.training_state:
            steps = trainer.eval_every or -(-batches // trainer.accumulate_steps)
            batches = min(steps, trainer.max_steps or steps) * trainer.accumulate_steps
        return min(self.workers(cfg).count, batches)

    def _worker_bytes(self, workers: WorkerSettings) -> int:
        if not workers.count:
            return 0
        if workers.start_method == "spawn":
            return workers.count * self.imports
        # Forked workers keep the old copy of the weights, once training has changed them.
        old_weights = self.weights if self.training_state else 0
        once = old_weights if workers.start_method == "fork" else self.imports
        return once + workers.count * FORKED_WORKER * (1 if workers.start_method == "fork" else 2)

    def _step(self, cfg: Config) -> dict[str, int]:
        size = cfg.loader.batch_size
        return {
            "float_batch": 4 * self.sample * size,
            "parameters_and_optimizer": self.weights + self.training_state,
            "activations": self.activations(choose_activations(cfg)) * size,
        }


@dataclass(frozen=True)
class Snapshot:
    """This process, once it has its data and its model, and before any worker starts."""

    room: MemoryBudget
    held: int
    at_start: int  # what it held before it had either
    hardware: Hardware
    ranks: int = 1
    device_room: int | None = None  # None asks the GPU


def loading_footprint(cfg: Config, data: Data, model: nn.Module, now: Snapshot) -> Footprint:
    """Everything but the activations and the training state."""
    device, method = now.hardware.device, workers_for(cfg).start_method
    folders = {name: each for name, each in data.splits.items() if isinstance(each, ImageFiles)}
    weights = sum(parameter.nbytes for parameter in model.parameters())
    index = sum(each.held_bytes for each in data.indexes)
    cache_bytes = cache_size(list(folders.values())) if folders else data.cache_bytes
    is_committed = cfg.data.cache == "ram" and cfg.memory.preallocate == "zeros"
    extras = cfg.augment.color_jitter or cfg.augment.transforms or cfg.augment.policy != "none"
    is_plain = folders and method == "spawn" and not extras
    is_gpu_here = gpu.is_gpu(device) and now.device_room is None
    return Footprint(
        room=now.room,
        runtime=now.held - weights - index - is_committed * cache_bytes,
        imports=int(now.at_start * (WITHOUT_TORCHVISION if is_plain else 1)),
        lengths={name: len(source) for name, source in data.splits.items()},
        decoding={name: _decoding(files) for name, files in folders.items()},
        ranks=now.ranks,
        device=device,
        device_room=gpu.room(device.index) if is_gpu_here else now.device_room or 0,
        weights=weights,
        index=index,
        index_copy=sum(each.copy_per_worker(method == "fork") for each in data.indexes),
        cache=cache_bytes,
        sample=first_sample(data, cfg.seed).nbytes,
    )


def training_footprint(
    cfg: Config, recipe: Recipe, data: Data, model: nn.Module, now: Snapshot
) -> Footprint:
    footprint = loading_footprint(cfg, data, model, now)
    trained = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    footprint.gradients = trained
    moments = 1 if (cfg.optimizer.target or cfg.optimizer.name).lower().endswith("sgd") else 2
    footprint.training_state = (1 + moments) * trained + bool(cfg.trainer.ema) * footprint.weights
    if now.hardware.precision != "fp32":
        footprint.training_state += autocast_bytes(model, now.hardware.device.type == "cpu")
        convolutions = sum(isinstance(each, nn.Conv2d) for each in model.modules())
        footprint.lean_kernels = convolutions * LEAN_CONVOLUTION

    @cache
    def activations(mode: Activations) -> int:
        traced, recompute = model, False
        if mode != choose_activations(cfg):
            if cfg.model.maker == "densenet" or mode == "standard":
                other = cfg.without_weights().replace({"model.activations": mode})
                traced = recipe.build_model(other, len(data.classes), data=data)
            else:
                recompute = True
        work = _training_step(cfg, recipe, data.classes, recompute)
        dtype = DTYPES[now.hardware.precision]
        example, size = first_sample(data, cfg.seed), max(2, cfg.loader.batch_size)
        is_ours = cfg.model.maker in BUILT_IN and cfg.task.maker in get_args(TaskKind)
        room = None if is_ours else max(0, now.room.headroom(START)) // now.ranks
        measure = partial(trace, work, traced, example, size, dtype, normalizer(cfg, None))
        return activation_bytes(measure, room)

    footprint.activations = activations
    return footprint


def _decoding(files: ImageFiles) -> Decoding:
    framing = files.applied_framing
    return sample_decoding(
        files.base, files.index, max(framing.shape) if framing.is_draft else None
    )


def _training_step(cfg: Config, recipe: Recipe, classes: list[str], recompute: bool) -> Work:
    """The task's loss with its backward pass, and then its evaluation."""

    def work(model: nn.Module, batch: Any, device: torch.device, dtype: torch.dtype) -> None:
        if recompute:
            recompute_blocks(model)
        task = recipe.build_task(cfg.replace({}), classes, lambda images: images.to(dtype), device)
        split_loss(task.loss(model, batch))[0].backward()
        # A built-in task's evaluation takes less than its step, and memory.fit can shrink any.
        if cfg.task.maker not in get_args(TaskKind) and cfg.memory.fit == "off":
            with torch.no_grad(), evaluating(model, task):
                task.totals(model, batch)

    return work
