"""Skipping and counting the steps that are not finite, without waiting for the device."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from leanloop.memory import gpu
from leanloop.parts.hardware import Hardware
from leanloop.system.console import log
from leanloop.system.errors import Diverged

LONGEST_STREAK = 5  # of non-finite steps, at which a run has diverged
# With these, Adam asks any visible GPU whether it is capturing a graph, which opens a context.
_GPU_CHECKS = ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check")


class GradScaler(torch.amp.GradScaler):
    """torch's scaler skips a non-finite step only under fp16. This one always does, and counts."""

    def __init__(self, hardware: Hardware) -> None:
        super().__init__(hardware.device.type, 2.0**10, enabled=hardware.precision == "fp16")
        zero = torch.zeros((), dtype=torch.int64, device=hardware.device)
        self._counts = dict.fromkeys(("skipped", "streak", "longest_streak"), zero)
        self._bad_loss = self._bad_gradient = zero.bool()
        self._unscaled: set[Optimizer] = set()
        self.stepped: set[Optimizer] = set()  # those that have taken a step
        self._announced = 0

    def scale(self, outputs: Any) -> Any:
        self._bad_loss = self._bad_loss | ~outputs.isfinite().all()
        # The factor is 1, or NaN for a non-finite loss. Its gradient then tells every rank to skip.
        return super().scale(outputs * (1 + 0 * outputs.detach()))

    def unscale_(self, optimizer: Optimizer) -> None:
        if optimizer not in self._unscaled:
            self._unscaled.add(optimizer)
            super().unscale_(optimizer)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        self.unscale_(optimizer)
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"]]
        values = [g._values() if g.is_sparse else g for g in gradients if g is not None]
        bad = ~nn.utils.get_total_norm(values).isfinite()
        self._bad_gradient = self._bad_gradient | bad
        # A fused kernel skips by itself, so the host need not wait to find out. It must not skip
        # the first step, though: that would leave SGD's momentum uninitialised.
        if gpu.is_gpu(bad.device) and _is_fused(optimizer) and optimizer in self.stepped:
            optimizer.found_inf = bad.float()  # type: ignore[attr-defined]
        elif bad:
            return
        if bad.is_cpu:
            vars(optimizer).update(dict.fromkeys(_GPU_CHECKS, lambda: None))
        optimizer.step(*args, **kwargs)
        self.stepped.add(optimizer)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        super().update(new_scale)
        # Overflowing gradients are how fp16 finds its scale, so they make no streak.
        is_bad = self._bad_loss if self.is_enabled() else self._bad_gradient
        streak = (self._counts["streak"] + 1) * is_bad
        self._counts = {
            "skipped": self._counts["skipped"] + self._bad_gradient,
            "streak": streak,
            "longest_streak": self._counts["longest_streak"].maximum(streak),
        }
        self._bad_loss = self._bad_gradient = torch.zeros_like(is_bad)
        self._unscaled.clear()

    def count(self, name: str) -> int:
        """`skipped`, `streak` or `longest_streak`. This waits for the device."""
        return int(self._counts[name])

    def is_steady(self) -> bool:
        """False during a streak, and after one that the next review will stop the run for."""
        return not self.count("streak") and self.count("longest_streak") < LONGEST_STREAK

    def announce_skips(self, step: int) -> None:
        if (skipped := self.count("skipped")) > self._announced:
            self._announced = skipped
            usual = " A few are usual under fp16." if self.is_enabled() else ""
            log.warning(f"{skipped:,} of {step:,} steps were not finite, and were skipped.{usual}")

    def review(self, longest_streak: int, step: int) -> None:
        """Judge the steps since the last call, given the longest streak of any rank."""
        self._counts["longest_streak"] = torch.zeros_like(self._counts["streak"])
        if not self._announced:  # the total follows at the end of the run
            self.announce_skips(step)
        if longest_streak >= LONGEST_STREAK:
            what = f"The loss or its gradient was not finite for {longest_streak} steps in a row"
            raise diverged(step, what)
        if self.get_scale() < 1:
            raise diverged(step, "Non-finite steps have brought the fp16 loss scale below 1")

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {name: self.count(name) for name in self._counts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "scale" in state_dict:  # the precision may change when a run resumes
            super().load_state_dict(state_dict)
        for name, count in self._counts.items():
            self._counts[name] = torch.full_like(count, state_dict[name])


def _is_fused(optimizer: Optimizer) -> bool:
    reads_found_inf = getattr(optimizer, "_step_supports_amp_scaling", False)
    return reads_found_inf and all(group.get("fused") for group in optimizer.param_groups)


def diverged(step: int, what: str) -> Diverged:
    return Diverged(
        f"{what}, so the run stops at step {step}. Start a new run with a lower optimizer.lr "
        "or with optimizer.clip_norm=1, or try trainer.precision=fp32."
    )
