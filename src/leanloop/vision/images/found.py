"""The files that were found, kept in batches of columns, since one at a time is far slower."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from leanloop.data import storage
from leanloop.data.packed import PackedList
from leanloop.system.console import progress_bar
from leanloop.vision.images.labels import File, Labelled
from leanloop.vision.images.overlap import BATCH, overlapped

Row = tuple[str, str, str, str, int]  # one of each of a batch's columns


class Batch(NamedTuple):
    paths: tuple[str, ...]
    labels: tuple[str, ...]
    splits: tuple[str, ...]  # those that the files came with
    groups: tuple[str, ...]
    sizes: tuple[int, ...]


class FoundFiles:
    def __init__(self, batches: Iterable[Batch]) -> None:
        self.batches = PackedList(batches)

    def __len__(self) -> int:
        return len(self.batches) and BATCH * (len(self.batches) - 1) + len(self.batches[-1].paths)

    def __iter__(self) -> Iterator[Row]:
        return chain.from_iterable(zip(*batch, strict=True) for batch in self.batches)

    def column(self, name: str) -> Iterator[Any]:
        return chain.from_iterable(getattr(batch, name) for batch in self.batches)

    def sample(self, count: int) -> list[Labelled]:
        """About so many, evenly spread. An odd step takes both of files that alternate."""
        step = max(1, len(self) // count) | 1
        return [Labelled(*file[:4]) for file in islice(self, 0, None, step)]


def in_batches(rows: Iterator[Row]) -> Iterator[Batch]:
    while some := list(islice(rows, BATCH)):
        yield Batch(*zip(*some, strict=True))


def with_sizes(base: Path, files: Iterator[File]) -> Iterator[Batch]:
    folder = f"{base}/"

    def size_of(path: str) -> int:
        try:
            return storage.status(folder + path).size
        except OSError:  # it keeps its place, and is reported when it is read
            return -1

    with progress_bar("Indexing", unit=" files") as bar:
        while some := list(islice(files, BATCH)):
            paths, labels, splits, groups = zip(*some, strict=True)
            yield Batch(paths, labels, splits, groups, tuple(overlapped(size_of, paths)))
            bar.update(len(some))
