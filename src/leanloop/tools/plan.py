"""leanloop plan: whether a run will fit, and what to change if not."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

from tabulate import tabulate

from leanloop.config import Config, as_overrides
from leanloop.console import log
from leanloop.data.workers import wanted_workers
from leanloop.files import write_json
from leanloop.fit.footprint import Footprint, Snapshot, training_footprint
from leanloop.fit.remedies import CAUTION, advice
from leanloop.memory.allocator import release_freed_memory
from leanloop.memory.budget import Room
from leanloop.memory.machine import free_shared_memory
from leanloop.memory.sizes import MIB, format_size
from leanloop.memory.tree import read_tree
from leanloop.outputs import refuse_foreign
from leanloop.overrides import announce_demo_settings, load_config
from leanloop.recipe.data import build_data
from leanloop.recipe.model import build_model, without_weights
from leanloop.run.hardware import set_up_hardware
from leanloop.run.run_dir import choose_run_dir

LARGEST_BATCH = 2**20
PROBE_INDEX = 20_000


def main(overrides: list[str]) -> None:
    cfg = load_config(*overrides)
    announce_demo_settings(cfg)
    plan = make_plan(cfg)
    path = choose_run_dir(cfg.run_dir, "plan") / "plan.json"
    refuse_foreign(path, r'{\s*"peak_bytes".*"largest_batch"')
    write_json(path, plan)
    log.info("\n".join([*_sentences(cfg, plan), f"The figures are in {path}"]))


def make_plan(cfg: Config) -> dict[str, Any]:
    footprint = _measure(cfg)

    def account(parts: dict[str, int], limit: int) -> dict[str, Any]:
        return {"peak_bytes": sum(parts.values()), "limit_bytes": limit, "parts": parts}

    largest, device_room = _largest_batch(cfg, footprint), footprint.device_room
    return account(footprint.host(cfg), footprint.room.ceiling) | {
        "fits": not any(footprint.excess(cfg)),
        "device": account(footprint.on_device(cfg), device_room) if device_room else None,
        "shared_memory": _shared_memory(cfg, footprint),
        "largest_batch": largest,
        "same_global_batch": _keeping_global_batch(cfg, largest),
        "advice": as_overrides(advice(cfg, footprint)),
    }


def _measure(cfg: Config) -> Footprint:
    """The data is built without its cache and with a short index, since they might not fit."""
    entries = cfg.data.repeat_to and min(cfg.data.repeat_to, PROBE_INDEX)
    small = without_weights(cfg).replace({"data.repeat_to": entries, "data.cache": "none"})
    hardware, at_start = set_up_hardware(cfg.trainer), read_tree().main.anonymous
    data = build_data(small)
    model = build_model(small, len(data.classes), data=data)
    release_freed_memory()
    held = read_tree().held
    now = Snapshot(Room.now(cfg.memory.limit, held), held, at_start, hardware)
    footprint = training_footprint(small, data, model, now)
    scale = (cfg.data.repeat_to or 1) / (entries or 1)
    footprint.index = int(footprint.index * scale)
    footprint.index_copy = int(footprint.index_copy * scale)
    footprint.lengths["train"] = round(footprint.lengths["train"] * scale)
    return footprint


def _shared_memory(cfg: Config, footprint: Footprint) -> dict[str, Any]:
    wanted, used = wanted_workers(cfg.loader), footprint.workers(cfg)
    overrides = [f"loader.num_workers={used.count}", f"loader.prefetch_factor={used.prefetch}"]
    return {
        "needed_bytes": wanted.batches_in_flight * footprint.sample * cfg.loader.batch_size,
        "free_bytes": free_shared_memory(),
        "fits": used == wanted,
        "overrides": [] if used == wanted else overrides,
    }


def _largest_batch(cfg: Config, footprint: Footprint) -> int:
    def is_too_large(size: int) -> bool:
        error = CAUTION if size != cfg.loader.batch_size else 1
        return any(footprint.excess(cfg.replace({"loader.batch_size": size}), error))

    largest = bisect_left(range(1, LARGEST_BATCH), True, key=is_too_large)
    return largest if is_too_large(cfg.loader.batch_size) else max(largest, cfg.loader.batch_size)


def _keeping_global_batch(cfg: Config, largest: int) -> dict[str, int]:
    whole = cfg.loader.batch_size * cfg.trainer.accumulate_steps
    size = next((n for n in range(min(largest, whole), 0, -1) if whole % n == 0), None)
    return {"loader.batch_size": size, "trainer.accumulate_steps": whole // size} if size else {}


def _sentences(cfg: Config, plan: dict[str, Any]) -> Iterator[str]:
    for name, figures in (("host", plan), ("device", plan["device"])):
        if figures:
            totals = {"peak": figures["peak_bytes"], "limit": figures["limit_bytes"]}
            parts = figures["parts"] | totals
            lines = [(part.replace("_", " "), round(size / MIB)) for part, size in parts.items()]
            yield tabulate(lines, (name, "MiB"), intfmt=",") + "\n"
    if plan["fits"]:
        yield "It fits."
    elif plan["advice"]:
        yield f"It does not fit. It would with: {' '.join(plan['advice'])}"
    else:
        yield "It cannot fit. Raise memory.limit, or shrink the model or data.image_size."
    if largest := plan["largest_batch"]:
        same = " ".join(f"{key}={value}" for key, value in plan["same_global_batch"].items())
        yield f"The largest batch that fits is {largest:,}. For your global batch: {same}"
    shared = plan["shared_memory"]
    if shared["free_bytes"] is not None:
        needed, free = format_size(shared["needed_bytes"]), format_size(shared["free_bytes"])
        yield f"/dev/shm: {needed} needed, {free} free."
    if not shared["fits"]:
        yield f"Raise Docker's --shm-size, or the run will use {' '.join(shared['overrides'])}."
    if cfg.trainer.compile:
        yield "This is for the uncompiled model. The compiler's own memory is not included."
