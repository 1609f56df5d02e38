"""One training run from start to end: set up, fit, test, and account for however it stops."""

import errno
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import torch

from leanloop.config import Config
from leanloop.console import log
from leanloop.errors import Diverged, Failure, RankLost, Stop, UserError
from leanloop.memory.allocator import release_freed_memory
from leanloop.memory.monitor import MemoryMonitor
from leanloop.recipe.loop import fit
from leanloop.run.guard import Guard
from leanloop.run.records import Records, read_summary
from leanloop.run.resume import resume_command
from leanloop.run.run_dir import claimed
from leanloop.run.scoring import final_test
from leanloop.run.setup import prepare
from leanloop.run.state import Run
from leanloop.run.world import World, joined
from leanloop.signals import StopRequests


def train(cfg: Config, afterwards: Callable[[Path], None] = lambda run_dir: None) -> float | None:
    """Returns the best validation metric. `afterwards` runs once the summary is written."""
    with (
        StopRequests().listening() as stop,
        joined(cfg.trainer.device) as world,
        claimed(cfg.run_dir, world) as run_dir,
    ):
        cfg = cfg.model_copy(update={"run_dir": str(run_dir), "resume": None})
        log.info(f"Run directory: {run_dir}")
        monitor = MemoryMonitor(limit=cfg.memory.limit, rank=world.rank)
        records = Records(run_dir, monitor, world)
        try:
            with monitor, ExitStack() as stack:
                _train(cfg, world, records, stop, stack)
        finally:
            if records.begun and world.is_main:
                log.info(f"\n{monitor.table()}\n")
                release_freed_memory()
                afterwards(run_dir)
        best: float | None = read_summary(run_dir).get("best_metric")
        return best


def _train(
    cfg: Config, world: World, records: Records, stop: StopRequests, stack: ExitStack
) -> None:
    guard, run = Guard(cfg, records, stop, world), None
    try:
        run = prepare(cfg, world, records, guard, stack)
        if run is None:
            log.info("This run has finished. More trainer.epochs or max_steps would extend it.")
            return
        stop.deferring = True  # from here on, a signal waits for the step to end
        run.loader.pool.on_wait = run.while_waiting
        fit(run)
        _finish(run)
    except (Stop, Exception) as error:
        stop.deferring = True
        records.monitor.on_glance = lambda: None
        # During set-up a signal raises anywhere, and libraries or other ranks trip over that.
        signalled = stop.interruption if stop.received and not run else None
        reason = signalled or guard.explain(error) or _explain(error) or error
        _stop_early(reason, run, records)
        if reason is error:
            raise
        raise reason from None


def _finish(run: Run) -> None:
    progress, records = run.progress, run.records
    if progress.step < run.total_steps:
        log.info(f"Stopped early: no better in {progress.stale} validations (trainer.patience).")
    test = {f"test_{name}": value for name, value in final_test(run).items()}
    records.monitor.mark("end")
    findings = [found for each in run.world.gather(records.monitor.findings) for found in each]
    best = (progress.best or {}).get(run.learner.task.best_metric)
    records.write_summary("finished", best_metric=best, findings=findings, **test)


def _stop_early(reason: BaseException, run: Run | None, records: Records) -> None:
    """Save if the state is whole, record why the run ended, and say how to go on."""
    diverged, refused = isinstance(reason, Diverged), isinstance(reason, UserError)
    save_failed = records.doing == "checkpoint"
    # A GPU may be stuck for good in a collective with the rank that is gone.
    stuck = isinstance(reason, RankLost) and torch.cuda.is_initialized()
    if run and run.unsaved and not (run.inside_step or save_failed or diverged or stuck):
        try:
            run.save()
            log.info(f"Saved a checkpoint at step {run.step:,}.")
        except (Failure, OSError) as problem:
            log.error(problem)
    if not records.begun and (refused or read_summary(records.folder).get("status") == "finished"):
        return  # the run's files stay as they were
    with suppress(OSError):  # a full disk must not hide the reason
        records.monitor.mark("end")
        status = reason.status if isinstance(reason, Stop) else "failed"
        records.write_summary(status, message=str(reason))
    if not diverged and (run or not refused):
        log.info(f"To resume: {resume_command(records.folder)}")


def _explain(error: BaseException) -> Stop | None:
    """A short message for the errors that are not bugs."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Failure(f"{error.strerror}. The last checkpoint is kept. Free some, then resume.")
    if isinstance(error, RuntimeError) and "gloo" in str(error) and "onnection" in str(error):
        # In the loop, ranks agree on a signal before any leaves. One that left without has failed.
        return RankLost("Another rank has stopped. Its own message says why.")
    return None
