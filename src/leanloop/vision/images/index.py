"""The list of a data set's files: each one's label and split, packed as it is found."""

import difflib
import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, islice
from pathlib import Path

import numpy as np

from leanloop.config.schema import DataConfig, TaskKind
from leanloop.store.files import cache_folder
from leanloop.system.console import first_few, progress_bar
from leanloop.system.errors import UserError
from leanloop.vision.images.classes import with_clean_labels
from leanloop.vision.images.demo import demo_folder
from leanloop.vision.images.finding import Finder
from leanloop.vision.images.found import Batch, FoundFiles, with_sizes
from leanloop.vision.images.labels import File, Labelled, count_classes
from leanloop.vision.images.layout import Level
from leanloop.vision.images.notes import Notes
from leanloop.vision.images.overlap import BATCH
from leanloop.vision.images.questions import classes as class_questions
from leanloop.vision.images.questions import held_out
from leanloop.vision.images.questions import paths as path_questions
from leanloop.vision.images.questions import tables as table_questions
from leanloop.vision.images.splits import LEAKING, SPLITS, UNUSED, assign_splits, portable
from leanloop.vision.images.walk import Exclusions

SAMPLED_PATHS = 500  # for the questions and suggestions


@dataclass
class Listing:
    root: Level
    base: Path  # what the paths are relative to
    data: DataConfig
    kind: TaskKind
    files: FoundFiles
    splits: bytes  # see `assign_splits`
    given_splits: set[str]
    headings: list[str]  # of the columns that give the labels
    are_flags: bool  # whether each of those is a class
    notes: Notes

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
        is_in = np.frombuffer(self.splits, np.uint8) == SPLITS.index(split)
        for number, start in enumerate(range(0, len(is_in), BATCH)):
            if any(chosen := is_in[start : start + BATCH].tolist()):
                paths, labels, _, _, sizes = self.files.batches[number]
                yield (
                    [*compress(paths, chosen)],
                    [*compress(labels, chosen)],
                    [*compress(sizes, chosen)],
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
    path = Path(data.root) if data.root else demo_folder(cache_folder(data.cache_dir))
    if not path.is_dir():
        raise UserError(f"data.root={path} is not a folder. Unpack it if it is an archive.")
    root = Level(path, Exclusions(path, data.exclude) if data.exclude else None)
    try:
        listing = _find(Finder(root, data, kind, notes))
    except UserError:
        _suggest_a_pattern(root, data, notes)
        raise
    if root.excluded and (unmatched := [*root.excluded.unmatched]):
        notes.warnings.append(f"data.exclude: nothing matches {first_few(unmatched)}.")
    files = listing.files = with_clean_labels(
        listing.files, data, kind, notes, bool(listing.headings)
    )
    listing.splits = assign_splits(
        str(listing.base), files, listing.given_splits, data, kind, notes
    )
    return listing


def _find(finder: Finder) -> Listing:
    """The finder holds every path, so it must be gone before the next step takes its memory."""
    data, kind, notes, given = finder.data, finder.kind, finder.notes, set[str]()

    def noted(found: Iterator[File]) -> Iterator[Batch]:
        with progress_bar("Indexing", unit=" files") as bar:
            for batch in with_sizes(finder.base, found):
                given.update(filter(None, set(batch.splits)))
                bar.update(len(batch.paths))
                yield batch

    try:
        files = FoundFiles(noted(finder.samples()))
    except UserError:
        table_questions.suggest_tables(finder.surroundings(), kind, notes)
        raise
    first = next(iter(finder.tables), None)
    headings = [first.heading(n) for n in first.labels] if first and not finder.from_folders else []
    names = [each if isinstance(each, str) else f"column {each}" for each in headings]
    if not first:
        _refuse_columns(data)
    elif not files and names:
        raise UserError(
            f"No image has a label in {first_few([*map(repr, names)])} of {first.name}."
        )
    _ask(finder, files, given)
    are_flags = bool(first and first.are_flags)
    return Listing(finder.root, finder.base, data, kind, files, b"", given, names, are_flags, notes)


def _ask(finder: Finder, files: FoundFiles, given: set[str]) -> None:
    """About labels first, since the answer may change everything after it."""
    data, around, sample = finder.data, finder.surroundings(), files.sample(SAMPLED_PATHS)
    finder.compare_with_folders(around.tables)
    if finder.from_folders:
        path_questions.ask_about_subfolders(sample, data)
    classes = len({file.label for file in sample})
    if classes > 1 or not finder.from_folders:  # or the true trouble is that there are no labels
        path_questions.ask_about_masks(sample, files, data)
        path_questions.ask_about_held_out_folders(sample, data)
        held_out.ask_about_splits(around, files, finder.base, given)
        held_out.ask_about_groups(around, classes, given)
    table_questions.suggest_tables(around, finder.kind, finder.notes)
    unused = [around.name(each.path) for each in around.unused if each.is_table]
    if unused and not data.labels:
        finder.notes.warnings.append(f"These tables are not used: {first_few(unused)}.")


def count_files(listing: Listing) -> FileCounts:
    """Count the files, and refuse a data set that cannot be trained on."""
    sizes, counts = Counter[str](), defaultdict[str, Counter[str]](Counter)
    hashes = {split: hashlib.sha256() for split in SPLITS}
    for split in SPLITS:
        for paths, labels, lengths in listing.columns(split):
            sizes[split] += len(paths)
            counts[split].update(count_classes(listing.kind, labels))
            files = zip(paths, labels, lengths, strict=True)
            hashes[split].update(portable("".join([f"{a}\0{b}\0{c}\0" for a, b, c in files])))
    used = [split for split in SPLITS if sizes[split]]
    is_held_out = listing.data.folds or "val" not in listing.given_splits
    classes = sorted({*counts["train"], *(counts["val"] if is_held_out else [])})
    counted = FileCounts(
        {split: sizes[split] for split in used},
        {split: counts[split] for split in used},
        {split: hashes[split].hexdigest() for split in used},
        listing.target_names if listing.kind == "regression" else classes,
    )
    _ask_about_classes(listing, counted)
    try:
        _refuse_untrainable(listing, counted)
    except UserError:
        _suggest_a_pattern(listing.root, listing.data, listing.notes)
        raise
    listing.notes.warnings += _doubts(counted, classes, bool(is_held_out), listing.data)
    return counted


def _ask_about_classes(listing: Listing, counted: FileCounts) -> None:
    counts, images = sum(counted.counts.values(), Counter[str]()), sum(counted.sizes.values())
    if listing.kind == "regression" or listing.are_flags or counts.total() > images:
        return
    class_questions.ask_about_joined_labels(
        counts, listing.data, listing.kind, bool(listing.headings)
    )
    if listing.kind == "classification":
        heading = next(iter(listing.headings), "" if listing.data.label_pattern else None)
        class_questions.ask_about_numbers(counts, images, heading, listing.data)


def check_known(labels: Collection[str], classes: Collection[str], where: str, than: str) -> None:
    if unknown := sorted(set(labels) - set(classes)):
        by_case = {name.lower(): name for name in classes}
        close = difflib.get_close_matches(unknown[0].lower(), by_case, 1, 0.8)
        fix = f"Did you mean {by_case[close[0]]}?" if close else "Rename or remove them."
        raise UserError(f"{where} has classes that {than} lacks: {first_few(unknown)}. {fix}")


def _refuse_untrainable(listing: Listing, counted: FileCounts) -> None:
    root = listing.root.path
    if listing.data.label_pattern and not counted.sizes:
        raise UserError(f"data.label_pattern matches no path below {root}. Change it.")
    if "train" not in counted.sizes and listing.given_splits:
        given = " or ".join(sorted(listing.given_splits - {"train"}))
        if all(split not in ("", "train") for _, _, split, *_ in listing.files):
            raise UserError(f"Every labelled image in {root} is in {given}. Add training images.")
    if "train" not in counted.sizes:
        raise UserError(f"{root} leaves no training images. Add some, or lower data.val_fraction.")
    if len(counted.classes) < 2 and listing.kind == "classification":
        raise UserError(
            f"{root} has a single class, {first_few(counted.classes)}. Point data.root at the "
            "folder that holds two or more class folders."
        )
    if not counted.classes:
        raise UserError(f"No training image in {root} has a label. Check data.label_column.")
    for split, labels in counted.counts.items():
        check_known(labels, counted.classes, split, "train")


def _refuse_columns(data: DataConfig) -> None:
    for name in ("file_column", "label_column", "split_column", "group_column"):
        if getattr(data, name) not in (None, False):
            raise UserError(
                f"data.{name} needs a table, and none is read. Name one with data.labels."
            )


def _doubts(
    counted: FileCounts, classes: list[str], is_held_out: bool, data: DataConfig
) -> Iterator[str]:
    if untrained := [name for name in classes if name not in counted.counts["train"]]:
        yield f"Only val has images of {first_few(untrained)}. Add more, or change data.split_seed."
    if "val" not in counted.counts:
        yield "There is nothing to validate on. Add a val folder or raise data.val_fraction."
    elif unscored := [name for name in classes if name not in counted.counts["val"]]:
        fix = "Raise data.val_fraction" if is_held_out and not data.folds else "Add some"
        names = first_few(unscored)
        yield f"There are no val images of {names}, so val does not score them. {fix}."


def _suggest_a_pattern(root: Level, data: DataConfig, notes: Notes) -> None:
    with suppress(UserError):
        paths = list(islice(root.images(), 100 * SAMPLED_PATHS))
        sample = paths[:: max(1, len(paths) // SAMPLED_PATHS)]
        path_questions.suggest_labels_in_names(sample, data, notes)
