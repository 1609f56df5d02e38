"""Watching the optimizers of someone's own loop, whose gradients a checkpoint does not hold."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from leanloop.run.states import Stateful
from leanloop.system.errors import UserError


class Accumulation:
    def __init__(self, kept: Mapping[str, Stateful]) -> None:
        self._kept, self._has_stepped, self._has_state = kept, True, False
        self._hook = register_optimizer_step_post_hook(self._note)

    def close(self) -> None:
        self._hook.remove()

    def start_step(self) -> None:
        self._has_stepped = False

    @property
    def is_under_way(self) -> bool:
        """Whether the last batch has left gradients that no optimizer has used yet."""
        optimizers = (each for each in self._kept.values() if isinstance(each, Optimizer))
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        has_gradients = (p.grad is not None for group in groups for p in group["params"])
        return not self._has_stepped and any(has_gradients)

    def refuse_unsaved_optimizer(self) -> None:
        kept = self._kept.values()
        if self._has_state and kept and all(isinstance(each, nn.Module) for each in kept):
            raise UserError("An optimizer is not being saved. Hand it to run.restore().")

    def _note(self, optimizer: Optimizer, *arguments: Any) -> None:
        self._has_stepped = True
        self._has_state = self._has_state or any(optimizer.state.values())
