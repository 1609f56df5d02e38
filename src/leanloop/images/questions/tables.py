"""Tables that the reader does not follow, and that may give other labels, a split or groups."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from leanloop.config import DataConfig, TaskKind
from leanloop.console import first_few, plain
from leanloop.images.found import FoundFiles
from leanloop.images.labels import to_flag
from leanloop.images.layout import Layout
from leanloop.images.notes import Notes, Reading, Tally, Unclear, as_is
from leanloop.images.questions.columns import column_readings
from leanloop.images.tables.beside import Survey, is_plainly_labelled
from leanloop.images.tables.columns import find_group, flag_columns, is_label_heading
from leanloop.images.tables.join import CONFLICTING, LONG, MISSING, SEVERAL, Joined
from leanloop.images.tables.nearby import Nearby
from leanloop.images.tables.table import Table, cell
from leanloop.images.words import are_batches, only_split_named, words_in

LOOKED_UP = 200  # of the images that a table holds out
FEW = 0.02  # of the rows: no more than slips of the hand would account for
_OF_DATA = (".txt", ".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")
_OF_OTHER_DATA = (".json", ".lst", ".list", ".mat", ".npy", ".npz", ".pkl", ".yaml", ".yml")


@dataclass
class Surroundings:
    root: Path
    used: list[Table]
    unused: list[Nearby]
    data: DataConfig

    def name(self, path: Path) -> str:
        """As `data.labels` takes it."""
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()

    def with_tables(self, *tables: Table) -> dict[str, Any]:
        """The setting that reads these beside those in use."""
        names = [self.name(table.path) for table in (*self.used, *tables)]
        splits = [table.split for table in (*self.used, *tables)]
        if not self.used and all(splits) and len(set(splits)) == len(splits):
            return {"data.labels": dict(zip(splits, names, strict=True))}
        return {"data.labels": names if len(names) > 1 else names[0]}

    @property
    def tables(self) -> list[Table]:
        return [each.table for each in self.unused if each.table]


def ask_about_labels(
    tables: list[Table], survey: Survey, layout: Layout, data: DataConfig, wins: bool = False
) -> bool:
    """Returns whether the labels are the tables', and not the class folders'.

    `wins` says that they would be, but for this question.
    """
    first, root = tables[0], layout.levels[0].path
    is_plain, are_no_classes = wins or is_plainly_labelled(first), are_batches(layout.classes)
    wins = wins or (is_plain and survey.cuts_across())
    if "labels" in data.as_is:
        return wins
    if is_plain and are_no_classes and survey.labels_all and survey.disagrees():
        return True
    names = [table.path.relative_to(root).as_posix() for table in tables]
    named = {"data.labels": names if len(names) > 1 else names[0]}
    readings = []
    is_headed = any(is_label_heading(cell(first.headings, n)) for n in first.labels)
    if (is_plain or is_headed or are_no_classes) and survey.disagrees():
        readings.append(Reading(f"If {first_few(names)} gives the labels", named))
    elif not first.labels:
        headed = [n for n in first.others if is_label_heading(cell(first.headings, n))]
        doubted = first if are_no_classes else replace(first, others=headed)
        columns = column_readings(doubted, "classification")
        readings += [Reading(condition, named | settings) for condition, settings in columns]
    if readings:
        folders = {"data.labels": False} if wins else as_is(data, "labels")
        raise Unclear(
            f"{first_few(names)} labels the images otherwise than their folders do: "
            f"{first_few(sorted(layout.classes))}.",
            *readings[:5],
            Reading("If the folders are the classes", folders),
        )
    return False


def ask_about_rows(joined: Joined, problems: Tally, data: DataConfig, kind: TaskKind) -> None:
    """`problems` are those of the images, where `joined` has those of the rows."""
    name, rules = first_few([table.name for table in joined.tables]), data.as_is
    missing, negatives = joined.problems.counts[MISSING], joined.negatives
    if missing > joined.rows and not (data.exclude or "missing_files" in rules):
        raise Unclear(
            f"{name}: {joined.problems.sentence(MISSING)} Only {joined.rows:,} name one, so some "
            "of the data may not have been downloaded or unpacked.",
            Reading("To go on with the images that are here", as_is(data, "missing_files")),
        )
    is_delimited = joined.tables[0].dialect.delimiter  # a sheet's cells cannot run into each other
    if joined.problems.counts[LONG] and is_delimited and "long_rows" not in rules:
        raise Unclear(
            f"{name}: {joined.problems.sentence(LONG)} Quote any cell that holds the delimiter.",
            Reading("If those are only remarks", as_is(data, "long_rows")),
        )
    several = max(SEVERAL, CONFLICTING, key=problems.counts.__getitem__)
    are_many = problems.counts[several] > max(1, FEW * joined.rows)
    if are_many and kind == "classification" and "joined_labels" not in rules:
        raise Unclear(
            f"{name}: {problems.sentence(several)}",
            Reading("If an image may have several labels", {"task": "multilabel"}),
            Reading("To leave them out", as_is(data, "joined_labels")),
        )
    doubtful = sorted((text for text in negatives if text[:1] in ("", "-")), reverse=True)
    if kind == "multilabel" and data.na_values is None and doubtful and len(negatives) > 1:

        def shown(cells: list[str]) -> str:
            return " or ".join(text or "a blank" for text in cells)

        choices = [doubtful[:1], doubtful][: len(doubtful)]
        raise Unclear(
            f"{name} has {shown(doubtful)} in its columns of classes, which may not mean absent.",
            *(
                Reading(f"If {shown(each)} means not known", {"data.na_values": each})
                for each in choices
            ),
            Reading("If that means absent", {"data.na_values": []}),
        )


def suggest_tables(around: Surroundings, kind: TaskKind, notes: Notes) -> None:
    for table in () if around.data.labels else around.tables:
        name = around.name(table.path)
        choices = [Reading(f"If {plain(name)} gives the labels", {})] * bool(table.labels)
        for condition, settings in [*choices, *column_readings(table, kind)][:2]:
            notes.suggest(condition, {"data.labels": name} | settings)


def ask_about_splits(around: Surroundings, files: FoundFiles, base: Path, given: set[str]) -> None:
    """Whether something beside the images holds out some of those that would be trained on."""
    data = around.data
    if "held_out" in data.as_is or data.split_column is False or data.labels is False:
        return
    all_for_training = Reading("If they are for training all the same", as_is(data, "held_out"))
    for table, rows, what, settings in _held_out(around):
        if example := _first_for_training(table, rows, files, base):
            raise Unclear(
                f"{what} seems to hold out images that would be trained on, such as {example}.",
                Reading("If it gives the split", settings),
                all_for_training,
            )
    if given & {"val", "test"}:
        return
    for each in around.unused:
        name = plain(around.name(each.path))
        if each.table and only_split_named(each.path.stem) == "train":
            if 0.5 <= each.table.length / len(files) < 0.95:
                raise Unclear(
                    f"{name} lists only some of the images, and the others may be held out.",
                    Reading("To use only those that it lists", around.with_tables(each.table)),
                    all_for_training,
                )
        elif not each.table and _is_about_splits(each.path):
            raise Unclear(
                f"{name} seems to hold out some images, but leanloop reads a split only from a "
                "table with their file names. Write one with the columns file and split, and name "
                "it with data.labels.",
                all_for_training,
            )


def _held_out(around: Surroundings) -> Iterator[tuple[Table, Iterable[list[str]], str, Any]]:
    """Each way in which a table marks rows as val or test, with the settings that follow it."""
    used = {table.split for table in around.used}
    lists = {t.split: t for t in reversed(around.tables) if t.split and t.split not in used}
    for table in around.tables:
        if table.split in ("val", "test"):
            settings = around.with_tables(*(lists | {table.split: table}).values())
            yield table, (row for _, row in table.rows()), plain(around.name(table.path)), settings
    for table in (*around.used, *around.tables):
        is_used = any(table is each for each in around.used)
        taken = (table.split_column, *table.labels) if is_used else ()
        for column in sorted({*range(len(table.headings))} - {table.file, *taken}):
            if (rows := _rows_held_out_by(table, column)) is not None:
                settings = {} if is_used else around.with_tables(table)
                what = f"Column {table.heading(column)!r} of {plain(around.name(table.path))}"
                yield table, rows, what, settings | {"data.split_column": table.heading(column)}


def _rows_held_out_by(table: Table, column: int) -> Iterator[list[str]] | None:
    flagged, cells = only_split_named(cell(table.headings, column)), table.cells(column)
    rows = (row for _, row in table.rows())
    if flagged and flag_columns(table, [column]):
        # A column "valid" that is mostly true says something else.
        trues = sum(bool(to_flag(text)) for text in cells)
        if flagged != "val" or 2 * trues <= len(table.preview):
            return (row for row in rows if to_flag(cell(row, column)) == (flagged != "train"))
    elif 2 * sum(bool(only_split_named(text)) for text in cells) > len(cells):
        return (row for row in rows if only_split_named(cell(row, column)) in ("val", "test"))
    return None


def _first_for_training(
    table: Table, rows: Iterable[list[str]], files: FoundFiles, base: Path
) -> str | None:
    paths = set()
    for row in islice(rows, LOOKED_UP):
        for place in table.find(cell(row, table.file))[:1]:
            with suppress(ValueError):  # it lies outside the folder that is read
                paths.add(
                    (table.files.base / table.files.paths[place]).relative_to(base).as_posix()
                )
    trained = (path for path, _, split, *_ in files if path in paths and split in ("", "train"))
    return next(map(plain, trained), None) if paths else None


def _is_about_splits(path: Path) -> bool:
    words, suffix = set(words_in(path.stem)), path.suffix.lower()
    is_held_out = only_split_named(path.stem) in ("val", "test")
    # A contest's test.csv names images that may not have been downloaded.
    has_numbers = suffix in _OF_OTHER_DATA or bool(re.search(r"(?i)ids|idx|indices", path.stem))
    is_named = bool(words & {"split", "splits", "setid"}) or (is_held_out and has_numbers)
    return is_named and suffix in (*_OF_DATA, *_OF_OTHER_DATA)


def ask_about_groups(around: Surroundings, classes: int, given: set[str]) -> None:
    data = around.data
    if data.group_column is not None or data.labels is False or "val" in given:
        return
    for table in () if any(each.group is not None for each in around.used) else around.tables:
        if (column := find_group(table, classes)) is not None:
            heading, name = table.heading(column), plain(around.name(table.path))
            grouped = around.with_tables(table) | {"data.group_column": heading}
            raise Unclear(
                f"Images with the same {heading!r} in {name} would be on both sides of the split.",
                Reading("To keep them together", grouped),
                Reading("If they are unrelated", {"data.group_column": False}),
            )
