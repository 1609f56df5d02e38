"""Whether something beside the images holds out some of those that would be trained on."""

import glob
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from leanloop.config.schema import DataConfig
from leanloop.data import storage
from leanloop.system.console import plain
from leanloop.vision.images.found import FoundFiles
from leanloop.vision.images.labels import Labelled, to_flag
from leanloop.vision.images.notes import Reading, Unclear, as_is, excluding
from leanloop.vision.images.tables.columns import find_group
from leanloop.vision.images.tables.nearby import Nearby, Unused
from leanloop.vision.images.tables.rows import dialects
from leanloop.vision.images.tables.table import FEW_VALUES, Table, cell
from leanloop.vision.images.words import (
    any_split_named,
    is_label_heading,
    only_split_named,
    words_in,
)

LOOKED_UP = 200  # of the images that a table holds out
_OF_TEXT = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".lst", ".list", ".yaml", ".yml", "")
_OF_ARRAYS = (".mat", ".npy", ".npz", ".pkl", ".xlsx", ".parquet")
Rows = Iterable[list[str]]


def ask_about_folders(sample: Sequence[Labelled], data: DataConfig) -> None:
    """A folder that is named for val or test, in a place where it is not read as a split."""
    if "held_out" in data.as_is:
        return
    unsplit = [file.path for file in sample if not file.split]
    for name, count in Counter(part for path in unsplit for part in path.split("/")[:-1]).items():
        if only_split_named(name) in ("val", "test") and count < len(sample):
            raise Unclear(
                f"The images in {plain(name)}/ would be trained on.",
                Reading("If they are held out", excluding(data, glob.escape(name))),
                Reading("If they are for training", as_is(data, "held_out")),
            )


def ask_about_splits(nearby: Nearby, files: FoundFiles, base: Path, given: set[str]) -> None:
    data = nearby.data
    if "held_out" in data.as_is or data.split_column is False or data.labels is False:
        return
    all_for_training = Reading("If they are for training all the same", as_is(data, "held_out"))
    for table, rows, what, reading in _marked_rows(nearby):
        if example := _first_for_training(table, rows, files, base):
            text = f"{what} seems to hold out images that would be trained on, such as {example}."
            raise Unclear(text, reading, all_for_training)
    for each in () if "test" in given else nearby.unused:
        name = plain(nearby.name(each.path))
        if each.table and only_split_named(each.path.stem) == "train" and "val" not in given:
            if len(files) / 2 <= each.table.length < len(files):
                raise Unclear(
                    f"{name} lists only some of the images, and the others may be held out.",
                    Reading("To use only those that it lists", nearby.naming(each.table)),
                    all_for_training,
                )
        elif _may_hold_out(each, files, given):
            raise Unclear(
                f"{name} seems to hold out some images, in a form that leanloop cannot read. Write "
                "a table with the columns file and split, and name it with data.labels.",
                all_for_training,
            )


def _marked_rows(nearby: Nearby) -> Iterator[tuple[Table, Rows, str, Reading]]:
    """Each way in which a table marks rows as val or test, with the settings that follow it."""
    used = {table.split for table in nearby.used}
    lists = {t.split: t for t in reversed(nearby.spare) if t.split and t.split not in used}
    for table in nearby.spare:
        if table.split in ("val", "test") and (table.is_list or not _says_split(table.path.stem)):
            settings = nearby.naming(*(lists | {table.split: table}).values())
            name, rows = plain(nearby.name(table.path)), (row for _, row in table.rows())
            yield table, rows, name, Reading("If it gives the split", settings)
    for table in (*nearby.used, *nearby.spare):
        is_used = any(table is each for each in nearby.used)
        taken = (table.split_column, *table.labels) if is_used else ()
        for column in sorted({*range(len(table.headings))} - {table.file, *taken}):
            if marks := _marks(table, column):
                heading = table.heading(column)
                settings = {} if is_used else nearby.naming(table)
                condition = "If it gives the split"
                if all(to_flag(each) is not None for each in marks):
                    is_for_training = only_split_named(str(heading)) == "train"
                    condition = f"If {int(not is_for_training)} there means held out"
                what = f"Column {heading!r} of {plain(nearby.name(table.path))}"
                reading = Reading(condition, settings | {"data.split_column": heading})
                rows = (row for _, row in table.rows() if cell(row, column) in marks)
                yield table, rows, what, reading


def _marks(table: Table, column: int) -> set[str]:
    """The values with which a column seems to hold rows out."""
    heading, values = table.headings[column], Counter(cell(row, column) for row in table.preview)
    if len(values) > FEW_VALUES or is_label_heading(heading):
        return set()
    if named := {text for text in values if only_split_named(text) in ("val", "test")}:
        return named
    split = only_split_named(heading)
    trues = sum(count for text, count in values.items() if to_flag(text))
    # A column "valid" that is mostly true says something else.
    if not (split or _says_split(heading)) or (split == "val" and 2 * trues > values.total()):
        return set()
    if split and None not in map(to_flag, values):
        return {text for text in values if to_flag(text) == (split != "train")}
    return set(values) - {values.most_common(1)[0][0]}


def _first_for_training(table: Table, rows: Rows, files: FoundFiles, base: Path) -> str | None:
    paths = set()
    for row in islice(rows, LOOKED_UP):
        for place in table.find(cell(row, table.file))[:1]:
            path = table.files.base / table.files.paths[place]
            with suppress(ValueError):  # it lies outside the folder that is read
                paths.add(path.relative_to(base).as_posix())
    trained = (path for path, _, split, *_ in files if path in paths and split in ("", "train"))
    return next(map(plain, trained), None) if paths else None


def _says_split(name: str) -> bool:
    """As "train_test_split" does, without naming one of them."""
    words = words_in(name) or [""]
    is_named = bool({words[0], words[-1]} & {"split", "splits", "partition", "setid"})
    return is_named or {"train", "test"} <= {*words}


def _may_hold_out(file: Unused, files: FoundFiles, given: set[str]) -> bool:
    """For a file whose rows could not be looked up. A result or a config may have such a name."""
    stem, suffix = file.path.stem, file.path.suffix.lower()
    says_split = _says_split(stem) and "val" not in given
    if file.table and file.table.dialect.sheet:
        sheets = (each.sheet for each in dialects(file.path, "auto", is_first_look=True))
        return any(only_split_named(name) in {"val", "test"} - given for name in sheets)
    if file.table:
        return says_split and not file.table.headings and not file.table.is_list
    if not (says_split or any_split_named(stem) in {"val", "test"} - given):
        return False
    if suffix not in _OF_TEXT:
        return suffix in _OF_ARRAYS and bool(says_split or only_split_named(stem))
    with suppress(OSError):
        start = storage.read(file.path, 0, min(storage.status(file.path).size, 2**20))
        tokens = set(re.findall(r"[\w-]+", start.decode(errors="replace")))
        if says_split or re.search(r"(?i)ids|idx|indices", stem):
            return sum(any(map(str.isdecimal, token)) for token in tokens) > 5
        names = (
            x for file in files if file[2] in ("", "train") for x in (Path(file[0]).stem, file[3])
        )
        # Mere numbers are found in any log.
        return len({name for name in names if name in tokens and not name.isdecimal()}) > 1
    return False


def ask_about_groups(nearby: Nearby, classes: int, given: set[str]) -> None:
    data = nearby.data
    if data.group_column is not None or data.labels is False or "val" in given:
        return
    for table in () if any(each.group is not None for each in nearby.used) else nearby.spare:
        if (column := find_group(table, classes)) is not None:
            heading, name = table.heading(column), plain(nearby.name(table.path))
            grouped = nearby.naming(table) | {"data.group_column": heading}
            raise Unclear(
                f"Images with the same {heading!r} in {name} would be on both sides of the split.",
                Reading("To keep them together", grouped),
                Reading("If they are unrelated", {"data.group_column": False}),
            )
