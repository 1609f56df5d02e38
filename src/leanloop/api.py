"""Training and loading from Python: in a script, a thread or a notebook.

Inside a project's folder, these calls use that project's recipe and configs.
"""

import copy
import os
import signal
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig
from torch import nn
from torch.nn.parameter import is_lazy

from leanloop.cli.project import Project, find_project
from leanloop.cli.verbs.loaded import LoadedModel
from leanloop.cli.verbs.trained import load_trained
from leanloop.config import overrides
from leanloop.config.overrides import defaults_for, from_hydra, from_values
from leanloop.config.references import recognized_references
from leanloop.config.schema import GIVEN, TERMS, Config, settings
from leanloop.data.seeding import keeping_threads_and_generators
from leanloop.data.source import Data
from leanloop.memory.terms import using_terms
from leanloop.run.checkpoints import read_checkpoint
from leanloop.run.lifetime import as_a_guest
from leanloop.run.progress import Phase
from leanloop.run.states import load_state
from leanloop.store.files import read_json
from leanloop.system.console import log
from leanloop.system.errors import Interrupted, UserError
from leanloop.system.signals import is_main_thread
from leanloop.training import preview
from leanloop.training.job import claiming, train_in

Settings = Config | DictConfig | Mapping[str, Any]
# The seeds, the thread count and the memory figures belong to the whole process.
_ONE_AT_A_TIME = threading.Lock()
# By run directory. `load_model` may trust these, unlike a checkpoint, to name code.
_settings_used: dict[Path, Config] = {}
_models_given: weakref.WeakValueDictionary[Path, nn.Module] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Result:
    run_dir: Path
    summary: dict[str, Any] = field(repr=False)  # the content of summary.json
    model: nn.Module | None = field(default=None, repr=False)  # the one that was given, if any


def load_config(*words: str) -> Config:
    """The settings that `leanloop train WORDS...` would use. Bad ones raise `ValueError`.

    Hydra's `--config-name`, `--config-path` and `--config-dir` may be among them.
    """
    path = _project().config_path
    return overrides.load_config(*([f"--config-path={path}"] if path else []), *words)


def build_model(
    cfg: Config, num_classes: int, classes: list[str] | None = None, data: Data | None = None
) -> nn.Module:
    """The model that training starts from, on the CPU."""
    return _project().recipe().build_model(cfg, num_classes, classes, data)


@contextmanager
def open_batches(cfg: Config, split: str = "train") -> Iterator[Iterator[Any]]:
    """(normalised images, labels) on the CPU, as the model gets them. The caller owns them.

    "train" gives the first epoch, or never ends under `loader.sampling=infinite`. "val" and "test"
    give one pass. Leaving the block ends the workers.
    """
    stack = ExitStack()
    # A block that is still open at exit ends then, before Python empties the modules that it needs.
    close = weakref.finalize(stack, stack.close)
    try:
        stack.enter_context(using_terms(TERMS))
        yield stack.enter_context(preview.open_batches(cfg, _project().recipe(), split))
    finally:
        close()


def train(
    cfg: Settings | None = None,
    model: nn.Module | None = None,
    datasets: Mapping[str, Any] | None = None,
) -> Result:
    """What `leanloop train` does. `model` is trained in place; `datasets` are by split.

    A run that `trainer.stop_after` pauses returns too. A signal saves the run, and then has the
    effect that it would have had. Bad settings or data raise `ValueError`.
    """
    with _ONE_AT_A_TIME, _as_a_guest() as resources:
        cfg = _with_parts(_checked(cfg), model, datasets, resources)
        project = _project()
        project.announce()
        recipe = project.recipe()
        with claiming(cfg) as claim:
            try:
                run = train_in(claim, cfg, recipe)
                if model is not None and run.phase is Phase.CHECKING:  # it had finished before
                    saved = read_checkpoint(claim.folder / "checkpoints/last.pt")
                    load_state("model", model, saved["model"])
            except Interrupted as pause:
                log.info(pause)
    folder = claim.folder.resolve()
    _settings_used[folder] = cfg.replace({})
    _settings_used[folder]._origin = replace(cfg.origin, given={})  # so that they can be freed
    _models_given.pop(folder, None)  # an earlier call's, in the same folder
    if model is not None:
        _models_given[folder] = model
    if claim.stop.received and is_main_thread():
        signal.raise_signal(signal.Signals[claim.stop.received])
    return Result(claim.folder, read_json(claim.folder / "summary.json"), model)


def load_model(
    path: str | os.PathLike[str],
    cfg: Settings | None = None,
    model: nn.Module | None = None,
    transform: Callable[[Any], Any] | None = None,
) -> LoadedModel:
    """A run's best weights, or a checkpoint's, ready to predict.

    Code that a checkpoint names is never imported. So unless this process has trained the run,
    a model of your own needs the `cfg` that names it, or a `model` to load into. `transform`
    takes a PIL image to the model's input, for a run whose own code did that.
    """
    path = Path(path).expanduser().resolve()
    run = path if path.is_dir() else path.parent.parent
    if model is None and (trained := _models_given.get(run)) is not None:
        model = copy.deepcopy(trained).cpu()
    cfg = (_settings_used.get(run) or load_config()) if cfg is None else _checked(cfg)
    cfg = cfg.replace({"checkpoint": str(path)})
    if model is not None:
        cfg = cfg.replace({"model.target": GIVEN})
        cfg._origin = replace(cfg.origin, given={"model": lambda: model})
    return LoadedModel(load_trained(cfg, _project().recipe(), any_task=True), transform)


def _project() -> Project:
    return find_project("leanloop.recipe")


@contextmanager
def _as_a_guest() -> Iterator[ExitStack]:
    """Puts back the caller's logging, thread count, random generators and grad mode."""
    with (
        as_a_guest(),
        keeping_threads_and_generators(),
        torch.enable_grad(),
        ExitStack() as resources,
    ):
        yield resources


def _checked(cfg: Settings | None) -> Config:
    """A copy, checked again, since a script may have assigned anything to it."""
    if cfg is None:
        return load_config()
    if isinstance(cfg, Config):
        checked = from_values(cfg.as_dict())
        checked._origin = cfg.origin
        checked.mark_as_unset(key for key, _, _ in settings(cfg) if not cfg.is_set(key))
    else:
        checked = from_hydra(cfg) if isinstance(cfg, DictConfig) else from_values(cfg)
    checked._origin = replace(checked.origin, references=recognized_references(checked))
    return checked


def _with_parts(
    cfg: Config, model: nn.Module | None, datasets: Mapping[str, Any] | None, resources: ExitStack
) -> Config:
    given: dict[str, Any] = {}
    changes: dict[str, Any] = {"run_dir": cfg.resume or cfg.run_dir}
    if model is not None:
        if not isinstance(model, nn.Module):
            raise UserError("model= takes an nn.Module. Build it first, as in model=Net().")
        given["model"], changes["model.target"] = _as_at_first(model, resources), GIVEN
    if datasets is not None:
        if not isinstance(datasets, Mapping) or set(datasets) - {"train", "val", "test"}:
            raise UserError('datasets= takes a dict with "train", and perhaps "val" and "test".')
        given["datasets"] = {split: each for split, each in datasets.items() if each is not None}
        changes["data.datasets"] = {split: {"_target_": GIVEN} for split in given["datasets"]}
    cfg = cfg.replace(changes)
    cfg._origin = replace(cfg.origin, given=given)
    return cfg if cfg.resume else _with_fitting_defaults(cfg)


def _with_fitting_defaults(cfg: Config) -> Config:
    """Defaults depend on the parts, which the script may have given after `load_config`."""
    unset = [key for key, _, _ in settings(cfg) if not cfg.is_set(key)]
    defaults = defaults_for(cfg)
    fitting = cfg.replace({key: defaults[key] for key in unset})
    fitting.mark_as_unset(unset)
    if fitting.as_dict() != cfg.as_dict():
        fitting._origin = replace(cfg.origin, from_demo=())
    return fitting


def _as_at_first(model: nn.Module, resources: ExitStack) -> Callable[[], nn.Module]:
    """A run that starts over to fit needs the first weights. A file keeps them out of memory."""
    file = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    torch.save({k: v for k, v in model.state_dict().items() if not is_lazy(v)}, file)

    def reset() -> nn.Module:
        file.seek(0)
        model.load_state_dict(torch.load(file, weights_only=False), strict=False)
        model.zero_grad()
        return model

    return reset
