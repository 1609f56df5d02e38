"""Opening a session, and recording how it ends."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from leanloop.config import Config, as_overrides
from leanloop.console import log
from leanloop.errors import (
    AlreadyFinished,
    Diverged,
    Failure,
    Interrupted,
    OutOfMemory,
    RankLost,
    Stop,
    UserError,
    explain_system_error,
    first_line,
)
from leanloop.masking import scrubbed
from leanloop.memory import gpu
from leanloop.memory.allocator import release_freed_memory
from leanloop.overrides import in_run_dir
from leanloop.run.progress import Phase
from leanloop.run.records import refuse_foreign_files
from leanloop.run.resume import resume_command
from leanloop.run.run_dir import claimed
from leanloop.run.session import Session
from leanloop.run.world import World, joined
from leanloop.signals import StopRequests


class Claim(NamedTuple):
    """A run directory that all the ranks agree on, and that no other run is using."""

    folder: Path
    world: World
    stop: StopRequests


@contextmanager
def open_session(cfg: Config) -> Iterator[Session]:
    with claim_run(cfg) as claim, session_in(claim, cfg) as run:
        yield run


@contextmanager
def claim_run(cfg: Config) -> Iterator[Claim]:
    with (
        StopRequests().listening() as stop,
        joined(cfg.trainer.device) as world,
        claimed(cfg.run_dir, world) as folder,
    ):
        world.from_main(lambda: refuse_foreign_files(folder))
        yield Claim(folder, world, stop)


@contextmanager
def session_in(
    claim: Claim, cfg: Config, afterwards: Callable[[Path], None] = lambda run_dir: None
) -> Iterator[Session]:
    """`afterwards` follows the summary."""
    folder, world, stop = claim
    log.info(f"Run directory: {folder}")
    run, is_refused = Session(in_run_dir(cfg, folder), folder, world, stop), False
    try:
        with run.monitor, run.resources:
            try:
                run.open()
                yield run
                _finish(run)
            except AlreadyFinished:
                run.guard.stop_watching()
                log.info(f"This run has finished. {_how_to_extend(run)}")
            except (Stop, Exception) as error:
                run.guard.stop_watching()
                reason = stop.raised or run.guard.explain(error) or _explain(run, error) or error
                is_refused = _is_refusal(run, reason)
                _stop_early(run, reason)
                if reason is error:
                    raise
                raise reason from None
    finally:
        run.records.close()
        # A table and a report would only bury the reason for a refusal.
        if run.phase is not Phase.CHECKING and not is_refused and world.is_main:
            log.info(f"\n{run.monitor.table()}\n")
            release_freed_memory()
            afterwards(folder)


def _finish(run: Session) -> None:
    run.guard.stop_watching()
    run.phase, progress = Phase.ENDING, run.progress
    best = (progress.best or {}).get(run.best_metric)
    # An early score may be undefined by chance, but if all of them are, nothing chose best.pt.
    if best is not None and math.isnan(best):
        raise UserError(
            f"{run.best_metric} was not defined at any validation, so best.pt only has the last "
            "weights. Start a new run with task.metric=loss."
        )
    if progress.step < run.total_steps:
        log.info(f"Stopped early: no better in {progress.stale} validations (trainer.patience).")
    run.scaler.announce_skips(run.step)
    run.monitor.mark("end", may_estimate=True)
    findings = [found for each in run.world.gather(run.monitor.findings) for found in each]
    metric = {"metric": run.best_metric, "higher_is_better": run.higher_is_better}
    _write_summary(run, "finished", best_metric=best, **metric, findings=findings)


def _write_summary(run: Session, status: str, **results: object) -> None:
    fitted = as_overrides(run.fitted)
    run.records.write_summary(status, run.progress, **results, fitted=fitted)


def _is_refusal(run: Session, reason: BaseException) -> bool:
    return isinstance(reason, UserError) and run.phase in (Phase.CHECKING, Phase.SETTING_UP)


def _stop_early(run: Session, reason: BaseException) -> None:
    """Save if the state is consistent, record why the run ended, and say how to resume."""
    phase, diverged, refused = run.phase, isinstance(reason, Diverged), _is_refusal(run, reason)
    if phase is Phase.CHECKING and (refused or run.records.status() == "finished"):
        return  # the run's files stay as they were
    if isinstance(reason, OutOfMemory):
        with suppress(OSError):
            run.monitor.mark("out_of_memory")
    # A GPU may be stuck for good in a collective with the rank that is gone.
    stuck = isinstance(reason, RankLost) and gpu.current() is not None
    if phase is Phase.BETWEEN_STEPS and run.step > run.saved_step and not (diverged or stuck):
        try:
            run.save()
            log.info(f"Saved a checkpoint at step {run.step:,}.")
            if run.count_skipped():
                run.scaler.announce_skips(run.step)
        except (Failure, OSError) as problem:
            log.error(problem)
        except RuntimeError as problem:  # a GPU that has failed refuses every further call
            log.error(f"No checkpoint could be saved: {first_line(problem)}")
    if phase is not Phase.CHECKING:
        run.phase = Phase.ENDING
    if "train" not in run.monitor.stages:  # the first steps' growth is no leak
        run.monitor.forget_warm_up()
    with suppress(OSError):  # a full disk must not hide the reason
        run.monitor.mark("end", may_estimate=True)
        status = reason.status if isinstance(reason, Stop) else "failed"
        _write_summary(run, status, message=scrubbed(str(reason)))
    if not run.folder.exists():
        return
    if isinstance(reason, Interrupted) or (run.saved_step and not (diverged or refused)):
        log.info(f"To resume: {resume_command(run.folder)}")
    elif run.saved_step and diverged:
        log.info(f"The checkpoint of step {run.saved_step:,} is kept.")


def _how_to_extend(run: Session) -> str:
    trainer = run.cfg.trainer
    limits = ["trainer.max_steps" if trainer.max_steps else "trainer.epochs"]
    if run.progress.validated_step < run.total_steps:
        limits = []
    if trainer.patience and run.progress.stale >= trainer.patience:
        limits.append("trainer.patience")
    return f"To extend it, raise {' and '.join(limits)}."


def _explain(run: Session, error: BaseException) -> Stop | None:
    """A short message for the errors that are not bugs."""
    if isinstance(error, OSError | Failure) and not run.folder.exists():
        return Failure(
            f"{run.folder} was moved or deleted while the run was using it. If it was moved, use "
            "resume= with its new path."
        )
    if isinstance(error, RuntimeError) and "gloo" in str(error) and "onnection" in str(error):
        # Ranks agree on a signal before they exit, so a rank that vanished has crashed.
        return RankLost("Another rank has stopped. Its own message says why.")
    return None if isinstance(error, Stop) else explain_system_error(error)
