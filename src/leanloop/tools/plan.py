"""leanloop plan: whether a run will fit, and what to change if not."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tabulate import tabulate

from leanloop.config import Config
from leanloop.console import log
from leanloop.data.workers import wanted_crew
from leanloop.files import write_json
from leanloop.memory.machine import free_shared_memory, memory_room
from leanloop.memory.measure import read_tree
from leanloop.memory.sizes import MIB, format_size, parse_size
from leanloop.overrides import load_config
from leanloop.tools.footprint import Footprint, measure_footprint
from leanloop.training.guard import NEAR, safety_margin
from leanloop.training.run_dir import choose_run_dir

LARGEST_BATCH = 2**20
Fits = Callable[[Config], bool]


def main(overrides: list[str]) -> None:
    cfg = load_config(*overrides)
    total, available = memory_room()
    limit = (
        read_tree().held + available if cfg.memory.limit == "auto" else parse_size(cfg.memory.limit)
    )
    usable = limit - safety_margin(total) if cfg.memory.limit == "auto" else NEAR * limit
    footprint = measure_footprint(cfg)
    device_limit = _device_room(footprint.device)

    def fits(candidate: Config) -> bool:
        host, device = footprint.host(candidate), footprint.on_device(candidate)
        return sum(host.values()) <= usable and sum(device.values()) <= 0.9 * device_limit

    parts, on_device = footprint.host(cfg), footprint.on_device(cfg)
    wanted, crew = wanted_crew(cfg.loader, 1), footprint.crew(cfg)
    largest = _largest_batch(cfg, fits)
    plan: dict[str, Any] = {
        "peak_bytes": sum(parts.values()),
        "limit_bytes": limit,
        "fits": fits(cfg),
        "parts": parts,
        "device": (
            on_device
            and {
                "peak_bytes": sum(on_device.values()),
                "limit_bytes": device_limit,
                "parts": on_device,
            }
        )
        or None,
        "shared_memory": {
            "needed_bytes": wanted.batches_in_flight * footprint.sample * cfg.loader.batch_size,
            "free_bytes": free_shared_memory(),
            "fits": crew == wanted,
            "overrides": [
                f"loader.num_workers={crew.workers}",
                f"loader.prefetch_factor={crew.prefetch}",
            ]
            * (crew != wanted),
        },
        "largest_batch": largest,
        "same_global_batch": _keeping_global_batch(cfg, largest),
        "advice": [] if fits(cfg) else _advice(cfg, footprint, fits),
    }
    out = choose_run_dir(cfg.run_dir, "plan")
    write_json(out / "plan.json", plan)
    log.info("\n".join(_sentences(cfg, plan)) + f"\nThe figures are in {out / 'plan.json'}")


def _changed(cfg: Config, changes: dict[str, Any]) -> Config:
    cfg = cfg.model_copy(deep=True)
    for key, value in changes.items():
        section, name = key.split(".")
        setattr(getattr(cfg, section), name, value)
    return cfg


def _largest_batch(cfg: Config, fits: Fits) -> int:
    sizes = range(1, LARGEST_BATCH)
    return bisect_left(sizes, True, key=lambda n: not fits(_changed(cfg, {"loader.batch_size": n})))


def _keeping_global_batch(cfg: Config, largest: int) -> dict[str, int]:
    whole = cfg.loader.batch_size * cfg.trainer.accumulate_steps
    size = next((n for n in range(min(largest, whole), 0, -1) if whole % n == 0), None)
    return {"loader.batch_size": size, "trainer.accumulate_steps": whole // size} if size else {}


def _advice(cfg: Config, footprint: Footprint, fits: Fits) -> list[str]:
    """Overrides that fit, taking first the changes that cost least. Empty if none do."""
    workers = footprint.crew(cfg).workers
    mends: list[dict[str, Any]] = [{"data.storage": "mmap"}, {"data.cache": "disk"}]
    if "lean" in footprint.activations:
        mends.append({"model.activations": "lean"})
    mends += [
        {"memory.keep_freed": False},
        _keeping_global_batch(cfg, min(8, cfg.loader.batch_size)),
    ]
    mends += [{"loader.num_workers": count} for count in (4, 1, 0) if count < workers]
    mends.append(_keeping_global_batch(cfg, min(2, cfg.loader.batch_size)))

    def peak(changes: dict[str, Any]) -> int:
        candidate = _changed(cfg, changes)
        return sum(footprint.host(candidate).values()) + sum(
            footprint.on_device(candidate).values()
        )

    changes: dict[str, Any] = {}
    for mend in mends:
        if peak(changes | mend) < peak(changes):
            changes |= mend
        if fits(_changed(cfg, changes)):
            if "loader.batch_size" in changes:  # no smaller than it has to be
                changes |= _keeping_global_batch(cfg, _largest_batch(_changed(cfg, changes), fits))
            return [f"{key}={str(value).lower()}" for key, value in changes.items()]
    return []


def _device_room(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def _sentences(cfg: Config, plan: dict[str, Any]) -> Iterator[str]:
    for name, figures in (("host", plan), ("device", plan["device"])):
        if figures:
            parts = figures["parts"] | {
                "peak": figures["peak_bytes"],
                "limit": figures["limit_bytes"],
            }
            lines = [(part.replace("_", " "), round(size / MIB)) for part, size in parts.items()]
            yield tabulate(lines, (name, "MiB"), intfmt=",") + "\n"
    if plan["fits"]:
        yield "It fits."
    elif plan["advice"]:
        yield f"It does not fit. It would with: {' '.join(plan['advice'])}"
    else:
        yield "It does not fit at any batch size. Raise memory.limit, or shrink the model or data.image_size."
    if plan["largest_batch"]:
        same = " ".join(f"{key}={value}" for key, value in plan["same_global_batch"].items())
        yield f"The largest batch that fits is {plan['largest_batch']:,}. For your global batch: {same}"
    shared = plan["shared_memory"]
    if shared["free_bytes"] is not None:
        verdict = (
            ""
            if shared["fits"]
            else f" Raise --shm-size, or the run uses {' '.join(shared['overrides'])}."
        )
        yield f"/dev/shm: {format_size(shared['needed_bytes'])} needed, {format_size(shared['free_bytes'])} free.{verdict}"
    if cfg.trainer.compile:
        yield "This is for the uncompiled model. The compiler's own memory is not included."
