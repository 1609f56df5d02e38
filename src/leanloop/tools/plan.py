"""leanloop plan: whether a run will fit, and what to change if not."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tabulate import tabulate

from leanloop.advice import leanest_activations
from leanloop.config import Config
from leanloop.console import log
from leanloop.data.workers import wanted_workers
from leanloop.files import write_json
from leanloop.memory.machine import free_shared_memory, memory_room
from leanloop.memory.measure import read_tree
from leanloop.memory.sizes import MIB, format_size, parse_size
from leanloop.outputs import refuse_foreign
from leanloop.overrides import announce_demo_settings, load_config
from leanloop.run.guard import NEAR, safety_margin
from leanloop.run.run_dir import choose_run_dir
from leanloop.tools.footprint import Footprint, measure_footprint

LARGEST_BATCH = 2**20
Fits = Callable[[Config], bool]


def main(overrides: list[str]) -> None:
    cfg = load_config(*overrides)
    announce_demo_settings(cfg, overrides)
    plan = make_plan(cfg)
    path = choose_run_dir(cfg.run_dir, "plan") / "plan.json"
    refuse_foreign(path, r'{\s*"peak_bytes".*"largest_batch"')
    write_json(path, plan)
    log.info("\n".join([*_sentences(cfg, plan), f"The figures are in {path}"]))


def make_plan(cfg: Config) -> dict[str, Any]:
    # `usable` is where the guard would stop the run.
    if cfg.memory.limit == "auto":
        total, available = memory_room()
        limit = read_tree().held + available
        usable = limit - safety_margin(total)
    else:
        limit = parse_size(cfg.memory.limit)
        usable = int(NEAR * limit)
    footprint = measure_footprint(cfg)
    device_limit = _device_room(footprint.device)

    def fits(candidate: Config) -> bool:
        host, device = footprint.host(candidate), footprint.on_device(candidate)
        return sum(host.values()) <= usable and sum(device.values()) <= 0.9 * device_limit

    def account(parts: dict[str, int], limit: int) -> dict[str, Any]:
        return {"peak_bytes": sum(parts.values()), "limit_bytes": limit, "parts": parts}

    largest = _largest_batch(cfg, fits)
    return account(footprint.host(cfg), limit) | {
        "fits": fits(cfg),
        "device": account(footprint.on_device(cfg), device_limit) if device_limit else None,
        "shared_memory": _shared_memory(cfg, footprint),
        "largest_batch": largest,
        "same_global_batch": _keeping_global_batch(cfg, largest),
        "advice": [] if fits(cfg) else _advice(cfg, footprint, fits),
    }


def _shared_memory(cfg: Config, footprint: Footprint) -> dict[str, Any]:
    wanted, used = wanted_workers(cfg.loader), footprint.workers(cfg)
    overrides = [f"loader.num_workers={used.count}", f"loader.prefetch_factor={used.prefetch}"]
    return {
        "needed_bytes": wanted.batches_in_flight * footprint.sample * cfg.loader.batch_size,
        "free_bytes": free_shared_memory(),
        "fits": used == wanted,
        "overrides": [] if used == wanted else overrides,
    }


def _largest_batch(cfg: Config, fits: Fits) -> int:
    sizes = range(1, LARGEST_BATCH)
    return bisect_left(sizes, True, key=lambda n: not fits(cfg.replace({"loader.batch_size": n})))


def _keeping_global_batch(cfg: Config, largest: int) -> dict[str, int]:
    whole = cfg.loader.batch_size * cfg.trainer.accumulate_steps
    size = next((n for n in range(min(largest, whole), 0, -1) if whole % n == 0), None)
    return {"loader.batch_size": size, "trainer.accumulate_steps": whole // size} if size else {}


def _advice(cfg: Config, footprint: Footprint, fits: Fits) -> list[str]:
    """Overrides that fit, taking first the changes that cost least. Empty if none do."""
    workers = footprint.workers(cfg).count
    fixes: list[dict[str, Any]] = [
        {"data.storage": "mmap"},
        {"data.cache": "disk"},
        {"model.activations": leanest_activations(cfg)},
        {"memory.keep_freed": False},
        _keeping_global_batch(cfg, min(8, cfg.loader.batch_size)),
        *({"loader.num_workers": count} for count in (4, 1, 0) if count < workers),
        _keeping_global_batch(cfg, min(2, cfg.loader.batch_size)),
    ]

    def peak(changes: dict[str, Any]) -> int:
        candidate = cfg.replace(changes)
        return sum([*footprint.host(candidate).values(), *footprint.on_device(candidate).values()])

    changes: dict[str, Any] = {}
    for fix in fixes:
        if peak(changes | fix) < peak(changes):
            changes |= fix
        if fits(cfg.replace(changes)):
            if "loader.batch_size" in changes:  # no smaller than it has to be
                changes |= _keeping_global_batch(cfg, _largest_batch(cfg.replace(changes), fits))
            return [f"{key}={str(value).lower()}" for key, value in changes.items()]
    return []


def _device_room(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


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
