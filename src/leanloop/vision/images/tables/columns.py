"""Which of a table's columns hold the labels, the split and the groups. Settings come first."""

import re
from collections.abc import Collection, Sequence

from leanloop.config.schema import DataConfig, TaskKind
from leanloop.vision.images.labels import NOT_KNOWN, are_numbers, to_flag
from leanloop.vision.images.tables.table import LABEL_WORDS, Table, cell, word
from leanloop.vision.images.words import GROUP_WORDS, split_named, words_in

_SPLIT_WORDS = ("split", "set", "subset", "partition")
_OF_LABELS = {*LABEL_WORDS, "subclass", "superclass", "dx", "finding", "findings", "choice"} - {"y"}
_OF_LABELS |= {"gt", "truth", "groundtruth"}
_OF_VERSIONS = ("v", "old", "new", "final", "corrected", "fixed", "clean", "orig", "original")
_OF_NAMING = ("id", "uid", "no", "nr", "num", "number", "name", "code", "idx", "index")
_GROUP = re.compile(
    rf"(?:source|src|original)?({'|'.join(GROUP_WORDS)})(?:en)?"
    rf"(?:{'|'.join(_OF_NAMING)}|identifier|uuid|instance|file|path)*"
)
_PLAIN_GROUPS = GROUP_WORDS[:4]  # the others have further meanings, as in "control group"
_USUAL_FLAG = re.compile(r"(?i)[01]([.,]0)?|-1(\.0)?|true|false|yes|no|[ynx]")
ENOUGH_GROUPS = 10


def choose_columns(
    table: Table,
    data: DataConfig,
    kind: TaskKind,
    classes: Collection[str] = (),
    like: Table | None = None,
) -> Table:
    """`labels` stays empty if that is unclear.

    `classes` are those of the folders. `like` is the first of several tables: the others take its
    label columns, and may lack any column.
    """

    def named(setting: str, heading: str | int) -> int | None:
        if (column := table.column(heading)) is None and not like:
            raise table.lacks(setting, heading)
        return column

    table.is_literal = "spelling" in data.as_is
    if "unknown_labels" not in data.as_is:
        table.unknown = NOT_KNOWN
    table.unknown = table.unknown | {str(each).lower() for each in data.na_values or ()}
    if data.group_column:
        table.group = named("data.group_column", data.group_column)
    elif like and like.group is not None:
        table.group = table.column(like.heading(like.group))
    if data.split_column not in (None, False):
        table.split_column = named("data.split_column", data.split_column)
        table.has_named_split = True
    headings = [*map(like.heading, like.labels)] if like and like.headings else data.label_columns
    chosen = [named("data.label_column", heading) for heading in headings]
    table.labels = [n for n in chosen if n is not None] if None not in chosen else []

    width = max(map(len, (table.headings, *table.preview)))
    taken = (table.file, table.group, table.split_column, *table.labels)
    free = [n for n in range(width) if n not in taken]
    if data.split_column is None:
        table.split_column = _split_column(table, free, "split_flags" not in data.as_is)
    free = [n for n in free if n != table.split_column]
    if not table.labels and not data.label_columns:
        table.labels = _headed(table, LABEL_WORDS, free, numeric=kind == "regression")
        flags = flag_columns(table, [n for n in free if table.cells(n)])
        if kind == "multilabel" and len(flags) > 1 and set(table.labels) <= set(flags):
            table.labels = flags  # one of the classes may be called "target"
        if not table.labels and not (like and like.headings and table.headings):
            filled = [n for n in free if table.cells(n)]
            if len(classes) > 1 and data.group_column is None:  # the folders give the labels
                filled = [n for n in filled if not group_word(cell(table.headings, n))]
            table.labels = _by_content(table, filled, kind, classes)
    are_several = len(table.labels) > 1 or (kind == "multilabel" and bool(table.headings))
    table.are_flags = kind != "regression" and are_several and _are_flags(table, table.labels)
    table.others = [n for n in free if n not in table.labels and table.cells(n)]
    table.flagged = _split_of_flag(table)
    return table


def is_label_heading(heading: str) -> bool:
    """True for "fine_label" and "class id", but not for "label_date" or "predicted_class"."""
    words = [each for each in words_in(heading) if each not in _OF_NAMING + _OF_VERSIONS]
    is_output = any(each.startswith("pred") for each in words)
    return bool(words) and words[-1] in _OF_LABELS and not is_output


def group_word(heading: str) -> str | None:
    found = _GROUP.fullmatch(word(heading))
    return found and found[1]


def find_group(table: Table, classes: int, kind: TaskKind = "classification") -> int | None:
    """The column that plainly groups the images. `classes` counts the folders', if there are any."""
    named = {n: name for n in table.others if (name := group_word(cell(table.headings, n)))}
    label = table.labels[0] if len(table.labels) == 1 and kind == "classification" else None
    for column in sorted(named, key=lambda n: GROUP_WORDS.index(named[n])):
        groups, labels, rows = set(), set(), 0
        for _, row in table.rows():
            if group := cell(row, column):
                groups.add(group)
                labels.add(cell(row, label))
                rows += 1
            if max(1000, classes, 2 * len(labels)) < len(groups) < rows:
                return column  # before the set grows with the table
        is_plain = named[column] in _PLAIN_GROUPS or named[column] != word(table.headings[column])
        are_enough = is_plain or len(groups) >= ENOUGH_GROUPS
        # Where the task is to tell people apart, holding one out would take away a class.
        if are_enough and max(classes, len(labels)) < len(groups) < rows:
            return column
    return None


def flag_columns(table: Table, among: Sequence[int]) -> list[int]:
    return [n for n in among if cell(table.headings, n) and _are_flags(table, [n])]


def _split_of_flag(table: Table) -> str:
    column = table.split_column
    if column is None or not (table.cells(column) and _are_flags(table, [column])):
        return ""
    return table.split_named(cell(table.headings, column)) or (
        "val" if table.has_named_split else ""
    )


def _by_content(
    table: Table, filled: list[int], kind: TaskKind, classes: Collection[str]
) -> list[int]:
    flags = flag_columns(table, filled)
    if kind == "regression":
        filled = [n for n in filled if are_numbers(table.cells(n))] or filled
    elif len(flags) > 1 and _is_one_hot(table, flags):
        return flags
    elif len(filled) > 1:
        filled = [n for n in filled if set(table.cells(n)) <= set(classes)]
    return filled if len(filled) == 1 else []


def _split_column(table: Table, free: list[int], takes_flags: bool) -> int | None:
    # A heading such as "split" settles it, so that an unknown value there is refused.
    if headed := _headed(table, _SPLIT_WORDS, free):
        return headed[0]
    filled = [n for n in free if table.cells(n)]
    if len(filled) + len(table.labels) < 2:  # the only column left holds the labels
        return None
    unnamed = [n for n in filled if word(cell(table.headings, n)) not in LABEL_WORDS]
    of_words = (n for n in unnamed if all(map(split_named, table.cells(n))))
    flags = flag_columns(table, filled) if takes_flags else []
    # A column "valid" that is mostly true says something else, and so does a class called "val".
    of_flags = (
        n
        for n in flags
        if re.fullmatch(r"(is|in)?val(id(ation)?)?|(is|in)test", word(table.headings[n]))
        and 2 * sum(bool(to_flag(text)) for text in table.cells(n)) <= len(table.preview)
        and not (len(flags) > 1 and _is_one_hot(table, flags))
    )
    return next(of_words, next(of_flags, None))


def _headed(
    table: Table, words: Sequence[str], among: list[int], numeric: bool = False
) -> list[int]:
    among = [n for n in among if not numeric or are_numbers(table.cells(n)[:1])]
    return [n for each in words for n in among if word(cell(table.headings, n)) == each][:1]


def _are_flags(table: Table, columns: Sequence[int]) -> bool:
    cells = [text for n in columns for row in table.records if (text := cell(row, n))]
    known = [x for x in cells if to_flag(x) is not None or x.lower() not in table.unknown]
    if table.is_literal and not all(map(_USUAL_FLAG.fullmatch, known)):
        return False
    return bool(columns and (known or not cells)) and None not in map(to_flag, known)


def _is_one_hot(table: Table, columns: list[int]) -> bool:
    sums = [sum(bool(to_flag(cell(row, n))) for n in columns) for row in table.preview]
    return max(sums) == 1 and sum(sums) >= 0.75 * len(sums)
