"""One training run from start to end: its folder, Hydra's part in it, the recipe, the report."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra.core.utils import configure_log, run_job
from hydra.types import HydraContext
from omegaconf import DictConfig, open_dict, read_write

from leanloop import has_part
from leanloop.composing import Arguments, literal
from leanloop.config import Config
from leanloop.console import log
from leanloop.errors import UserError
from leanloop.explaining import explaining_settings, refuse_lookalikes
from leanloop.memory.budget import Room
from leanloop.memory.sizes import MIB
from leanloop.memory.tree import read_tree
from leanloop.outputs import own_names
from leanloop.overrides import announce_demo_settings
from leanloop.plugins import search_working_folder
from leanloop.recipe import loop
from leanloop.recipe.model import is_channels_last
from leanloop.run.lifetime import Claim, claim_run, session_in
from leanloop.run.provenance import command_line, git_state
from leanloop.run.resume import CannotResume
from leanloop.run.session import Session
from leanloop.sweep.jobs import Outdated
from leanloop.transcript import transcript

REPORT_BYTES = 64 * MIB  # matplotlib and its pictures


@contextmanager
def claiming(cfg: Config) -> Iterator[Claim]:
    search_working_folder()
    with claim_run(cfg) as claim:
        git = git_state()
        about = f"# git {git['commit']}{', with changes' if git['dirty'] else ''}\n" if git else ""
        header = f"$ {command_line()}\n{about}" if claim.world.is_main else ""
        path = claim.folder / "train.log"
        is_foreign = path.exists() and path.name not in own_names(claim.folder)
        if (is_foreign or not transcript.keep_for(path, header)) and claim.world.is_main:
            log.warning("Something else writes the run's train.log, so leanloop leaves it alone.")
        announce_demo_settings(cfg)
        yield claim


def train_in(claim: Claim, cfg: Config) -> Session:
    with session_in(claim, cfg, afterwards=partial(_write_report, cfg)) as run:
        refuse_lookalikes(run.cfg)
        if not _train_unless_view_fails(run):
            log.warning("The model calls view(), so it starts over with model.channels_last=false.")
            run.start_over({"model.channels_last": False})
            _train(run)
    return run


def _train_unless_view_fails(run: Session) -> bool:
    """False if the model cannot take the layout that `model.channels_last=auto` chose for it."""
    try:
        _train(run)
    except RuntimeError as error:
        is_guess = run.cfg.model.channels_last == "auto" and is_channels_last(run.cfg)
        if is_guess and "view size is not compatible" in str(error):
            return False
        if run.guard.stage == "forward" and not run.step and (like := run.metadata.get("input")):
            error.add_note(f"The data gives samples of {like['dtype']} {like['shape']}.")
        raise
    return True


def _train(run: Session) -> None:
    if has_part("fit"):
        import_module("leanloop.fit.training").train_fitted(run, loop.train)
    else:
        loop.train(run)


def train_as_hydra_job(cfg: Config, arguments: Arguments) -> None:
    """Hydra's logging, callbacks and `chdir` start once the ranks have agreed on one folder."""
    with claiming(cfg) as claim:
        composed = cfg.origin.composed.copy()
        with read_write(composed.hydra), open_dict(composed.hydra):
            composed.hydra.run.dir = literal(str(claim.folder))
            composed.hydra.output_subdir = None  # the session writes it, unless it is refused
        failures: list[Exception] = []

        def task(_: DictConfig) -> float | None:
            log.disabled = False  # as hydra/job_logging=disabled would have left it
            try:
                run = train_in(claim, cfg)
                if arguments.is_job_of_sweep and run.step > run.total_steps:
                    raise CannotResume("it has trained for longer than is asked for now")
            except Exception as error:
                failures.append(error)
                raise
            return (run.progress.best or {}).get(run.best_metric)

        with explaining_settings():
            # In a sweep, the launcher has called them already.
            is_calling = claim.world.is_main and not arguments.is_job_of_sweep
            callbacks = Callbacks(composed if is_calling else None)
            configure_log(composed.hydra.hydra_logging, composed.hydra.verbose)
        callbacks.on_run_start(composed, config_name=arguments.name)
        context = HydraContext(arguments.hydra().config_loader, callbacks)
        result = run_job(task, composed, "hydra.run.dir", None, context)
        callbacks.on_run_end(composed, config_name=arguments.name, job_return=result)
        if failures and isinstance(failures[0], CannotResume) and arguments.is_job_of_sweep:
            raise Outdated(f"The job starts anew, since {failures[0].args[0]}.")
        if failures:
            raise failures[0]


def _write_report(cfg: Config, run_dir: Path) -> None:
    if not (cfg.trainer.report and has_part("tools")):
        return
    try:
        # A process that is past its limit already is evidently not killed for that.
        if 0 <= Room.now(cfg.memory.limit, read_tree().held).left(0) < REPORT_BYTES:
            raise UserError("too little memory is left. leanloop report writes it.")
        import_module("leanloop.tools.report").write_report(run_dir)
    except (OSError, UserError) as problem:  # this must not change the run's exit status
        log.warning(f"No report was written: {problem}")
