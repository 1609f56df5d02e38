"""`optimizer.lr=auto`: a learning rate from the scale of the initial weights.

Adam moves every weight by about the rate, whatever the gradient's size. A norm layer undoes the
scale of the weights before it, so what counts is the rate as a share of that scale. Pretrained
models differ in it by a factor of ten.
"""

import statistics
from dataclasses import asdict, dataclass

from torch import nn

from leanloop.config.schema import Config
from leanloop.run.run import Run
from leanloop.system.console import log
from leanloop.system.errors import UserError
from leanloop.vision.models.heads import head_prefixes

SHARE = 0.01  # of the typical weight
PLAIN_RATE = 4e-4  # for a head, which is new, so the scale of the body says nothing about it


@dataclass
class Rate:
    """Checkpoints hold it, because a resumed run no longer has the initial weights."""

    lr: float

    def state_dict(self) -> dict[str, float]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.lr = state["lr"]


def with_auto_rate(cfg: Config, model: nn.Module, run: Run) -> Config:
    """The settings with a number in place of `auto`."""
    if cfg.optimizer.lr != "auto":
        return cfg
    if "adam" not in (kind := cfg.optimizer.target or cfg.optimizer.name).lower():
        raise UserError(f"optimizer.lr=auto suits Adam and its kin, not {kind}. Give a number.")
    rate = Rate(run.world.from_main(lambda: rate_for(model)))
    run.restore(auto_rate=rate)
    head = PLAIN_RATE * cfg.optimizer.head_lr_factor
    log.info(f"optimizer.lr=auto is {rate.lr:g} for these weights, and {head:g} for the head.")
    return cfg.replace({"optimizer.lr": rate.lr, "optimizer.head_lr_factor": head / rate.lr})


def rate_for(model: nn.Module) -> float:
    """A share of the median root mean square of the body's weight matrices, to two digits."""
    heads = head_prefixes(model)
    scales = [
        weight.detach().abs().float().square().mean().sqrt().item()
        for name, weight in model.named_parameters()
        if weight.dim() > 1 and not name.startswith(heads) and weight.any()
    ]
    return float(f"{SHARE * statistics.median(scales):.2g}") if scales else PLAIN_RATE
