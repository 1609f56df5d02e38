"""Whether something beside the images holds out some of those that would be trained on."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from leanloop.system.console import plain
from leanloop.vision.images.found import FoundFiles
from leanloop.vision.images.labels import to_flag
from leanloop.vision.images.notes import Reading, Unclear, as_is
from leanloop.vision.images.questions.tables import Surroundings
from leanloop.vision.images.tables.columns import find_group, is_label_heading
from leanloop.vision.images.tables.nearby import Nearby
from leanloop.vision.images.tables.rows import dialects
from leanloop.vision.images.tables.table import FEW_VALUES, Table, cell
from leanloop.vision.images.words import any_split_named, only_split_named, words_in

LOOKED_UP = 200  # of the images that a table holds out
_OF_TEXT = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".lst", ".list", ".yaml", ".yml", "")
_OF_ARRAYS = (".mat", ".npy", ".npz", ".pkl", ".xlsx", ".parquet")
Rows = Iterable[list[str]]


def ask_about_splits(around: Surroundings, files: FoundFiles, base: Path, given: set[str]) -> None:
    data = around.data
    if "held_out" in data.as_is or data.split_column is False or data.labels is False:
        return
    all_for_training = Reading("If they are for training all the same", as_is(data, "held_out"))
    for table, rows, what, readings in _marked_rows(around):
        if example := _first_for_training(table, rows, files, base):
            text = f"{what} seems to hold out images that would be trained on, such as {example}."
            raise Unclear(text, *readings, all_for_training)
    for each in () if "test" in given else around.unused:
        name = plain(around.name(each.path))
        if each.table and only_split_named(each.path.stem) == "train" and "val" not in given:
            if len(files) / 2 <= each.table.length < len(files):
                raise Unclear(
                    f"{name} lists only some of the images, and the others may be held out.",
                    Reading("To use only those that it lists", around.with_tables(each.table)),
                    all_for_training,
                )
        elif _may_hold_out(each, files, given):
            raise Unclear(
                f"{name} seems to hold out some images, in a form that leanloop cannot read. Write "
                "a table with the columns file and split, and name it with data.labels.",
                all_for_training,
            )


def _marked_rows(around: Surroundings) -> Iterator[tuple[Table, Rows, str, list[Reading]]]:
    """Each way in which a table marks rows as val or test, with the settings that follow it."""
    used = {table.split for table in around.used}
    lists = {t.split: t for t in reversed(around.tables) if t.split and t.split not in used}
    for table in around.tables:
        if table.split in ("val", "test") and (table.is_list or not _says_split(table.path.stem)):
            settings = around.with_tables(*(lists | {table.split: table}).values())
            name, rows = plain(around.name(table.path)), (row for _, row in table.rows())
            yield table, rows, name, [Reading("If it gives the split", settings)]
    for table in (*around.used, *around.tables):
        is_used = any(table is each for each in around.used)
        taken = (table.split_column, *table.labels) if is_used else ()
        for column in sorted({*range(len(table.headings))} - {table.file, *taken}):
            if marks := _marks(table, column):
                heading = table.heading(column)
                settings = {} if is_used else around.with_tables(table)
                condition = "If it gives the split"
                if all(to_flag(each) is not None for each in marks):
                    is_for_training = only_split_named(str(heading)) == "train"
                    condition = f"If {int(not is_for_training)} there means held out"
                what = f"Column {heading!r} of {plain(around.name(table.path))}"
                reading = Reading(condition, settings | {"data.split_column": heading})
                yield table, _rows_with(table, column, marks), what, [reading]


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


def _rows_with(table: Table, column: int, marks: set[str]) -> Rows:
    return (row for _, row in table.rows() if cell(row, column) in marks)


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


def _may_hold_out(file: Nearby, files: FoundFiles, given: set[str]) -> bool:
    """For a file whose rows could not be looked up. A result or a config may have such a name."""
    stem, suffix = file.path.stem, file.path.suffix.lower()
    says_split = _says_split(stem) and "val" not in given
    if file.table and file.table.dialect.sheet:
        sheets = (each.sheet for each in dialects(file.path, "auto"))
        return any(only_split_named(name) in {"val", "test"} - given for name in sheets)
    if file.table:
        return says_split and not file.table.headings and not file.table.is_list
    if not (says_split or any_split_named(stem) in {"val", "test"} - given):
        return False
    if suffix not in _OF_TEXT:
        return suffix in _OF_ARRAYS and bool(says_split or only_split_named(stem))
    with suppress(OSError), file.path.open(errors="replace") as text:
        tokens = set(re.findall(r"[\w-]+", text.read(2**20)))
        if says_split or re.search(r"(?i)ids|idx|indices", stem):
            return sum(any(map(str.isdecimal, token)) for token in tokens) > 5
        names = (x for file in files if file[2] in ("", "train") for x in (_stem(file[0]), file[3]))
        # Mere numbers are found in any log.
        return len({name for name in names if name in tokens and not name.isdecimal()}) > 1
    return False


def _stem(path: str) -> str:
    return path.rpartition("/")[2].rpartition(".")[0]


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
