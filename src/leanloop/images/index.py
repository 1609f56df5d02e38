"""The list of a data set's files: each one's label and split, packed as it is found."""

import hashlib
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from leanloop.config import DataConfig
from leanloop.console import first_few, progress_bar
from leanloop.data.packed import PackedList
from leanloop.errors import UserError
from leanloop.files import cache_folder
from leanloop.images.demo import demo_folder
from leanloop.images.layout import Labelled, check_known, find_layout
from leanloop.images.table import read_table
from leanloop.images.walk import nfc

SPLITS = ("train", "val", "test")


@dataclass
class Listing:
    root: Path
    base: Path  # what the paths are relative to
    files: PackedList[tuple[str, str, str, int]]  # path, label, the folder's own split, size
    given_splits: set[str]
    val_fraction: float
    split_seed: int
    warnings: list[str]

    def entries(self) -> Iterator[tuple[Labelled, int]]:
        """Each file with the split that it is used in, and its size."""
        for path, label, split, size in self.files:
            split = split or "train"
            if split == "train" and "val" not in self.given_splits and self._is_held_out(path):
                split = "val"
            yield Labelled(path, label, split), size

    def _is_held_out(self, path: str) -> bool:
        """A hash of the path decides, so adding files moves none between train and val."""
        digest = hashlib.blake2b(_portable(f"{self.split_seed}/{path}"), digest_size=8).digest()
        return int.from_bytes(digest) < self.val_fraction * 2**64


@dataclass
class FileCounts:
    counts: dict[str, Counter[str]]  # by split, then by label
    fingerprints: dict[str, str]  # of paths, labels and sizes, so a copied folder matches
    classes: list[str]


def list_files(data: DataConfig) -> Listing:
    root = Path(data.root) if data.root else demo_folder(cache_folder(data.cache_dir))
    layout = find_layout(root, Path(data.labels) if data.labels else None)
    found = (
        read_table(layout.table, layout.base, layout.warnings) if layout.table else layout.files()
    )
    given: set[str] = set()

    def with_sizes() -> Iterator[tuple[str, str, str, int]]:
        for path, label, split in progress_bar("Indexing", found, unit=" files"):
            size = -1
            with suppress(OSError):  # it keeps its place, and is reported when it is read
                size = os.stat(f"{layout.base}/{path}").st_size
            given.add(split)
            yield path, label, split, size

    files = PackedList(with_sizes())
    return Listing(
        root, layout.base, files, given - {""}, data.val_fraction, data.split_seed, layout.warnings
    )


def count_files(listing: Listing) -> FileCounts:
    """Count the files, and refuse a data set that cannot be trained on."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    hashes = {split: hashlib.sha256() for split in SPLITS}
    for (path, label, split), size in listing.entries():
        counts[split][label] += 1
        hashes[split].update(_portable(f"{path}\0{label}\0{size}\0"))
    counts = {split: counts[split] for split in SPLITS if split in counts}

    held_out = list(counts.get("val", [])) if "val" not in listing.given_splits else []
    classes = sorted({*counts.get("train", []), *held_out})
    if "train" not in counts:
        raise UserError(
            f"{listing.root} leaves no training images. Add some, or lower data.val_fraction."
        )
    if len(classes) < 2:
        raise UserError(
            f"{listing.root} has a single class, {first_few(classes)}. Point data.root at the "
            "folder that holds two or more class folders."
        )
    for split, labels in counts.items():
        check_known(labels, classes, split, "train")

    spellings = Counter(map(_loose_spelling, classes))
    if lookalikes := [name for name in classes if spellings[_loose_spelling(name)] > 1]:
        listing.warnings.append(
            f"These count as different classes: {first_few(lookalikes)}. Rename any typo."
        )
    if untrained := [name for name in classes if name not in counts["train"]]:
        listing.warnings.append(
            f"Only val has images of {first_few(untrained)}. Add more, or change data.split_seed."
        )
    if "val" not in counts:
        listing.warnings.append(
            "There is nothing to validate on. Add a val folder or raise data.val_fraction."
        )
    elif unscored := [name for name in classes if name not in counts["val"]]:
        fix = "Add some" if "val" in listing.given_splits else "Raise data.val_fraction"
        listing.warnings.append(
            f"There are no val images of {first_few(unscored)}, so val does not score them. {fix}."
        )
    return FileCounts(counts, {split: hashes[split].hexdigest() for split in counts}, classes)


def _loose_spelling(name: str) -> str:
    """The same for "Cat" and "cat.", or for "1" and "1.0"."""
    with suppress(ValueError):
        return str(float(name))
    return unicodedata.normalize("NFKC", name).casefold().strip(" .")


def _portable(text: str) -> bytes:
    return nfc(text).encode(errors="surrogateescape")
