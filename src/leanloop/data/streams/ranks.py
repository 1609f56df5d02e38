"""How the ranks of a loader agree, beside whatever the training loop uses its own group for."""

import pickle
from datetime import timedelta
from itertools import count
from typing import Any

import torch
from torch import distributed

from leanloop.system.errors import UserError

TO_MEET, PATIENCE = timedelta(minutes=10), timedelta(hours=2)
_NUMBERS = count()


class Ranks:
    def __init__(self, are_wanted: bool) -> None:
        self._are_wanted, self._name, self._rounds = are_wanted, "", count()
        self._group: Any = None

    @property
    def size(self) -> int:
        is_on = self._are_wanted and distributed.is_available() and distributed.is_initialized()
        return distributed.get_world_size() if is_on else 1

    @property
    def rank(self) -> int:
        return distributed.get_rank() if self.size > 1 else 0

    def gather(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        self._name = self._name or f"leanloop-stream{next(_NUMBERS)}"
        store = distributed.PrefixStore(f"{self._name}/{next(self._rounds)}", _default_store())
        store.set(str(self.rank), pickle.dumps(value))  # type: ignore[arg-type]
        try:
            store.wait([*map(str, range(self.size))], TO_MEET)
        except RuntimeError:
            raise UserError(
                "Not every rank loops over this stream. If only some are meant to, give its loader "
                "across_ranks=False."
            ) from None
        return [pickle.loads(store.get(str(rank))) for rank in range(self.size)]

    def all(self, is_true: bool) -> bool:
        """Cheap enough for every batch."""
        if self.size == 1:
            return is_true
        if not self._group:
            store = distributed.PrefixStore(f"{self._name}/gloo", _default_store())
            self._group = distributed.ProcessGroupGloo(store, self.rank, self.size, PATIENCE)
        self._group.allreduce([total := torch.tensor([int(is_true)])]).wait()
        return int(total) == self.size


def _default_store() -> Any:
    return distributed.distributed_c10d._get_default_store()
