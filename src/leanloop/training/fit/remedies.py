"""The changes that save memory, and the choice of the fewest that will do."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from leanloop.config.schema import Activations, Config
from leanloop.memory.machine import usable_cores
from leanloop.memory.sizes import format_size
from leanloop.parts.devices import on_gpu
from leanloop.parts.model import choose_activations, keeps_freed
from leanloop.run.peak import CAUTION
from leanloop.training.fit.footprint import Footprint

Changes = dict[str, Any]
AMPLE_BATCH = 16  # below this, speed and BatchNorm suffer more than they do from fewer workers
ACTIVATIONS, BATCH, WORKERS = "model.activations", "loader.batch_size", "loader.num_workers"
EVAL_BATCH = "loader.max_eval_batch_size"
NOT_KEEPING: Changes = {"memory.keep_freed": False}
AMPLE_ROOM = 1.3  # over the prediction, for memory.keep_freed=auto, whose holes are hard to foresee
# What relieves each `OutOfMemory.part`, for a shortage that the prediction did not foresee.
_HOST = ("data.storage", "memory.keep_freed", "data.cache", ACTIVATIONS)
HELPFUL_SETTINGS = {
    "index": ("data.storage",),
    "cache": ("data.cache",),
    "workers": ("data.storage", WORKERS),
    "step": (*_HOST, BATCH),
    "device": (ACTIVATIONS, BATCH),
    "main": _HOST,  # a leak, which no setting ends; these buy time
    "shared": _HOST,
}


def remedies(cfg: Config, workers: int, may_split: bool) -> list[Changes]:
    """Cheapest in speed first. Where a setting comes several times, its mildest value is first."""
    fewer = [{WORKERS: count} for count in range(workers - 1, -1, -1)]
    idle = max(0, workers - usable_cores())
    smaller = list(splits(cfg)) if may_split else []

    options: list[Changes] = []
    if cfg.data.storage != "mmap":
        options.append({"data.storage": "mmap"})
    options += [{"loader.prefetch_factor": n} for n in range(cfg.loader.prefetch_factor - 1, 0, -1)]
    options += fewer[:idle]
    if keeps_freed(cfg):
        options.append(NOT_KEEPING)
    if cfg.data.cache == "ram":
        options.append({"data.cache": "disk"})
    options += [{ACTIVATIONS: mode} for mode in _leaner_modes(cfg)]
    options += [split for split in smaller if split[BATCH] >= AMPLE_BATCH]
    options += fewer[idle:-1]
    options += [split for split in smaller if split[BATCH] < AMPLE_BATCH]
    return options + fewer[-1:]


def supported_activation_modes(cfg: Config, *modes: Activations) -> list[Activations]:
    """Those of the modes that this model can take on this device."""
    return [mode for mode in modes if choose_activations(cfg.replace({ACTIVATIONS: mode})) == mode]


def leaner_auto(cfg: Config) -> Changes:
    """What `model.activations=auto` comes to where standard would not fit, if that differs."""
    is_standard = cfg.model.activations == "auto" and choose_activations(cfg) == "standard"
    return {ACTIVATIONS: "lean"} if is_standard and supported_activation_modes(cfg, "lean") else {}


def is_tight(cfg: Config, footprint: Footprint) -> bool:
    """Whether `memory.keep_freed=auto` has to give up the speed that it would gain."""
    return cfg.memory.keep_freed == "auto" and footprint.excess(cfg, AMPLE_ROOM)[0] > 0


def splits(cfg: Config) -> Iterator[Changes]:
    """Smaller batches that keep the global batch, largest first. BatchNorm needs two samples."""
    whole = cfg.loader.batch_size * cfg.trainer.accumulate_steps
    for size in range(cfg.loader.batch_size - 1, 1, -1):
        if whole % size == 0:
            yield {BATCH: size, "trainer.accumulate_steps": whole // size}


def least_change(
    cfg: Config, footprint: Footprint, options: list[Changes], error: float
) -> Changes | None:
    """What makes `cfg` fit even if the prediction is `error` too low. None if nothing does."""

    def excess(changes: Changes) -> int:
        return sum(footprint.excess(cfg.replace(changes), error))

    changes: Changes = {}
    for option in options:
        if excess(changes | option) < excess(changes):
            changes |= option
    return None if excess(changes) else _without_needless(changes, options, excess)


def fitting(cfg: Config, footprint: Footprint, may_split: bool) -> Changes | None:
    """The changes that make `cfg` fit: {} if it fits already, and None if none are enough.

    The batch is split only if the safe changes are not enough.
    """
    if not any(footprint.excess(cfg)):
        return {}
    for split in [False, True] if may_split else [False]:
        options = remedies(cfg, footprint.workers(cfg).count, split)
        for error in (CAUTION, 1.0):
            if changes := least_change(cfg, footprint, options, error):
                return changes
    return None


def advice(cfg: Config, footprint: Footprint) -> Changes:
    """What would fit. A global batch that cannot be split evenly is rounded to one that can."""
    rounded = {BATCH: 2 ** round(math.log2(cfg.loader.batch_size))}
    for start in ({}, rounded):
        if (changes := fitting(cfg.replace(start), footprint, may_split=True)) is not None:
            return start | changes
    return {}


def next_leaner(cfg: Config, part: str, workers: int) -> list[Changes]:
    """Without a prediction: one step for each setting that relieves `part`, counts by halves."""
    most = {BATCH: cfg.loader.batch_size // 2, WORKERS: workers // 2}
    steps: dict[str, Changes] = {}
    for option in remedies(cfg, workers, may_split=True):
        key = next(iter(option))
        if key in HELPFUL_SETTINGS[part] and (key not in most or 0 < option[key] <= most[key]):
            steps.setdefault(key, option)
    return list(steps.values())


def shortfall(cfg: Config, footprint: Footprint, on_device: bool = False) -> str:
    """What does not fit, as a sentence without its end."""
    on_host = not on_device and footprint.excess(cfg)[0] > 0
    parts = footprint.host(cfg) if on_host else footprint.on_device(cfg)
    ranks, limit = footprint.ranks, footprint.room.ceiling
    if not on_host:
        ranks, limit = 1, footprint.device_room
    largest, room = max(parts, key=parts.__getitem__), format_size(limit)
    room = f"host's {room}" if on_host else f"{room} that are free on the GPU"
    return (
        f"This would take about {format_size(ranks * sum(parts.values()))} of the {room} "
        f"({largest.replace('_', ' ')}: {format_size(ranks * parts[largest])})"
    )


def one_by_one(changes: Changes) -> list[Changes]:
    """A split batch and its accumulation are one change."""
    batch = {key: changes[key] for key in (BATCH, "trainer.accumulate_steps") if key in changes}
    others = [{key: value} for key, value in changes.items() if key not in batch]
    return [*others, batch] if batch else others


def _leaner_modes(cfg: Config) -> list[Activations]:
    """`checkpoint` keeps less than `lean`, but on a CPU the holes in the heap make up for that."""
    modes = supported_activation_modes(cfg, "lean", "checkpoint")
    modes = modes if on_gpu(cfg.trainer.device) else modes[:1]
    now = choose_activations(cfg)
    return modes[modes.index(now) + 1 :] if now in modes else modes


def _without_needless(
    changes: Changes, options: list[Changes], excess: Callable[[Changes], int]
) -> Changes:
    """A later change may have made an earlier one needless. The slowest is undone first."""
    for change in reversed(one_by_one(changes)):
        without = {key: value for key, value in changes.items() if key not in change}
        milder = ({}, *(option for option in options if option.keys() == change.keys()))
        changes = next(without | each for each in milder if not excess(without | each))
    return changes
