"""An image folder as a source: an index of paths, decoded lazily in the workers."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

import numpy as np
import torch

from leanloop.config import AugmentConfig, DataConfig, MemoryConfig
from leanloop.console import log
from leanloop.data.packed import PackedList
from leanloop.data.source import Data, Machine, Unreadable
from leanloop.errors import UserError
from leanloop.files import cache_folder
from leanloop.images.cache import PixelCache, Reduced, fit_area
from leanloop.images.decode import Picture
from leanloop.images.index import FileCounts, count_files, list_files
from leanloop.images.transforms import TrainTransform, center_crop
from leanloop.memory.budget import START
from leanloop.memory.buffers import describe_buffer, require_room
from leanloop.memory.sizes import format_size

Index = PackedList[tuple[str, int]]  # path below the base, class number


@dataclass
class ImageFiles:
    base: str
    index: Index
    side: int
    eval_crop: float
    value_range: Sequence[float] | None
    fingerprint: str = ""
    distinct: int = 0  # fewer than the index holds under data.repeat_to
    augment: TrainTransform | None = None
    cache: PixelCache | None = None
    interpolation: str = "bilinear"
    is_center_cropped = True  # so `predict` can prepare other images in the same way

    def __len__(self) -> int:
        return len(self.index)

    @property
    def is_random(self) -> bool:
        return self.augment is not None

    @property
    def is_ready(self) -> bool:
        """Whether the cache holds every sample in its final form, so that loading only copies."""
        return self.cache is not None and not self.is_random and self.cache.is_full

    def labels(self) -> Iterator[int]:
        return (label for _, label in self.index)

    def load(self, index: int, rng: np.random.Generator) -> tuple[torch.Tensor, int]:
        name, label = self.index[index]
        try:
            return self._image(index, f"{self.base}/{name}", rng), label
        except Unreadable as problem:  # the relative path stays true if the folder moves
            raise Unreadable(name, problem.reason) from None

    @property
    def cached_area(self) -> int:
        """Evaluation caches its final crop. Training caches enough of a 4:3 picture to crop."""
        return round(self.side / self.eval_crop) ** 2 * 4 // 3 if self.augment else self.side**2

    def _image(self, index: int, path: str, rng: np.random.Generator) -> torch.Tensor:
        if self.cache:
            kept = self.cache.get(index % self.distinct, path, lambda: self._reduce(path))
            return self.augment(kept, rng) if self.augment else torch.from_numpy(kept.stored)
        picture = Picture(path, self.value_range)
        return self.augment(picture, rng) if self.augment else self._center(picture)

    def _center(self, picture: Picture) -> torch.Tensor:
        return center_crop(picture, self.side, self.eval_crop, self.interpolation)

    def _reduce(self, path: str) -> Reduced:
        picture = Picture(path, self.value_range)
        if self.augment:
            return fit_area(picture, self.cached_area, self.interpolation)
        return Reduced(self._center(picture).numpy(), picture.size)


def open_folder(
    data: DataConfig, augment: AugmentConfig, memory: MemoryConfig, machine: Machine
) -> Data:
    shared = data.storage == "mmap"
    base, counted, indexes = machine.once(lambda: _index(data)) if shared else _index(data)
    splits = {
        split: ImageFiles(
            str(base),
            index,
            data.image_size,
            augment.eval_crop,
            data.value_range,
            counted.fingerprints[split],
            distinct=min(len(index), counted.counts[split].total()),
            augment=TrainTransform(augment, data.image_size) if split == "train" else None,
            interpolation=augment.interpolation,
        )
        for split, index in indexes.items()
    }
    cache_bytes = 0 if data.cache == "none" else _attach_caches(data, memory, machine, splits)
    return Data(splits, counted.classes, indexes=list(indexes.values()), cache_bytes=cache_bytes)


def cache_size(sources: Sequence[ImageFiles]) -> int:
    return sum(PixelCache.bytes_for(source.distinct, source.cached_area) for source in sources)


def _index(data: DataConfig) -> tuple[Path, FileCounts, dict[str, Index]]:
    listing = list_files(data)
    counted = count_files(listing)
    for warning in listing.warnings:
        log.warning(warning)
    numbers = {name: number for number, name in enumerate(counted.classes)}

    def entries(split: str) -> Iterator[tuple[str, int]]:
        return ((f.path, numbers[f.label]) for f, _ in listing.entries() if f.split == split)

    indexes = {}
    for split in counted.counts:
        items = entries(split)
        if split == "train" and data.repeat_to:
            # Each repeat unpacks new objects, so a list costs what that many real files would.
            once = PackedList(items)
            items = islice((item for _ in count() for item in once), data.repeat_to)
        indexes[split] = PackedList(items, data.storage)
    return listing.base, counted, indexes


def _attach_caches(
    data: DataConfig, memory: MemoryConfig, machine: Machine, splits: dict[str, ImageFiles]
) -> int:
    size, strategy = cache_size(list(splits.values())), memory.preallocate
    files: dict[str, Path] = {}
    if data.cache == "ram":
        needed, fix = size * machine.ranks, "Use data.cache=disk or data.cache=none."
        machine.once(lambda: require_room(needed, memory.limit, "The image cache", fix, START))
        log.info(f"RAM cache of {format_size(size)}: {describe_buffer(size, strategy)}.")
        if machine.ranks > 1:
            log.info("Each rank has a RAM cache of its own. They would share data.cache=disk.")
    else:
        folder = _cache_folder_outside(Path(data.root or splits["train"].base), data.cache_dir)
        files = machine.once(lambda: {n: _cache_file(folder, n, s) for n, s in splits.items()})
        state = "reused" if all(map(Path.exists, files.values())) else "filled as it is read"
        log.info(f"Disk cache: {format_size(size)} in {folder}, {state}.")
    try:
        for name, split in splits.items():
            split.cache = PixelCache(split.distinct, split.cached_area, files.get(name), strategy)
    except OSError as error:
        fix = "Change data.cache_dir, or use data.cache=none."
        raise UserError(f"Cannot make the cache: {error}. {fix}") from None
    return size


def _cache_folder_outside(root: Path, chosen: str | None) -> Path:
    folder = Path(chosen) if chosen else cache_folder(None)
    if folder.resolve().is_relative_to(root.resolve()):
        raise UserError(f"The cache would be inside {root}. Set data.cache_dir to another place.")
    return cache_folder(chosen)


def _cache_file(folder: Path, split: str, source: ImageFiles) -> Path:
    """The name depends on the settings and the files. Caches of earlier file lists are removed."""
    mode = [source.interpolation] * (source.interpolation != "bilinear")  # older caches stay good
    settings = (source.base, split, source.side, source.eval_crop, source.value_range, *mode)
    family = "pixels-v1-" + hashlib.sha256(ascii(settings).encode()).hexdigest()[:16]
    names = hashlib.sha256()
    for name, _ in islice(source.index, source.distinct):
        names.update(ascii(name).encode())
    file = folder / f"{family}-{names.hexdigest()[:16]}.bin"
    for outdated in set(folder.glob(f"{family}-*.bin")) - {file}:
        with suppress(OSError):
            outdated.unlink()
    return file
