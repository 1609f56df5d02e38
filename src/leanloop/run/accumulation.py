"""Watching the optimizers of someone's own loop, whose gradients a checkpoint does not hold."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakTensorKeyDictionary

from leanloop.run.states import Stateful
from leanloop.system.errors import UserError


class Accumulation:
    def __init__(self, kept: Mapping[str, Stateful]) -> None:
        self._kept, self._has_stepped, self._has_state = kept, True, False
        self._used: Any = {}  # the gradients that the last optimizer step left, with their versions
        self._hook = register_optimizer_step_post_hook(self._note)

    def close(self) -> None:
        self._hook.remove()

    def start_step(self) -> None:
        if self._has_stepped:
            self._used = WeakTensorKeyDictionary(
                {each: each._version for each in self._gradients()}
            )
        self._has_stepped = False

    @property
    def is_under_way(self) -> bool:
        """Whether there are gradients that no optimizer has used yet."""
        is_new = (self._used.get(each) != each._version for each in self._gradients())
        return not self._has_stepped and any(is_new)

    @property
    def has_trained(self) -> bool:
        """On the present batch."""
        return self._has_stepped or self.is_under_way

    def refuse_unsaved_optimizer(self) -> None:
        kept = self._kept.values()
        if self._has_state and kept and all(isinstance(each, nn.Module) for each in kept):
            raise UserError("An optimizer is not being saved. Hand it to run.restore().")

    def _gradients(self) -> Iterator[Tensor]:
        optimizers = (each for each in self._kept.values() if isinstance(each, Optimizer))
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        return (p.grad for group in groups for p in group["params"] if p.grad is not None)

    def _note(self, optimizer: Optimizer, *arguments: Any) -> None:
        self._has_stepped = True
        self._has_state = self._has_state or any(optimizer.state.values())
