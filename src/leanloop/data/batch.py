"""What a worker does: turn a range of positions into a batch."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import Dataset, get_worker_info

from leanloop.data.seeding import like_a_worker, seed_position
from leanloop.data.source import Data, NoSample, SupportsIsRandom, SupportsPrefetching, Unreadable
from leanloop.memory import gpu
from leanloop.memory.measure import open_file_limit, open_files
from leanloop.memory.terms import term
from leanloop.system.errors import (
    Failure,
    OutOfMemory,
    TooManyFiles,
    UserError,
    explain_system_error,
)

# The threads that send a batch need a few, and could only print a traceback without them.
SPARE_FILES = 10


class Request(NamedTuple):
    split: str
    positions: Sequence[int]


class Warned(NamedTuple):
    """A warning as text, since its class may not survive the way from a worker."""

    place: str
    text: str


@dataclass
class Batch:
    data: Any = None  # the collated samples; None if there are none
    indices: list[int] = field(default_factory=list)
    skipped: list[Unreadable] = field(default_factory=list)
    warned: list[Warned] = field(default_factory=list)
    bookmark: Any = None  # in a stream, after this batch
    error: Failure | None = None  # returned, since torch would wrap a raised error in a traceback

    @property
    def size(self) -> int:
        return len(self.indices)

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in tree_leaves(self.data) if isinstance(leaf, Tensor))

    def to(self, device: torch.device) -> Any:
        # CUDA keeps a pinned batch alive until its copy is done. Other devices may not.
        is_gpu = gpu.is_gpu(device)
        return tree_map_only(Tensor, lambda t: t.to(device, non_blocking=is_gpu), self.data)


@dataclass
class BatchMaker(Dataset[Batch]):
    """Holds no state: a batch depends on the seed and its positions alone."""

    data: Data
    seed: int
    order: Callable[[int], int]  # from a training position to an index

    def __getitem__(self, request: Request) -> Batch:
        try:
            with like_a_worker(), warnings.catch_warnings(record=True) as caught:
                batch = self._load(*request)
            for each in caught:
                place = f"{each.category.__name__} at {each.filename}:{each.lineno}"
                batch.warned.append(Warned(place, str(each.message)))
        except Failure as error:
            return Batch(error=error)
        except StopIteration as error:  # the DataLoader would take it for the end of the data
            raise RuntimeError("Loading a sample raised StopIteration.") from error
        return batch

    def _load(self, split: str, positions: Sequence[int]) -> Batch:
        source, batch, samples = self.data.splits[split], Batch(), []
        # Seeding takes as long as the rest of loading a cached image, so a source may opt out.
        is_fixed = isinstance(source, SupportsIsRandom) and not source.is_random
        unused_rng = np.random.default_rng(0) if is_fixed else None
        indices = [*map(self.order, positions)] if split == "train" else positions
        with (
            source.prefetching(indices)
            if isinstance(source, SupportsPrefetching)
            else nullcontext()
        ):
            for position, index in zip(positions, indices, strict=True):
                rng = unused_rng or seed_position(self.seed, _seed_for(split, position))
                try:
                    samples.append(source.load(index, rng))
                    batch.indices.append(index)
                except Unreadable as problem:
                    batch.skipped.append(problem.with_traceback(None))
                except NoSample:
                    break
        if split == "train" and (stream := self.data.streams.get(split)):
            batch.bookmark = stream.mark()
        if get_worker_info() and open_files() + SPARE_FILES > open_file_limit():
            raise TooManyFiles
        if samples:
            try:
                batch.data = self.data.collate(samples)
                if get_worker_info():
                    batch.data = tree_map_only(Tensor, _ready_to_send, batch.data)
            except RuntimeError as error:
                if "equal size" in str(error) or "not resizable" in str(error):
                    raise UserError(
                        f"The {split} samples differ in shape, so they make no batch. "
                        "Resize them in your own code, or set data.image_size for a Dataset."
                    ) from None
                if not any(sign in str(error) for sign in ("shared memory", "No space left")):
                    raise explain_system_error(error) or error from None
                raise OutOfMemory(
                    f"/dev/shm is full. Raise Docker's --shm-size, or lower {term('num_workers')}."
                ) from None
        return batch


def _ready_to_send(tensor: Tensor) -> Any:
    if tensor.dim() == 1 and len(tensor) <= 512:
        return _SentByValue(tensor)
    # If the queue's thread did this, a full /dev/shm would hang the run instead of raising.
    return tensor.share_memory_()


@dataclass
class _SentByValue:
    """A small tensor that is pickled, which costs less than a shared-memory file of its own."""

    tensor: Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(torch.tensor, dtype=self.tensor.dtype), (self.tensor.tolist(),)


def _seed_for(split: str, position: int) -> int:
    """No two splits share a seed: val takes the odd negative numbers, and test the even ones."""
    return {"train": position, "val": -1 - 2 * position}.get(split, -2 - 2 * position)
