"""Claiming a run's directory, opening the run, and recording how it ends."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from leanloop.memory import gpu
from leanloop.memory.allocator import release_freed_memory
from leanloop.memory.budget import MemoryBudget
from leanloop.memory.sizes import MIB
from leanloop.memory.tree import read_tree
from leanloop.run.progress import Phase
from leanloop.run.provenance import command_line, git_state
from leanloop.run.records import refuse_foreign_files
from leanloop.run.run_dir import claimed
from leanloop.run.world import World, find_world
from leanloop.store.outputs import own_names
from leanloop.system.console import for_shell, log, showing_log
from leanloop.system.errors import (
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
from leanloop.system.masking import scrubbed
from leanloop.system.signals import StopRequests
from leanloop.system.transcript import transcript

if TYPE_CHECKING:
    from leanloop.run.run import Run

REPORT_BYTES = 64 * MIB  # matplotlib and its pictures


class Claim(NamedTuple):
    """A run directory that all the ranks agree on, and that no other run is using."""

    folder: Path
    world: World
    stop: StopRequests
    git: dict[str, Any] | None  # the code's commit when the run started


@contextmanager
def claim_run(run_dir: str | None, *further_files: str) -> Iterator[Claim]:
    with StopRequests().listening() as stop:
        world = find_world()
        with claimed(run_dir, world) as folder:
            world.from_main(lambda: refuse_foreign_files(folder, *further_files))
            claim = Claim(folder, world, stop, git_state() if world.is_main else None)
            _keep_transcript(claim)
            yield claim


@contextmanager
def as_a_guest() -> Iterator[None]:
    """For a run inside someone's program, whose logging stays as it was."""
    with showing_log():
        try:
            yield
        finally:
            transcript.stop()


@contextmanager
def exiting_on_stop() -> Iterator[None]:
    """A scheduler tells from the exit status whether to start the script again."""
    try:
        yield
    except (Interrupted, OutOfMemory) as stop:
        log.error(stop)
        raise SystemExit(stop.exit_code) from None


@contextmanager
def running(run: "Run") -> Iterator[None]:
    log.info(f"Run directory: {run.folder}")
    is_refused = False
    try:
        with run.monitor, run.resources:
            try:
                run.open()
                yield
                _finish(run)
            except AlreadyFinished as notice:
                run.guard.stop_watching()
                log.info(notice)
            except BaseException as error:
                run.guard.stop_watching()
                if isinstance(error, SystemExit) and not error.code:
                    _finish(run)
                    raise
                reason = run.stop.raised or run.explain(error) or _explain(run, error) or error
                is_refused = _is_refusal(run, reason)
                _stop_early(run, reason)
                if reason is error:
                    raise
                raise reason from None
    finally:
        run.records.close()
        # A table and a report would only bury the reason for a refusal.
        if run.phase is not Phase.CHECKING and not is_refused and run.world.is_main:
            log.info(f"\n{run.monitor.table()}\n")
            release_freed_memory()
            if run.wants_report:
                _write_report(run)


def _keep_transcript(claim: Claim) -> None:
    path, world, git = claim.folder / "train.log", claim.world, claim.git
    about = f"# git {git['commit']}{', with changes' if git['dirty'] else ''}\n" if git else ""
    header = f"$ {command_line()}\n{about}" if world.is_main else ""
    is_foreign = path.exists() and path.name not in own_names(path.parent)
    if (is_foreign or not transcript.keep_for(path, header)) and world.is_main:
        log.warning("Something else writes the run's train.log, so leanloop leaves it alone.")


def _finish(run: "Run") -> None:
    run.guard.stop_watching()
    run.finish()
    run.phase = Phase.ENDING
    run.monitor.mark("end", may_estimate=True)
    run.records.write_summary(
        "finished",
        run.progress,
        best_metric=run.best_score,
        metric=run.best_metric,
        higher_is_better=run.higher_is_better,
        findings=[found for each in run.world.gather(run.monitor.findings) for found in each],
    )


def _is_refusal(run: "Run", reason: BaseException) -> bool:
    return isinstance(reason, UserError) and run.phase in (Phase.CHECKING, Phase.SETTING_UP)


def _stop_early(run: "Run", reason: BaseException) -> None:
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
            run.save_before_stopping()
        except (Failure, OSError) as problem:
            log.error(problem)
        except RuntimeError as problem:  # a GPU that has failed refuses every further call
            log.error(f"No checkpoint could be saved: {first_line(problem)}")
    if phase is Phase.BETWEEN_STEPS and run.step == run.saved_step > run.first_step:
        log.info(f"Saved a checkpoint at step {run.step:,}.")
    if phase is not Phase.CHECKING:
        run.phase = Phase.ENDING
    if "train" not in run.monitor.stages:  # the first steps' growth is no leak
        run.monitor.forget_warm_up()
    with suppress(OSError):  # a full disk must not hide the reason
        run.monitor.mark("end", may_estimate=True)
        status = reason.status if isinstance(reason, Stop) else "failed"
        run.records.write_summary(status, run.progress, message=scrubbed(str(reason)))
    if not run.folder.exists():
        return
    if isinstance(reason, Interrupted) or (run.saved_step and not (diverged or refused)):
        log.info(f"To resume: {run.how_to_resume()}")
    elif run.saved_step and diverged:
        log.info(f"The checkpoint of step {run.saved_step:,} is kept.")


def _explain(run: "Run", error: BaseException) -> Stop | None:
    """A short message for the errors that are not bugs."""
    if isinstance(error, OSError | Failure) and not run.folder.exists():
        return Failure(
            f"{run.folder} was moved or deleted while the run was using it. If it was moved, "
            "resume it at its new path."
        )
    if isinstance(error, RuntimeError) and "gloo" in str(error) and "onnection" in str(error):
        # Ranks agree on a signal before they exit, so a rank that vanished has crashed.
        return RankLost("Another rank has stopped. Its own message says why.")
    return None if isinstance(error, Stop) else explain_system_error(error)


def _write_report(run: "Run") -> None:
    try:
        # A process that is past its limit already is evidently not killed for that.
        if 0 <= MemoryBudget.now(run.memory_limit, read_tree().held).headroom(0) < REPORT_BYTES:
            command = for_shell("leanloop", "report", f"run_dir={run.folder}")
            raise UserError(f"too little memory is left. To write it: {command}")
        from leanloop.run.report import write_report  # matplotlib would count toward the run

        write_report(run.folder)
    except (OSError, UserError) as problem:  # this must not change the run's exit status
        log.warning(f"No report was written: {problem}")
