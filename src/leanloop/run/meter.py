"""The training loss and speed between two log rows, gathered without waiting for the device."""

import math
import time

import torch
from torch import Tensor

from leanloop.memory.monitor import MemoryMonitor
from leanloop.run.world import World


class Meter:
    def __init__(self, device: torch.device, monitor: MemoryMonitor, world: World) -> None:
        self._device, self._monitor, self._world = device, monitor, world
        self.bad_streak = torch.zeros((), device=device)  # non-finite steps in a row
        self.restart()

    def restart(self) -> None:
        self._loss = torch.zeros((), device=self._device)
        self._finite_samples = torch.zeros((), device=self._device)
        self._samples = 0
        self._began, self._waited = time.monotonic(), self._monitor.waited_seconds

    def add(self, summed_loss: Tensor, samples: int, gradient_is_finite: Tensor) -> None:
        finite = summed_loss.isfinite() & gradient_is_finite
        self._loss += summed_loss.where(finite, 0)
        self._finite_samples += samples * finite
        self._samples += samples
        self.bad_streak = (self.bad_streak + 1) * ~finite

    def read(self) -> dict[str, float]:
        """Over all ranks, since the last reading. This is where the host waits for the device."""
        sums = torch.stack([self._loss, self._finite_samples, self.bad_streak]).tolist()
        seconds = time.monotonic() - self._began
        waited = self._monitor.waited_seconds - self._waited
        rows = self._world.gather_numbers([*sums, self._samples, waited])
        losses, counted, streaks, samples, waits = zip(*rows, strict=True)
        self.restart()
        return {
            "loss": sum(losses) / sum(counted) if sum(counted) else math.nan,
            "samples_per_second": sum(samples) / seconds,
            "data_wait": max(waits) / seconds,
            "non_finite_steps": int(max(streaks)),
        }
