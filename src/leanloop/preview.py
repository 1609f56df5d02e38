"""The batches of a run, without the run."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from leanloop.config import Config
from leanloop.data.order import one_pass, plan_steps
from leanloop.errors import UserError
from leanloop.recipe.data import build_data, build_loader
from leanloop.recipe.model import build_model, normalizer, without_weights


@contextmanager
def open_batches(cfg: Config, split: str = "train") -> Iterator[Iterator[Any]]:
    """(normalised images, labels) on the CPU, as the model gets them. The caller owns them.

    "train" gives the first epoch, or never ends under `loader.sampling=infinite`. "val" and "test"
    give one pass. Leaving the block ends the workers.
    """
    data = build_data(cfg)
    if split not in data.splits:
        raise UserError(f"There is no {split} split. Use {' or '.join(data.splits)}.")
    if split == "train":
        plan = plan_steps(cfg.loader, data, cfg.trainer.accumulate_steps)
        spans = plan.batches(range(plan.steps_in(1)) if plan.by_epoch else count())
    else:
        spans = one_pass(len(data.splits[split]), cfg.loader.batch_size)
    model = (
        torch.nn.Identity() if cfg.model.maker == "densenet" else _on_meta(cfg, len(data.classes))
    )
    normalize = normalizer(cfg, model, "empty")

    def owned(tensor: Tensor) -> Tensor:
        # A tensor from a worker holds a file open for as long as someone keeps it.
        out = normalize(tensor)
        return out.clone() if out.is_shared() else out

    with closing(build_loader(cfg, data)) as loader:
        batches = loader.batches(split, spans)
        yield (tree_map_only(Tensor, owned, batch.data) for batch in batches if batch.size)


def _on_meta(cfg: Config, num_classes: int) -> torch.nn.Module:
    """A model may name its own input statistics. On this device its weights take no memory."""
    with torch.device("meta"):
        return build_model(without_weights(cfg), num_classes)
