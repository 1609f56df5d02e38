"""leanloop plan: whether a run will fit, and what to change if not."""

from collections.abc import Iterator
from typing import Any

import torch
from tabulate import tabulate

from leanloop.config.overrides import announce_demo_settings
from leanloop.config.schema import Config
from leanloop.memory import gpu
from leanloop.memory.allocator import release_freed_memory
from leanloop.memory.bounds import lifted
from leanloop.memory.budget import MemoryBudget
from leanloop.memory.machine import free_shared_memory
from leanloop.memory.sizes import MIB, format_size, parse_size
from leanloop.memory.tree import read_tree
from leanloop.parts.data import workers_for
from leanloop.parts.devices import on_gpu
from leanloop.parts.hardware import Hardware, set_up_hardware
from leanloop.parts.model import choose_activations
from leanloop.run.guard import Guard
from leanloop.run.peak import USABLE_ON_DEVICE, largest_batch
from leanloop.run.run_dir import choose_run_dir
from leanloop.store.files import write_json
from leanloop.system.console import log
from leanloop.system.errors import UserError
from leanloop.system.nested import as_overrides
from leanloop.training.fit.footprint import Footprint, Snapshot, training_footprint
from leanloop.training.fit.remedies import (
    ACTIVATIONS,
    BATCH,
    NOT_KEEPING,
    advice,
    is_tight,
    leaner_auto,
    supported_activation_modes,
)
from leanloop.training.recipe import Recipe

PROBE_INDEX = 20_000


def main(cfg: Config, recipe: Recipe, guard: Guard) -> None:
    announce_demo_settings(cfg)
    plan = make_plan(cfg, recipe)
    path = choose_run_dir(cfg.run_dir, "plan") / "plan.json"
    write_json(path, plan)
    log.info("\n".join([*_sentences(cfg, plan), f"The figures are in {path}"]))


def make_plan(cfg: Config, recipe: Recipe) -> dict[str, Any]:
    is_hypothetical = cfg.memory.device_limit != "auto" and cfg.trainer.device not in ("cpu", "mps")
    if is_hypothetical:
        cfg = cfg.replace({"trainer.device": "cuda"})
    hardware = _hypothetical_gpu(cfg) if is_hypothetical else _this_machine(cfg)
    room = max(0, parse_size(cfg.memory.device_limit) - gpu.CONTEXT) if is_hypothetical else None
    footprint = _measure(cfg, recipe, hardware, room)
    leanest = leaner_auto(cfg) | (NOT_KEEPING if cfg.memory.keep_freed == "auto" else {})
    largest = _largest_batch(cfg.replace(leanest), footprint)
    if is_tight(cfg, footprint):
        cfg = cfg.replace(NOT_KEEPING)
    if footprint.excess(cfg)[1]:
        cfg = cfg.replace(leaner_auto(cfg))
    return _account(footprint.host(cfg), footprint.room.ceiling) | {
        "fits": not any(footprint.excess(cfg)),
        "device": _device(cfg, footprint, hardware) if gpu.is_gpu(hardware.device) else None,
        "shared_memory": _shared_memory(cfg, footprint),
        "largest_batch": largest,
        "same_global_batch": _keeping_global_batch(cfg, largest),
        "advice": as_overrides(advice(cfg, footprint)),
    }


def _hypothetical_gpu(cfg: Config) -> Hardware:
    """The question is about a card of that size, whatever this machine has."""
    precision = "bf16" if cfg.trainer.precision == "auto" else cfg.trainer.precision
    return Hardware(torch.device(gpu.KIND), precision, torch.get_num_threads())


def _this_machine(cfg: Config) -> Hardware:
    if on_gpu(cfg.trainer.device) and not gpu.api().is_available():
        raise UserError(
            "There is no GPU here. Give the size of the one to plan for, as in "
            "memory.device_limit=8GiB."
        )
    with lifted():  # a GPU's driver reserves far more than it uses
        return set_up_hardware(cfg)


def _measure(cfg: Config, recipe: Recipe, hardware: Hardware, device_room: int | None) -> Footprint:
    """The data is built without its cache and with a short index, since they might not fit."""
    entries = cfg.data.repeat_to and min(cfg.data.repeat_to, PROBE_INDEX)
    small = cfg.without_weights().replace({"data.repeat_to": entries, "data.cache": "none"})
    at_start = read_tree().main.anonymous
    data = recipe.build_data(small)
    model = recipe.build_model(small, len(data.classes), data=data)
    release_freed_memory()
    held = read_tree().held
    now = Snapshot(
        MemoryBudget.now(cfg.memory.limit, held), held, at_start, hardware, 1, device_room
    )
    footprint = training_footprint(small, recipe, data, model, now)
    scale = (cfg.data.repeat_to or 1) / (entries or 1)
    footprint.index = int(footprint.index * scale)
    footprint.index_copy = int(footprint.index_copy * scale)
    footprint.lengths["train"] = round(footprint.lengths["train"] * scale)
    return footprint


def _account(parts: dict[str, int], limit: int) -> dict[str, Any]:
    return {"peak_bytes": sum(parts.values()), "limit_bytes": limit, "parts": parts}


def _device(cfg: Config, footprint: Footprint, hardware: Hardware) -> dict[str, Any]:
    def peak(each: Config, size: int) -> int:
        return sum(footprint.on_device(each.replace({BATCH: size})).values())

    names = supported_activation_modes(cfg, "standard", "checkpoint", "lean")
    configs = {name: cfg.replace({ACTIVATIONS: name}) for name in names}
    room, parts = footprint.device_room, {"context": gpu.CONTEXT} | footprint.on_device(cfg)
    return _account(parts, room + gpu.CONTEXT) | {
        "fits": not footprint.excess(cfg)[1],
        "activations": choose_activations(cfg),
        "precision": hardware.precision,
        "workspace_bytes": int(room * (1 - USABLE_ON_DEVICE)),
        "pinned_bytes": footprint.host(cfg)["pinned"],
        "bytes_per_sample": {name: peak(each, 2) - peak(each, 1) for name, each in configs.items()},
        "largest_batch": {
            name: _largest_batch(each, footprint, on_host=False) for name, each in configs.items()
        },
    }


def _shared_memory(cfg: Config, footprint: Footprint) -> dict[str, Any]:
    wanted, used = workers_for(cfg), footprint.workers(cfg)
    overrides = [f"loader.num_workers={used.count}", f"loader.prefetch_factor={used.prefetch}"]
    return {
        "needed_bytes": wanted.batches_in_flight * footprint.sample * cfg.loader.batch_size,
        "free_bytes": free_shared_memory(),
        "fits": used == wanted,
        "overrides": [] if used == wanted else overrides,
    }


def _largest_batch(cfg: Config, footprint: Footprint, on_host: bool = True) -> int:
    def fits(size: int, error: float) -> bool:
        host, device = footprint.excess(cfg.replace({BATCH: size}), error)
        return not (device or (on_host and host))

    return largest_batch(fits, cfg.loader.batch_size)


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
    if plan["device"]:
        yield from _about_device(plan["device"])
    if plan["device"] and plan["device"]["fits"] and not plan["fits"]:
        yield "It fits the GPU. The rest is about this machine's own memory, or memory.limit."
    if plan["fits"]:
        yield "It fits."
    elif plan["advice"]:
        yield f"It does not fit. It would with: {' '.join(plan['advice'])}"
    else:
        is_device = plan["device"] and not plan["device"]["fits"]
        more = "Use a larger GPU" if is_device else "Raise memory.limit"
        yield f"It cannot fit. {more}, or shrink the model or data.image_size."
    if largest := plan["largest_batch"]:
        note = ", where auto takes lean" if plan["device"] and leaner_auto(cfg) else ""
        yield f"The largest batch that fits is {largest:,}{note}."
        if largest < cfg.loader.batch_size * cfg.trainer.accumulate_steps:
            yield f"To keep your global batch: {' '.join(as_overrides(plan['same_global_batch']))}"
    shared = plan["shared_memory"]
    if shared["free_bytes"] is not None:
        needed, free = format_size(shared["needed_bytes"]), format_size(shared["free_bytes"])
        yield f"/dev/shm: {needed} needed, {free} free."
    if not shared["fits"]:
        yield f"Raise Docker's --shm-size, or the run will use {' '.join(shared['overrides'])}."
    if cfg.trainer.compile:
        yield "This is for the uncompiled model. The compiler's own memory is not included."


def _about_device(device: dict[str, Any]) -> Iterator[str]:
    each, largest = device["bytes_per_sample"], device["largest_batch"]
    lines = [(mode, each[mode] / MIB, largest[mode]) for mode in each]
    header = ("model.activations", "MiB a sample", "largest batch on the device")
    yield tabulate(lines, header, floatfmt=",.1f", intfmt=",") + "\n"
    yield (
        f"The device's figures are an estimate from the tensors' shapes, for {device['precision']} "
        f"and {device['activations']} activations. It assumes {format_size(gpu.CONTEXT)} for "
        f"CUDA's context, and keeps {format_size(device['workspace_bytes'])} free for cuDNN's "
        "workspaces and the gaps between blocks."
    )
    yield f"{format_size(device['pinned_bytes'])} of the host's memory are pinned."
