"""What the verbs, the fitting and the Python API ask of a recipe, which is a package."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from leanloop.config.schema import Config
from leanloop.data.source import Data, Machine
from leanloop.run.checkpoints import Checkpoint
from leanloop.system.console import log, plain
from leanloop.system.errors import UserError
from leanloop.training.run import TrainingRun


class Recipe(Protocol):
    __name__: str

    def train(self, run: TrainingRun) -> None:
        """It is called again from the top if settings change to fit the memory."""

    def Trainer(self, run: TrainingRun) -> Any:
        """The set-up alone, for `compare`. It has `data`, `model`, `loader` and `train_step`."""

    def build_data(self, cfg: Config, machine: Machine | None = None) -> Data: ...

    def build_model(
        self,
        cfg: Config,
        num_classes: int,
        classes: list[str] | None = None,
        data: Data | None = None,
    ) -> nn.Module: ...

    def build_task(
        self,
        cfg: Config,
        classes: list[str],
        normalize: Callable[[Tensor], Tensor],
        device: torch.device,
    ) -> Any: ...

    def label_kind(self, cfg: Config) -> Any:
        """How an image folder's labels are read: a `TaskKind`, or None."""


def refuse_other_recipe(saved: Checkpoint | None, recipe: Recipe) -> None:
    """A project's run needs that project's code.

    A project may take over any run, though, since it starts as a copy and may be renamed.
    """
    name = (saved or {}).get("recipe", "")
    if not name or name == recipe.__name__:
        return
    if _is_shipped(recipe.__name__):
        raise UserError(
            f"This run was trained by the project {plain(name)}. Run the command in its folder."
        )
    log.info(f"This run was trained by {plain(name)}, and now gets the code of {recipe.__name__}.")


def _is_shipped(name: str) -> bool:
    return name.startswith("leanloop.")
