"""Pinning batches for a GPU, and going on without it where that fails."""

import torch
from torch.utils._pytree import tree_map
from torch.utils.data._utils.pin_memory import pin_memory

from leanloop.data.batch import Batch
from leanloop.memory import gpu
from leanloop.memory.terms import term
from leanloop.system.console import log
from leanloop.system.errors import first_line


class Pinner:
    def __init__(self, device: torch.device) -> None:
        self._device, self.works = device, True
        self(Batch(torch.zeros(1)))  # finds out now whether pinning works

    def __call__(self, batch: Batch) -> Batch:
        try:
            if self.works:
                with gpu.using(self._device.index):  # pinning opens a context on the thread's card
                    batch.data = tree_map(pin_memory, batch.data)
        except Exception as error:
            self.works = False
            log.warning(
                f"Pinning memory failed ({first_line(error)}), so the run goes on without "
                f"it. {term('pin_memory')}={term('False')} skips the attempt."
            )
        return batch
