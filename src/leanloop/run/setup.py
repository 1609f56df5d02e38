"""Building a run's parts, in the order that keeps memory lowest."""

from contextlib import ExitStack, closing

import torch
from torch.utils._pytree import tree_leaves

from leanloop.config import Config
from leanloop.console import log
from leanloop.data.loader import Loader, open_data, plan_steps
from leanloop.images.normalize import Normalize
from leanloop.memory.allocator import release_freed_memory, reuse_freed_memory
from leanloop.memory.buffers import describe_buffer
from leanloop.memory.machine import memory_room
from leanloop.memory.sizes import format_size
from leanloop.recipe.model import (
    build_model,
    choose_activations,
    input_statistics,
    without_initial_weights,
)
from leanloop.recipe.tasks import build_task
from leanloop.run.checkpoints import Checkpoints, Progress
from leanloop.run.guard import Guard
from leanloop.run.hardware import Hardware, set_up_hardware
from leanloop.run.learner import Learner
from leanloop.run.meter import Meter
from leanloop.run.records import Records, read_summary
from leanloop.run.resume import check_data, check_settings
from leanloop.run.state import Run, is_finished
from leanloop.run.world import World


def prepare(
    cfg: Config, world: World, records: Records, guard: Guard, stack: ExitStack
) -> Run | None:
    """The run, at its checkpoint if it has one. None if it has finished already."""
    with records.stage("start"):
        hardware = set_up_hardware(cfg.trainer, world.machine.ranks)
    checkpoints = Checkpoints(records.folder)
    saved = world.from_main(checkpoints.latest)
    progress = Progress(**saved["training"]["progress"]) if saved else Progress()
    records.progress = progress
    if saved:
        check_settings(saved, cfg, world.size)
    else:
        records.begin(cfg)

    with records.stage("index"):
        data = open_data(cfg, world.machine)
    records.monitor.cache_bytes = data.cache_bytes
    plan = plan_steps(cfg, data, world.rank, world.size)
    total_steps = cfg.trainer.max_steps or plan.steps_in(cfg.trainer.epochs)
    sizes = ", ".join(f"{len(source):,} {name}" for name, source in data.splits.items())
    log.info(f"Data: {sizes}; {len(data.classes)} classes; {cfg.data.image_size} px.")
    if saved:
        check_data(saved, data)
        status = world.from_main(lambda: read_summary(records.folder).get("status"))
        if status == "finished" and is_finished(cfg, progress, total_steps):
            return None
        records.begin(cfg)
        _announce_resume(progress.step, saved["training"]["total_steps"], total_steps)

    with records.stage("model"):
        start_from = without_initial_weights(cfg) if saved else cfg
        model = build_model(start_from, len(data.classes), data.classes)
        normalize = Normalize(
            **input_statistics(model), preallocate=cfg.memory.preallocate, limit=cfg.memory.limit
        )
        release_freed_memory()

    # Fork before the big buffers exist: workers keep the old copy of each page the trainer writes.
    with records.stage("workers"):
        loader = Loader(cfg, data, hardware.device, world.machine, records.folder / "skipped.csv")
        stack.enter_context(closing(loader))

    with records.stage("buffers"):
        reuse_freed_memory(cfg.memory.keep_freed)
        task = build_task(cfg, data.classes, normalize)
        learner = Learner(cfg, model, task, hardware, world.size)
        if saved:
            learner.load_state_dict(saved["model"], saved["training"])
        _reserve_float_batch(cfg, normalize, loader, hardware.device)

    _announce_choices(cfg, world, hardware, loader, records)
    return Run(
        cfg=cfg,
        world=world,
        data=data,
        loader=loader,
        plan=plan,
        total_steps=total_steps,
        learner=learner,
        progress=progress,
        meter=Meter(hardware.device, records.monitor, world),
        guard=guard,
        records=records,
        checkpoints=checkpoints,
    )


def _reserve_float_batch(
    cfg: Config, normalize: Normalize, loader: Loader, device: torch.device
) -> None:
    sample = tree_leaves(loader.example.data)[0]
    if isinstance(sample, torch.Tensor) and sample.dim() == 4 and len(sample) == 1:
        normalize.reserve(sample.to(device).expand(cfg.loader.batch_size, *sample.shape[1:]))
    if size := normalize.buffer.nbytes:
        log.info(f"Float batch: {describe_buffer(size, cfg.memory.preallocate)}.")


def _announce_resume(step: int, planned: int, total: int) -> None:
    log.info(f"Resuming at step {step:,} of {total:,}.")
    if total != planned:
        verb = "extended" if total > planned else "shortened"
        log.info(f"The run is {verb} from {planned:,} steps, so the schedule is recomputed.")


def _announce_choices(
    cfg: Config, world: World, hardware: Hardware, loader: Loader, records: Records
) -> None:
    """Say once what each `auto` came to."""
    chosen = {
        "trainer.device": str(hardware.device),
        "trainer.precision": hardware.precision,
        "trainer.threads": hardware.threads,
        "model.activations": choose_activations(cfg),
        "loader.num_workers": loader.crew.workers,
        "loader.prefetch_factor": loader.crew.prefetch,
        "loader.start_method": loader.crew.start_method,
        "loader.pin_memory": loader.pinned,
    }
    records.facts = {"ranks": world.size, "resolved": chosen, "hardware": hardware.describe()}
    log.info("Using " + " ".join(f"{key}={str(value).lower()}" for key, value in chosen.items()))
    limit, measure = records.monitor.limit_bytes, records.monitor.stages["start"]["measure"]
    log.info(f"Memory limit: {format_size(limit)} (memory.limit={cfg.memory.limit}).")

    if cfg.model.activations not in ("auto", choose_activations(cfg)):
        log.warning("model.activations applies only to a DenseNet without trainer.compile.")
    if measure != "pss":
        log.warning(f"This system has no PSS, so memory is {measure.upper()}, which is rougher.")
    if cfg.memory.limit != "auto" and limit > memory_room()[0]:
        log.warning("memory.limit is more than this machine has, so the guard may not act in time.")
