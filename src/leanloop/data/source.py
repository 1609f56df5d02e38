"""What the loop asks of data. A fork's own source implements `Source` and returns `Data`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

import numpy as np
from torch.utils.data import default_collate

from leanloop.data.packed import PackedList

if TYPE_CHECKING:
    from leanloop.data.streams.numbered import Numbered

T = TypeVar("T")


class Source(Protocol):
    """One split. It is sent to the workers, so keep anything long in a `PackedList`.

    The protocols below describe the members that a source may add.
    """

    @property
    def fingerprint(self) -> str:
        """Changes when the samples do. A run refuses to resume if it has changed."""

    def __len__(self) -> int: ...

    def load(self, index: int, rng: np.random.Generator) -> Any:
        """Tensors, in any tuples, lists or dicts. Raise `Unreadable` to leave the sample out."""


@runtime_checkable
class SupportsLabels(Protocol):
    def labels(self) -> Iterable[int]:
        """Each sample's class, which `loader.balanced` needs."""


@runtime_checkable
class SupportsTargets(Protocol):
    def targets(self) -> Iterable[Any] | None:
        """Each sample's label as `load` gives it, for class weights and a regression's scale.

        Without it, or if it returns None, some samples are loaded to estimate those.
        """


@runtime_checkable
class SupportsContents(Protocol):
    def contents(self) -> str:
        """A digest of the samples themselves, which may cover only some of them.

        A run asks once, and refuses to go on if it differs from its checkpoint's or another rank's.
        """


@runtime_checkable
class SupportsIsRandom(Protocol):
    is_random: bool  # false if `load` draws nothing, which saves seeding each sample


@runtime_checkable
class SupportsIsReady(Protocol):
    is_ready: bool  # true while `load` only copies, which is then done without the workers


@runtime_checkable
class SupportsPrefetching(Protocol):
    def prefetching(self, indices: Sequence[int]) -> AbstractContextManager[None]:
        """These are loaded in the block, in this order, so their reading may start now."""


@dataclass
class Data:
    splits: Mapping[str, Source]  # "train", and "val" and "test" if there are any
    classes: list[str]
    collate: Callable[[list[Any]], Any] = default_collate
    # For the memory log and the plan: what the splits keep, and what a cache will come to hold.
    indexes: list[PackedList[Any]] = field(default_factory=list)
    cache_bytes: int = 0
    streams: Mapping[str, "Numbered"] = field(default_factory=dict)  # behind any of the splits
    example: Any = field(default=None, init=False, repr=False, compare=False)  # the loader sets it


@dataclass(frozen=True)
class Machine:
    """The ranks that share this machine. Without torchrun there is only one."""

    ranks: int = 1

    def once(self, build: Callable[[], T]) -> T:
        """Run `build` on one rank and give its result to all. Mapped lists stay shared."""
        return build()

    def gather(self, value: T) -> list[T]:
        """From every rank of the job, on any machine."""
        return [value]

    @property
    def rank(self) -> int:
        return 0


class NoSample(Exception):
    """A stream has ended before this position."""


class Unreadable(ValueError):
    """A sample that can never be loaded, as opposed to a temporary failure."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"
