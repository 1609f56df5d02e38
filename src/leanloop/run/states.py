"""The objects that a checkpoint holds, each under the name that `Run.restore` got it by."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from leanloop.data.random_state import GENERATORS, set_states, states_of, storable
from leanloop.system.errors import UserError


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


@dataclass
class KeptGenerator:
    generator: Any

    def state_dict(self) -> Any:
        return storable(states_of([self.generator]))

    def load_state_dict(self, state: Any) -> None:
        set_states([self.generator], state)


@dataclass
class KeptDict:
    values: dict[Any, Any]

    def state_dict(self) -> Any:
        return dict(self.values)

    def load_state_dict(self, state: Any) -> None:
        self.values.update(state)


def as_stateful(name: str, kept: Any) -> Stateful:
    if isinstance(kept, Stateful):
        return kept
    if isinstance(kept, dict):
        return KeptDict(kept)
    if isinstance(kept, GENERATORS):
        return KeptGenerator(kept)
    raise UserError(f"To save {name}, put it in a dict, or give it state_dict and load_state_dict.")


def state_on_cpu(kept: Stateful) -> Any:
    state = kept.state_dict()
    state = tree_map_only(Tensor, Tensor.cpu, dict(state) if isinstance(kept, nn.Module) else state)
    # A schedule that uses np.cos leaves numpy's numbers, which `torch.load` would refuse.
    return tree_map_only(np.generic, lambda number: number.item(), state)


def load_state(name: str, kept: Stateful, state: Any) -> None:
    if state is None:
        return
    if not isinstance(kept, nn.Module):
        # Only a module copies what it loads. Others would keep tensors mapped from the file.
        state = copy.deepcopy(state)
    if isinstance(kept, Optimizer):
        state["param_groups"] = _groups_to_load(state["param_groups"], kept)
    try:
        kept.load_state_dict(state)
        if isinstance(kept, Optimizer):
            _match_layouts(kept)
    except (RuntimeError, ValueError, KeyError) as error:
        raise UserError(
            f"The checkpoint's {name} does not fit the one built now ({str(error)[:200]}). Undo "
            "the change to the code, or start a new run_dir."
        ) from None


def _groups_to_load(saved: list[dict[str, Any]], optimizer: Optimizer) -> list[dict[str, Any]]:
    """Groups added since the checkpoint start afresh. The kernels stay those for this device."""
    built = optimizer.state_dict()["param_groups"]
    for old, new in zip(saved, built, strict=False):
        old.update({key: new[key] for key in ("fused", "foreach") if key in new})
    return [*saved, *built[len(saved) :]]


def _match_layouts(optimizer: Optimizer) -> None:
    """`model.channels_last` may have changed, and a fused kernel ignores a tensor's strides."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            is_like = isinstance(value, Tensor) and value.shape == parameter.shape
            if is_like and value.stride() != parameter.stride():
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def has_finite_weights(kept: Stateful) -> bool:
    if not isinstance(kept, nn.Module):
        return True
    # A buffer may hold infinities on purpose, as an attention mask does.
    checks = [p.isfinite().all() for p in kept.parameters()]
    checks += [~buffer.isnan().any() for buffer in kept.buffers()]
    return not checks or bool(torch.stack(checks).all())


def trainable(kept: Mapping[str, Stateful]) -> dict[str, list[bool]]:
    """Each module's `requires_grad`s, which its state_dict leaves out."""
    modules = {name: each for name, each in kept.items() if isinstance(each, nn.Module)}
    return {name: [p.requires_grad for p in each.parameters()] for name, each in modules.items()}


def set_trainable(kept: Mapping[str, Any], flags: dict[str, list[bool]]) -> None:
    for name in flags.keys() & kept.keys():
        for parameter, flag in zip(kept[name].parameters(), flags[name], strict=True):
            parameter.requires_grad_(flag)
