"""The list of a data set's files: each one's label and split, packed as it is found."""

import difflib
import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

from leanloop.config.schema import DataConfig, TaskKind
from leanloop.system.console import first_few
from leanloop.system.errors import UserError
from leanloop.vision.images.finding import Finder
from leanloop.vision.images.found import FoundFiles, with_sizes
from leanloop.vision.images.labels import Labelled, count_classes
from leanloop.vision.images.mounting import root_of, unread_archives
from leanloop.vision.images.notes import Notes
from leanloop.vision.images.overlap import BATCH
from leanloop.vision.images.questions import classes, held_out, paths, tables
from leanloop.vision.images.splits import LEAKING, UNUSED, assign_splits, portable
from leanloop.vision.images.walk import Folder
from leanloop.vision.images.words import SPLITS


@dataclass
class Listing:
    root: Folder
    base: Path  # what the paths are relative to
    data: DataConfig
    kind: TaskKind
    notes: Notes
    files: FoundFiles
    given_splits: set[str]
    headings: list[str]  # of the columns that give the labels
    are_flags: bool  # whether each of those is a class
    splits: bytes = b""  # see `assign_splits`

    @property
    def target_names(self) -> list[str]:
        return self.headings or ["target"]

    def leaking(self) -> Iterator[Labelled]:
        """The training images that are left out for the sake of a held-out one."""
        is_leaking = (split == LEAKING for split in self.splits)
        return (Labelled(file[0], file[1], "train") for file in compress(self.files, is_leaking))

    def entries(self) -> Iterator[tuple[Labelled, int]]:
        """Each file with the split that it is used in, and its size."""
        for (path, label, _, group, size), split in zip(self.files, self.splits, strict=True):
            if split < UNUSED:
                yield Labelled(path, label, SPLITS[split], group), size

    def columns(self, split: str) -> Iterator[tuple[list[str], list[str], list[int]]]:
        """The paths, labels and sizes of one split, a batch at a time."""
        wanted = SPLITS.index(split)
        for number, start in enumerate(range(0, len(self.splits), BATCH)):
            if any(is_in := [each == wanted for each in self.splits[start : start + BATCH]]):
                names, labels, _, _, sizes = self.files.batches[number]
                yield (
                    [*compress(names, is_in)],
                    [*compress(labels, is_in)],
                    [*compress(sizes, is_in)],
                )


@dataclass
class FileCounts:
    sizes: dict[str, int]  # by split
    counts: dict[str, Counter[str]]  # by split, then by class
    fingerprints: dict[str, str]  # of paths, labels and sizes, so a copied folder matches
    classes: list[str]  # or a regression's targets


def list_files(
    data: DataConfig, kind: TaskKind = "classification", notes: Notes | None = None
) -> Listing:
    """Commands go through `reading.py`, which turns an `Unclear` into a refusal with overrides."""
    notes = notes or Notes()
    found = _find(data, kind, notes)
    found.files = classes.with_clean_labels(found.files, data, kind, notes, bool(found.headings))
    found.splits = assign_splits(found.base, found.files, found.given_splits, data, kind, notes)
    return found


def _find(data: DataConfig, kind: TaskKind, notes: Notes) -> Listing:
    """The finder holds every path, so it must be gone before the next step takes its memory."""
    finder = Finder(root := root_of(data), data, kind, notes)
    if unread := first_few(unread_archives(root)):
        notes.warnings.append(
            f"Archives beside unpacked images are not read: {unread}. To use them, unpack them, or "
            "leave those images out with data.exclude."
        )
    try:
        samples = finder.samples()
        files = FoundFiles(with_sizes(finder.base, samples))
    except UserError:
        finder.nearby.look_around(kind)
        tables.suggest_tables(finder.nearby, kind, notes)
        raise
    first = next(iter(finder.nearby.used), None)
    for name in () if first else ("file_column", "label_column", "split_column", "group_column"):
        if getattr(data, name):
            raise UserError(f"data.{name} needs a table. Name one with data.labels.")
    names, given = [], set(files.column("splits")) - {""}
    if first and not finder.from_folders:
        names = [first.title(n) or f"column {n + 1}" for n in first.labels]
        if not files:
            columns = first_few([*map(repr, names)])
            raise UserError(f"No image has a label in {columns} of {first.name}.")
    _ask(finder, files, given)
    if root.excluded and (unmatched := [*root.excluded.unmatched]):
        notes.warnings.append(f"data.exclude: nothing matches {first_few(unmatched)}.")
    are_flags = bool(first and first.are_flags)
    fresh = Folder(root.path, root.excluded)  # without the listings that it has kept
    return Listing(fresh, finder.base, data, kind, notes, files, given, names, are_flags)


def _ask(finder: Finder, files: FoundFiles, given: set[str]) -> None:
    """About labels first, since the answer may change everything after it."""
    data, nearby, sample = finder.data, finder.nearby, files.sample(paths.SAMPLED)
    nearby.look_around(finder.kind)
    finder.ask_about_spare_tables()
    if finder.from_folders:
        paths.ask_about_subfolders(sample, data)
    count = len({file.label for file in sample})
    if count > 1 or not finder.from_folders:  # or the true trouble is that there are no labels
        paths.ask_about_masks(sample, files, data)
        held_out.ask_about_folders(sample, data)
        held_out.ask_about_splits(nearby, files, finder.base, given)
        held_out.ask_about_groups(nearby, count, given)
    tables.suggest_tables(nearby, finder.kind, finder.notes)
    unused = [nearby.name(each.path) for each in nearby.unused if each.is_table]
    if unused and not data.labels:
        finder.notes.warnings.append(f"These tables are not used: {first_few(unused)}.")


def count_files(listing: Listing) -> FileCounts:
    """Count the files, and refuse a data set that cannot be trained on."""
    data, kind = listing.data, listing.kind
    sizes, counts = Counter[str](), defaultdict[str, Counter[str]](Counter)
    hashes = defaultdict[str, "hashlib._Hash"](hashlib.sha256)
    for split in SPLITS:
        for names, labels, lengths in listing.columns(split):
            sizes[split] += len(names)
            counts[split].update(count_classes(kind, labels))
            files = zip(names, labels, lengths, strict=True)
            hashes[split].update(portable("".join([f"{a}\0{b}\0{c}\0" for a, b, c in files])))
    is_drawn = data.folds or "val" not in listing.given_splits  # then val's classes are train's
    known = sorted({*counts.get("train", ()), *(counts.get("val", ()) if is_drawn else ())})
    fingerprints = {split: each.hexdigest() for split, each in hashes.items()}
    targets = listing.target_names if kind == "regression" else known
    counted = FileCounts(dict(sizes), dict(counts), fingerprints, targets)
    total = sum(counts.values(), Counter[str]())
    if kind != "regression" and not listing.are_flags and total.total() <= sizes.total():
        classes.ask_about_single_labels(total, data, kind, listing.headings)
    _refuse_untrainable(listing, counted)
    listing.notes.warnings += _doubts(counted.counts, known, bool(is_drawn and not data.folds))
    return counted


def check_known(labels: Collection[str], known: Collection[str], where: str, than: str) -> None:
    if unknown := sorted(set(labels) - set(known)):
        by_case = {name.lower(): name for name in known}
        close = difflib.get_close_matches(unknown[0].lower(), by_case, 1, 0.8)
        fix = f"Did you mean {by_case[close[0]]}?" if close else "Rename or remove them."
        raise UserError(f"{where} has classes that {than} lacks: {first_few(unknown)}. {fix}")


def _refuse_untrainable(listing: Listing, counted: FileCounts) -> None:
    root = listing.root.path
    if listing.data.label_pattern and not counted.sizes:
        raise UserError(f"data.label_pattern matches no path below {root}. Change it.")
    if "train" not in counted.sizes:
        if listing.files and not {"", "train"} & {*listing.files.column("splits")}:
            given = " or ".join(sorted(listing.given_splits))
            raise UserError(f"Every labelled image in {root} is in {given}. Add training images.")
        raise UserError(f"{root} leaves no training images. Add some, or lower data.val_fraction.")
    if len(counted.classes) < 2 and listing.kind == "classification":
        fix = "Point data.root at the folder that holds two or more class folders."
        raise UserError(f"{root} has a single class, {first_few(counted.classes)}. {fix}")
    if not counted.classes:
        raise UserError(f"No training image in {root} has a label. Check data.label_column.")
    for split, labels in counted.counts.items():
        check_known(labels, counted.classes, split, "train")


def _doubts(counts: dict[str, Counter[str]], known: list[str], by_hash: bool) -> Iterator[str]:
    if untrained := [name for name in known if name not in counts["train"]]:
        yield f"Only val has images of {first_few(untrained)}. Add more, or change data.split_seed."
    if "val" not in counts:
        yield "There is nothing to validate on. Add a val folder or raise data.val_fraction."
    elif unscored := first_few([name for name in known if name not in counts["val"]]):
        fix = "Raise data.val_fraction" if by_hash else "Add some"
        yield f"There are no val images of {unscored}, so val does not score them. {fix}."
