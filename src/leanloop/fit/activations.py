"""How much a model's activations take for each sample, found from shapes alone."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from leanloop.config import Config
from leanloop.console import log
from leanloop.data.batch import Batch
from leanloop.data.seeding import like_a_worker
from leanloop.errors import Stop
from leanloop.images.normalize import Normalize
from leanloop.models.recompute import recompute_blocks
from leanloop.recipe.model import IMAGENET, evaluating
from leanloop.recipe.tasks import build_task, split_loss

TRACED_BATCH = 4096  # so large that the weights' gradients vanish beside it
Work = Callable[[nn.Module, Any, torch.device, torch.dtype], None]


def training_step(cfg: Config, classes: list[str], recompute: bool = False) -> Work:
    """The task's loss with its backward pass, and then its evaluation."""

    def work(model: nn.Module, batch: Any, device: torch.device, dtype: torch.dtype) -> None:
        if recompute:
            recompute_blocks(model)
        task = build_task(cfg.replace({}), classes, lambda images: images.to(dtype), device)
        split_loss(task.loss(model, batch))[0].backward()
        with torch.no_grad(), evaluating(model, task):
            task.totals(model, batch)

    return work


@torch.no_grad()
def inference(model: nn.Module, batch: Any, device: torch.device, dtype: torch.dtype) -> None:
    model(batch[0].to(dtype))


def activation_bytes(work: Work, model: nn.Module, example: Batch, dtype: torch.dtype) -> int:
    """The peak of `work` for each sample. The model and the random state stay as they are."""

    def peak(device: str, size: int) -> int:
        normalize = Normalize(IMAGENET["mean"], IMAGENET["std"])
        batch = tree_map_only(
            Tensor,
            lambda t: normalize(t.to(device).repeat(size, *[1] * (t.dim() - 1))),
            example.data,
        )
        # Autocast does not act on the meta device. Casting the whole model comes close.
        stand_in = _stand_in(model, device).to(dtype)
        with like_a_worker(), PeakOfTensors() as tensors:
            work(stand_in, batch, torch.device(device), dtype)
        return int(tensors.peak)

    try:
        try:
            return peak("meta", TRACED_BATCH) // TRACED_BATCH
        except (RuntimeError, TypeError):  # the code reads values, so it needs real ones
            return max(0, peak("cpu", 4) - peak("cpu", 2)) // 2
    except Stop:
        raise
    except Exception as error:  # if the real step fails too, it will say why
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        log.warning(f"The activations cannot be predicted, and are left out ({reason}).")
        return 0


def _stand_in(model: nn.Module, device: str) -> nn.Module:
    """A copy that takes no memory for its weights."""
    weights = {id(p): nn.Parameter(p.data.to(device), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, weights).to(device)


class PeakOfTensors(TorchDispatchMode):
    """The most bytes alive at once in the tensors that operations create."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.alive = 0
        self.peak = 0
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._known.update(_storages((args, kwargs)))
        result = _norm_shapes(func, args) or func(*args, **kwargs or {})
        for storage in _storages(result):
            if storage not in self._known:
                self._known.add(storage)
                self.alive += storage.nbytes()
                weakref.finalize(storage, self._freed, storage.nbytes())
        self.peak = max(self.peak, self.alive)
        return result

    def _freed(self, size: int) -> None:
        self.alive -= size


def _norm_shapes(func: Any, args: Any) -> tuple[Tensor, ...] | None:
    """BatchNorm's own meta kernels are written in Python, and would double the time of a trace."""
    norms = torch.ops.aten.native_batch_norm, torch.ops.aten.native_batch_norm_backward
    if func.overloadpacket not in norms or not args[0].is_meta:
        return None
    channels = args[0].shape[1]
    return torch.empty_like(args[0]), args[0].new_empty(channels), args[0].new_empty(channels)


def _storages(values: Any) -> list[Any]:
    return [leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
