"""The values of the next training row, gathered without waiting for the device."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leanloop.memory.monitor import MemoryMonitor
from leanloop.run.world import World
from leanloop.system.errors import UserError


class Meter:
    def __init__(self, monitor: MemoryMonitor, world: World) -> None:
        self._monitor, self._world = monitor, world
        self.restart()

    def restart(self) -> None:
        self.latest: dict[str, Tensor] = {}
        self._sums: dict[str, Tensor] = {}
        self._counts: dict[str, Tensor] = {}
        self._samples = 0
        self._began, self._waited = time.monotonic(), self._monitor.waits.collect()

    def count(self, samples: int) -> None:
        self._samples += samples

    def add(self, means: Mapping[str, Any], samples: int) -> None:
        """Values that are not finite are left out, since their step is skipped."""
        for name, mean in as_scalars(means).items():
            finite = mean.isfinite()
            self._sums[name] = self._sums.get(name, 0) + mean.float().where(finite, 0) * samples
            self._counts[name] = self._counts.get(name, 0) + finite * samples

    def read(self) -> dict[str, float]:
        """Over all ranks, since the last reading. This is where the host waits for the device."""
        sums, counts = map(self._world.sum_totals, (self._sums, self._counts))
        values = {name: (sums[name] / counts[name]).item() for name in sums}
        values |= {name: value.item() for name, value in self.latest.items()}
        waited = self._monitor.waits.collect() - self._waited
        samples, waits = zip(*self._world.gather_numbers([self._samples, waited]), strict=True)
        seconds = time.monotonic() - self._began
        self.restart()
        return values | {
            "samples_per_second": sum(samples) / seconds,
            "data_wait": max(waits) / seconds,
        }


def as_scalars(values: Mapping[str, Any]) -> dict[str, Tensor]:
    scalars = {}
    for name, value in values.items():
        if name in ("step", "split"):
            raise UserError(f"Every log row has a {name} already. Give your value another name.")
        try:
            # Without detach(), a logged loss would keep its whole graph alive.
            is_tensor = isinstance(value, Tensor)
            scalar = (
                value.detach().clone() if is_tensor else torch.tensor(value, dtype=torch.double)
            )
            scalars[name] = scalar.reshape(())
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"Cannot log {name}, which is not one number. Log its mean.") from None
    return scalars
