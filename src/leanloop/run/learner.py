"""Everything that a step changes: the weights, the optimizer, and the weights' average."""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from leanloop.config import Config
from leanloop.data.batch import Batch
from leanloop.errors import UserError
from leanloop.recipe.optimizer import build_optimizer
from leanloop.recipe.tasks import Task
from leanloop.run.hardware import Hardware


class Learner:
    def __init__(
        self, cfg: Config, model: nn.Module, task: Task, hardware: Hardware, ranks: int = 1
    ) -> None:
        self.model, self.task, self.hardware = model.to(hardware.device), task, hardware
        self._cfg = cfg
        self.optimizer = build_optimizer(cfg.optimizer, model)
        is_fp16 = hardware.precision == "fp16"
        self.scaler = torch.amp.GradScaler(hardware.device.type, 2.0**10, enabled=is_fp16)
        self.average = AveragedModel(model, use_buffers=True) if cfg.trainer.ema else None
        kinds = ("running_mean", "running_var")
        self._statistics = [b for name, b in model.named_buffers() if name.endswith(kinds)]
        self._good_statistics: Tensor | None = None
        self._takes_one: bool | None = None
        self._objective: nn.Module = _Objective(model, task, cfg.trainer.compile)
        if ranks > 1:
            self._objective = DistributedDataParallel(
                self._objective, broadcast_buffers=False, gradient_as_bucket_view=True
            )

    @property
    def validated(self) -> nn.Module:
        """The weights that are scored and shipped."""
        return self.average.module if self.average else self.model

    def start_training(self) -> None:
        self._mend_statistics()
        self.model.train()
        for module in self.model.modules():  # a frozen layer's statistics stay frozen too
            parameters = list(module.parameters())
            if parameters and not any(parameter.requires_grad for parameter in parameters):
                module.eval()

    def syncing(self, now: bool) -> AbstractContextManager[None]:
        """Ranks exchange gradients only on a step's last batch."""
        if now or not isinstance(self._objective, DistributedDataParallel):
            return nullcontext()
        return self._objective.no_sync()

    def loss(self, batch: Batch) -> tuple[Tensor, int]:
        """The mean loss, and how many samples went into it."""
        usable = batch.size > 1 or (batch.size == 1 and self._can_train_on_one(batch))
        with self.hardware.autocast():
            loss = self._objective(batch.to(self.hardware.device) if usable else None)
        return loss, batch.size * usable

    def update(self, step: int, rate_factor: float) -> Tensor:
        """Apply and clear the gradients, unless they are not finite. Returns whether they were."""
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * rate_factor
        self.scaler.unscale_(self.optimizer)
        parameters = [p for p in self.model.parameters() if p.grad is not None]
        norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        if limit := self._cfg.optimizer.clip_norm:
            nn.utils.clip_grads_with_norm_(parameters, limit, norm)
        finite = norm.isfinite()
        if self.scaler.is_enabled():
            self.scaler.step(self.optimizer)
            self.scaler.update()
            finite = torch.ones_like(finite)  # overflowing now and then is how it finds its scale
        elif finite.is_cuda and self.optimizer.defaults.get("fused") and self.optimizer.state:
            # The kernel skips the update by itself, so the host need not wait to find out. Not
            # before the state exists, which a skipped step would leave uninitialised.
            self.optimizer.found_inf = (~finite).float()  # type: ignore[attr-defined]
            self.optimizer.step()
        elif finite:
            self.optimizer.step()
        self.optimizer.zero_grad()
        self._mend_statistics()
        if self.average and (decay := self._cfg.trainer.ema):
            # Less decay at first, or the average would long remember the initial weights.
            self.average.multi_avg_fn = get_ema_multi_avg_fn(min(decay, (1 + step) / (10 + step)))
            self.average.update_parameters(self.model)
        return finite

    def is_finite(self) -> bool:
        tensors = self.model.state_dict().values()
        return bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())

    def state_dict(self) -> dict[str, Any]:
        """What resuming needs besides the validated weights."""
        return {
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "unaveraged": dict(self.model.state_dict()) if self.average else None,
        }

    def load_state_dict(self, validated: dict[str, Tensor], state: dict[str, Any]) -> None:
        self.validated.load_state_dict(validated)
        if self.average:
            self.model.load_state_dict(state["unaveraged"])
            self.average.n_averaged.fill_(1)
        # Copied, or the optimizer would go on using tensors mapped from the checkpoint's file.
        self.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def _mend_statistics(self) -> None:
        """One non-finite batch would spoil BatchNorm's for good, so put back the last good ones."""
        if not (buffers := self._statistics):
            return
        now = torch.cat(buffers)
        if self._good_statistics is not None:
            now = now.where(now.isfinite(), self._good_statistics)
            torch._foreach_copy_(buffers, now.split([len(buffer) for buffer in buffers]))
        self._good_statistics = now

    def _can_train_on_one(self, batch: Batch) -> bool:
        """BatchNorm cannot once a map has shrunk to one pixel. Find out without leaving a trace."""
        if self._takes_one is None:
            statistics = [buffer.clone() for buffer in self.model.buffers()]
            try:
                with torch.no_grad(), torch.random.fork_rng(devices=[]), self.hardware.autocast():
                    self.task.loss(self.model, batch.to(self.hardware.device))
                self._takes_one = True
            except ValueError as error:
                if "more than 1 value per channel" not in str(error):
                    raise
                self._takes_one = False
            for buffer, before in zip(self.model.buffers(), statistics, strict=True):
                buffer.copy_(before)
        if not self._takes_one and self._cfg.loader.batch_size == 1:
            raise UserError(
                "BatchNorm cannot train on one image this small. Raise loader.batch_size."
            )
        return self._takes_one


class _Objective(nn.Module):
    """Model and loss as one module, so that a rank with nothing to learn still goes through DDP."""

    def __init__(self, model: nn.Module, task: Task, compiled: bool) -> None:
        super().__init__()
        self.model: Any = torch.compile(model) if compiled else model
        self.task = task

    def forward(self, batch: Any) -> Tensor:
        if batch is None:  # a zero gradient for every parameter, which the other ranks wait for
            return 0 * torch.stack([parameter.sum() for parameter in self.parameters()]).sum()
        return self.task.loss(self.model, batch)
