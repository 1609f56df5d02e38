"""How much a model's activations take for each sample, found from shapes alone."""

import copy
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from leanloop.images.normalize import Normalize
from leanloop.recipe.loop import Objective, Trainer
from leanloop.recipe.model import IMAGENET, evaluating
from leanloop.recipe.tasks import build_task
from leanloop.run.hardware import DTYPES

TRACED_BATCH = 4096  # so large that the weights' gradients vanish beside it


class PeakOfTensors(TorchDispatchMode):
    """The most bytes alive at once in the tensors that operations create."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.alive = 0
        self.peak = 0
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._known.update(_storages((args, kwargs)))
        result = func(*args, **kwargs or {})
        for storage in _storages(result):
            if storage not in self._known:
                self._known.add(storage)
                self.alive += storage.nbytes()
                weakref.finalize(storage, self._freed, storage.nbytes())
        self.peak = max(self.peak, self.alive)
        return result

    def _freed(self, size: int) -> None:
        self.alive -= size


def activation_bytes(trainer: Trainer, model: nn.Module) -> int:
    """For each sample: the peak of a training step or of an evaluation, whichever is higher."""
    try:
        return _trace(trainer, model, torch.device("meta"), TRACED_BATCH)
    except (RuntimeError, NotImplementedError):  # the code reads values, so it needs real ones
        small, large = (_trace(trainer, model, torch.device("cpu"), size) for size in (2, 6))
        return (6 * large - 2 * small) // 4


def _trace(trainer: Trainer, model: nn.Module, device: torch.device, size: int) -> int:
    normalize = Normalize(IMAGENET["mean"], IMAGENET["std"])
    batch = tree_map_only(
        Tensor,
        lambda t: normalize(t.to(device).repeat(size, *[1] * (t.dim() - 1))),
        trainer.loader.example.data,
    )
    # Autocast does not act on the meta device. Casting the whole model comes close.
    run, dtype = trainer.run, DTYPES[trainer.run.hardware.precision]
    model = copy.deepcopy(model).to(device, dtype)
    task = build_task(run.cfg, trainer.data.classes, lambda images: images.to(dtype), device)
    with PeakOfTensors() as tensors:
        Objective(model, task, trainer.batch_norm)(batch, size)[0].backward()
        with torch.no_grad(), evaluating(model, task):
            task.totals(model, batch)
    return int(tensors.peak) // size


def _storages(values: Any) -> list[Any]:
    return [leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
