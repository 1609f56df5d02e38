"""The batches of a run, without the run."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from leanloop.config.schema import Config
from leanloop.data.order import one_pass
from leanloop.parts.data import open_loader, plan_steps
from leanloop.parts.model import normalizer
from leanloop.system.errors import UserError
from leanloop.training.recipe import Recipe


@contextmanager
def open_batches(cfg: Config, recipe: Recipe, split: str) -> Iterator[Iterator[Any]]:
    data = recipe.build_data(cfg)
    if split not in data.splits:
        raise UserError(f"There is no {split} split. Use {' or '.join(data.splits)}.")
    if split == "train":
        plan = plan_steps(cfg, data)
        spans = plan.batches(range(plan.steps_in(1)) if plan.by_epoch else count())
    else:
        spans = one_pass(len(data.splits[split]), cfg.loader.batch_size)
    model = None  # which may name its own input statistics
    if cfg.model.maker != "densenet":
        with torch.device("meta"):  # where its weights take no memory
            model = recipe.build_model(cfg.without_weights(), len(data.classes))
    normalize = normalizer(cfg, model, "empty")

    def owned(tensor: Tensor) -> Tensor:
        # A tensor from a worker holds a file open for as long as someone keeps it.
        out = normalize(tensor)
        return out.clone() if out.is_shared() else out

    with closing(open_loader(cfg, data)) as loader:
        batches = loader.batches(split, spans)
        yield (tree_map_only(Tensor, owned, batch.data) for batch in batches if batch.size)
