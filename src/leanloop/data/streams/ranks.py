"""How the ranks of a loader agree, beside whatever the training loop uses its own group for."""

from datetime import timedelta
from itertools import count
from typing import Any

import torch

from leanloop.system.errors import UserError
from leanloop.system.ranks import Meeting

TO_MEET = timedelta(minutes=10)
_NUMBERS = count()


class Ranks:
    def __init__(self, are_wanted: bool) -> None:
        self._are_wanted, self._name, self._rounds = are_wanted, "", count()
        self._group: Any = None

    @property
    def _meeting(self) -> Meeting:
        """Looked up each time, since a loader may be made before the process group is."""
        return (self._are_wanted and Meeting.of_default_group()) or Meeting(None, 0, 1)

    @property
    def size(self) -> int:
        return self._meeting.size

    @property
    def rank(self) -> int:
        return self._meeting.rank

    def gather(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        self._name = self._name or f"leanloop-stream{next(_NUMBERS)}"
        try:
            return self._meeting.named(f"{self._name}/{next(self._rounds)}").gather(value, TO_MEET)
        except RuntimeError:
            raise UserError(
                "Not every rank loops over this stream. If only some are meant to, give its loader "
                "across_ranks=False."
            ) from None

    def all(self, is_true: bool) -> bool:
        """Cheap enough for every batch."""
        if self.size == 1:
            return is_true
        self._group = self._group or self._meeting.named(f"{self._name}/gloo").gloo_group()
        self._group.allreduce([total := torch.tensor([int(is_true)])]).wait()
        return int(total) == self.size
