"""An image folder as a source: an index of paths, decoded lazily in the workers."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from leanloop.config.schema import AugmentConfig, DataConfig, MemoryConfig, TaskKind
from leanloop.data import storage
from leanloop.data.packed import PackedList
from leanloop.data.source import Data, Machine, Unreadable
from leanloop.memory.budget import START
from leanloop.memory.buffers import describe_buffer, require_room
from leanloop.memory.sizes import format_size
from leanloop.store.files import cache_folder
from leanloop.system.console import log
from leanloop.system.errors import UserError
from leanloop.vision.images.cache import PixelCache, Reduced, fit_area
from leanloop.vision.images.colour import PixelRules
from leanloop.vision.images.decode import Picture
from leanloop.vision.images.framing import Framing
from leanloop.vision.images.index import FileCounts
from leanloop.vision.images.labels import Target, target_of
from leanloop.vision.images.mounting import remembered, root_of
from leanloop.vision.images.notes import Notes
from leanloop.vision.images.reading import Reader, read_for_training
from leanloop.vision.images.transforms import TrainTransform
from leanloop.vision.images.twins import marks, step_for

_NOT_READING = (  # the settings that do not bear on the list of files
    *("source", "function", "options", "datasets", "fields", "num_classes", "image_size"),
    *("train_samples", "val_samples", "cache", "cache_dir", "on_error", "max_skipped"),
    *("storage", "repeat_to"),
)
Index = PackedList[tuple[str, Target]]  # with paths below the base
_readings: ContextVar[dict[str, Any]] = ContextVar("readings")  # see `indexing_once`


@dataclass
class ImageFiles:
    base: str
    index: Index
    framing: Framing
    rules: PixelRules
    kind: TaskKind = "classification"
    class_count: int = 0
    fingerprint: str = ""
    distinct: int = 0  # fewer than the index holds under data.repeat_to
    augment: TrainTransform | None = None
    cache: PixelCache | None = None
    cache_dir: str | None = None
    is_center_cropped = True  # or framed in another known way, so `predict` can do the same

    def __post_init__(self) -> None:
        self._tree = storage.tree_of(self.base)  # which a spawned worker then has too

    def __len__(self) -> int:
        return len(self.index)

    @property
    def is_random(self) -> bool:
        return self.augment is not None

    @property
    def is_ready(self) -> bool:
        """Whether the cache holds every sample in its final form, so that loading only copies."""
        return self.cache is not None and not self.is_random and self.cache.is_full

    def labels(self) -> Iterator[Any]:
        if self.kind != "classification":
            raise UserError("loader.balanced needs one class for each image. Set it to false.")
        return self.targets()

    def targets(self) -> Iterator[Any]:
        return (self.as_loaded(target) for _, target in self.index)

    @cached_property
    def marks(self) -> np.ndarray:
        """Of every file, or of evenly spread ones if there are too many."""
        chosen = range(0, self.distinct, step_for(self.distinct))
        names = [self.index[n][0] for n in chosen]
        return remembered(
            self.base, self.cache_dir, (self.base, names), partial(marks, self.base, names)
        )

    def contents(self) -> str:
        return hashlib.sha256(self.marks.tobytes()).hexdigest()

    def prefetching(self, indices: Sequence[int]) -> AbstractContextManager[None]:
        return storage.prefetching(self.base, filter(None, map(self._name_if_uncached, indices)))

    def _name_if_uncached(self, index: int) -> str:
        name = self.index[index][0]
        with suppress(Unreadable):
            if self.cache and self.cache.has(index % self.distinct, f"{self.base}/{name}"):
                return ""
        return name

    def load(self, index: int, rng: np.random.Generator) -> tuple[torch.Tensor, Any]:
        name, target = self.index[index]
        try:
            return self._image(index, f"{self.base}/{name}", rng), self.as_loaded(target)
        except Unreadable as problem:  # the relative path stays true if the folder moves
            raise Unreadable(name, problem.reason) from None

    @property
    def cached_area(self) -> int:
        """A cache holds the framed image, or enough of a 4:3 picture for a random crop."""
        framing = self.applied_framing
        return math.prod(framing.before_crop) * 4 // 3 if self._crops else math.prod(framing.shape)

    @property
    def applied_framing(self) -> Framing:
        """Training's is a draft, whatever evaluation's is."""
        return self.augment.framing if self.augment else self.framing

    @property
    def _crops(self) -> bool:
        return self.augment is not None and self.framing.crops

    def as_loaded(self, target: Target) -> Any:
        if isinstance(target, int):
            return target
        if self.kind == "regression":
            return np.array(target, np.float32)
        flags = np.zeros(self.class_count, np.float32)
        flags[list(target)] = 1
        return flags

    def _image(self, index: int, path: str, rng: np.random.Generator) -> torch.Tensor:
        if self.cache:
            kept = self.cache.get(index % self.distinct, path, lambda: self._reduce(path))
            return self.augment(kept, rng) if self.augment else torch.from_numpy(kept.stored)
        picture = Picture(path, self.rules)
        return self.augment(picture, rng) if self.augment else self.framing(picture)

    def _reduce(self, path: str) -> Reduced:
        picture = Picture(path, self.rules)
        if self._crops:
            return fit_area(picture, self.cached_area, self.framing)
        return Reduced(self.applied_framing(picture).numpy(), self.framing.shape)


def open_folder(
    data: DataConfig,
    augment: AugmentConfig,
    memory: MemoryConfig,
    machine: Machine,
    kind: TaskKind = "classification",
) -> Data:
    index_all, framing = partial(_index, data, kind), Framing.of(data, augment)
    # The tree comes along so that it is mounted in each rank.
    _, base, counted, indexes = machine.once(index_all) if data.storage == "mmap" else index_all()
    splits = {
        split: ImageFiles(
            str(base),
            index,
            framing,
            PixelRules.of(data),
            kind,
            len(counted.classes),
            counted.fingerprints[split],
            distinct=min(len(index), counted.sizes[split]),
            augment=TrainTransform(augment, framing) if split == "train" else None,
            cache_dir=data.cache_dir,
        )
        for split, index in indexes.items()
    }
    return Data(
        splits,
        counted.classes,
        indexes=list(indexes.values()),
        cache_bytes=0 if data.cache == "none" else _attach_caches(data, memory, machine, splits),
    )


def cache_size(sources: Sequence[ImageFiles]) -> int:
    return sum(PixelCache.bytes_for(s.distinct, s.cached_area, s.framing.channels) for s in sources)


@contextmanager
def indexing_once() -> Iterator[None]:
    """For a set-up that may start again. What is kept is in mapped files, so it holds no memory."""
    token = _readings.set({})
    try:
        yield
    finally:
        _readings.reset(token)


def _index(data: DataConfig, kind: TaskKind) -> tuple[Any, Path, FileCounts, dict[str, Index]]:
    settings = {name: getattr(data, name) for name in vars(data) if name not in _NOT_READING}
    key, earlier = (kind, settings, [_status_if_any(p) for _, p in data.tables]), _readings.get({})
    if ascii(key) not in earlier:
        root = root_of(data).path
        notes, *found = remembered(root, data.cache_dir, key, partial(_read, data, kind))
        notes.log()
        earlier[ascii(key)] = root, storage.tree_of(root), *found
    root, tree, inside, counted, indexes = earlier[ascii(key)]
    stored = {split: _as_stored(data, split, index) for split, index in indexes.items()}
    return tree, root.joinpath(*inside), counted, stored


def _as_stored(data: DataConfig, split: str, index: Index) -> Index:
    if split == "train" and data.repeat_to:
        # Each repeat unpacks new objects, so a list costs what that many real files would.
        items = islice((item for _ in count() for item in index), data.repeat_to)
        return PackedList(items, data.storage)
    return index if index.storage == data.storage else PackedList(index, data.storage)


def _status_if_any(path: str) -> object:
    with suppress(OSError):
        return storage.status(path)
    return None


def _read(
    data: DataConfig, kind: TaskKind
) -> tuple[Notes, Sequence[str], FileCounts, dict[str, Index]]:
    """The base is given by its parts below the root, whose address may hold a secret."""
    notes = Notes()
    listing, counted = Reader(read_for_training, data, kind)(notes)
    numbers = {name: number for number, name in enumerate(counted.classes)}

    def entries(split: str) -> Iterator[tuple[str, Target]]:
        for paths, labels, _ in listing.columns(split):
            targets = {label: target_of(kind, label, numbers) for label in set(labels)}
            yield from zip(paths, map(targets.__getitem__, labels), strict=True)

    indexes = {split: PackedList(entries(split)) for split in counted.sizes}
    return notes, listing.base.relative_to(listing.root.path).parts, counted, indexes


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
            sizes = split.distinct, split.cached_area, split.framing.channels
            split.cache = PixelCache(*sizes, files.get(name), strategy)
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
    settings = (source.base, split, source.applied_framing, source.rules)
    family = "pixels-v2-" + hashlib.sha256(ascii(settings).encode()).hexdigest()[:16]
    names = hashlib.sha256()
    for name, _ in islice(source.index, source.distinct):
        names.update(ascii(name).encode())
    file = folder / f"{family}-{names.hexdigest()[:16]}.bin"
    for outdated in set(folder.glob(f"{family}-*.bin")) - {file}:
        with suppress(OSError):
            outdated.unlink()
    return file
