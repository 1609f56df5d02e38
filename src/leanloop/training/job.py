"""One training run from start to end: its folder, Hydra's part in it, and the recipe."""

from collections.abc import Iterator
from contextlib import contextmanager

from hydra._internal.callbacks import Callbacks
from hydra.core.utils import configure_log, run_job
from hydra.types import HydraContext
from omegaconf import DictConfig, open_dict, read_write

from leanloop.config.composing import Arguments
from leanloop.config.explaining import explaining_settings, refuse_lookalikes
from leanloop.config.overrides import announce_demo_settings
from leanloop.config.plugins import search_working_folder
from leanloop.config.schema import Config
from leanloop.config.unread import refuse_unread
from leanloop.parts.devices import on_gpu
from leanloop.parts.model import is_channels_last
from leanloop.run.lifetime import Claim, claim_run
from leanloop.run.world import process_group
from leanloop.system.console import log
from leanloop.system.errors import Outdated
from leanloop.system.nested import literal
from leanloop.training.fitting import train_fitted
from leanloop.training.recipe import Recipe, refuse_other_recipe
from leanloop.training.resume import CannotResume
from leanloop.training.run import TrainingRun


@contextmanager
def claiming(cfg: Config) -> Iterator[Claim]:
    search_working_folder()
    with process_group(on_gpu(cfg.trainer.device)), claim_run(cfg.run_dir, "config.yaml") as claim:
        announce_demo_settings(cfg)
        yield claim


def train_in(claim: Claim, cfg: Config, recipe: Recipe) -> TrainingRun:
    with TrainingRun(cfg, claim) as run:
        refuse_lookalikes(run.cfg)
        refuse_unread(run.cfg, ["checkpoint"], "training")
        refuse_other_recipe(run.resumed, recipe)
        run.metadata["recipe"] = recipe.__name__
        if not _train_unless_view_fails(run, recipe):
            log.warning("The model calls view(), so it starts over with model.channels_last=false.")
            run.start_over({"model.channels_last": False})
            train_fitted(run, recipe)
    return run


def _train_unless_view_fails(run: TrainingRun, recipe: Recipe) -> bool:
    """False if the model cannot take the layout that `model.channels_last=auto` chose for it."""
    try:
        train_fitted(run, recipe)
    except RuntimeError as error:
        is_guess = run.cfg.model.channels_last == "auto" and is_channels_last(run.cfg)
        if is_guess and "view size is not compatible" in str(error):
            return False
        if run.guard.stage == "forward" and not run.step and (like := run.metadata.get("input")):
            error.add_note(f"The data gives samples of {like['dtype']} {like['shape']}.")
        raise
    return True


def train_as_hydra_job(cfg: Config, arguments: Arguments, recipe: Recipe) -> None:
    """Hydra's logging, callbacks and `chdir` start once the ranks have agreed on one folder."""
    with claiming(cfg) as claim:
        composed = cfg.origin.composed.copy()
        with read_write(composed.hydra), open_dict(composed.hydra):
            composed.hydra.run.dir = literal(str(claim.folder))
            composed.hydra.output_subdir = None  # the run writes it, unless it is refused
        failures: list[Exception] = []

        def task(_: DictConfig) -> float | None:
            log.disabled = False  # as hydra/job_logging=disabled would have left it
            try:
                run = train_in(claim, cfg, recipe)
                if arguments.is_job_of_sweep and run.step > run.total_steps:
                    raise CannotResume("it has trained for longer than is asked for now")
            except Exception as error:
                failures.append(error)
                raise
            return run.best_score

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
