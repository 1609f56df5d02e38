"""Which of a table's columns hold the labels, the split and the groups. Settings come first."""

import re
from collections.abc import Collection, Sequence

from leanloop.config.schema import TaskKind
from leanloop.vision.images.labels import are_numbers, to_flag
from leanloop.vision.images.tables.table import Table, cell, split_meant
from leanloop.vision.images.words import GROUP_WORDS, LABEL_WORDS, bare, group_word, split_named

_SPLIT_WORDS = ("split", "set", "subset", "partition")
_PLAIN_GROUPS = GROUP_WORDS[:4]  # the others have further meanings, as in "control group"
_USUAL_FLAG = re.compile(r"(?i)[01]([.,]0)?|-1(\.0)?|true|false|yes|no|[ynx]")
ENOUGH_GROUPS = 10


def choose_columns(
    table: Table, kind: TaskKind, classes: Collection[str], like: Table | None = None
) -> Table:
    """`labels` stays empty if that is unclear.

    `classes` are those of the folders. `like` is the first of several tables: the others take its
    label columns, and may lack any column.
    """

    def named(setting: str, heading: str | int) -> int | None:
        if (column := table.column(heading)) is None and not like:
            raise table.lacks(setting, heading)
        return column

    data = table.data
    if data.group_column:
        table.group = named("data.group_column", data.group_column)
    elif like and like.group is not None:
        table.group = table.column(like.heading(like.group))
    if data.split_column:
        table.split_column = named("data.split_column", data.split_column)
    headings = [*map(like.heading, like.labels)] if like and like.headings else data.label_columns
    chosen = [named("data.label_column", heading) for heading in headings]
    table.labels = [n for n in chosen if n is not None] if None not in chosen else []

    width = max(map(len, (table.headings, *table.preview)))
    taken = {table.file, table.group, table.split_column, *table.labels}
    free = [n for n in range(width) if n not in taken]
    if data.split_column is None:
        table.split_column = _split_column(table, free)
    free = [n for n in free if n != table.split_column]
    filled = [n for n in free if table.cells(n)]
    if not table.labels and not data.label_columns:
        usable = [n for n in free if kind != "regression" or are_numbers(table.cells(n)[:1])]
        table.labels, flags = _headed(table, LABEL_WORDS, usable), flag_columns(table, filled)
        if kind == "multilabel" and len(flags) > 1 and set(table.labels) <= set(flags):
            table.labels = flags  # one of the classes may be called "target"
        if not table.labels and not (like and like.headings and table.headings):
            table.labels = _by_content(table, filled, kind, classes)
    are_several = len(table.labels) > 1 or (kind == "multilabel" and bool(table.headings))
    table.are_flags = kind != "regression" and are_several and _are_flags(table, table.labels)
    table.others = sorted(set(filled) - set(table.labels))
    if (n := table.split_column) is not None and table.cells(n) and _are_flags(table, [n]):
        table.flagged = split_meant(table.title(n), data) or ("val" if data.split_column else "")
    return table


def find_group(table: Table, classes: int, kind: TaskKind = "classification") -> int | None:
    """The column that plainly groups the images. `classes` counts the folders', if there are any."""
    named = {n: name for n in table.others if (name := group_word(table.title(n)))}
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
        is_plain = named[column] in _PLAIN_GROUPS or named[column] != bare(table.title(column))
        are_enough = is_plain or len(groups) >= ENOUGH_GROUPS
        # Where the task is to tell people apart, holding one out would take away a class.
        if are_enough and max(classes, len(labels)) < len(groups) < rows:
            return column
    return None


def flag_columns(table: Table, among: Sequence[int]) -> list[int]:
    return [n for n in among if table.title(n) and _are_flags(table, [n])]


def _by_content(
    table: Table, filled: list[int], kind: TaskKind, classes: Collection[str]
) -> list[int]:
    if len(classes) > 1 and table.data.group_column is None:  # the folders give the labels
        filled = [n for n in filled if not group_word(table.title(n))]
    if kind == "regression":
        filled = [n for n in filled if are_numbers(table.cells(n))] or filled
    elif _are_one_hot(table, flags := flag_columns(table, filled)):
        return flags
    elif len(filled) > 1:
        filled = [n for n in filled if set(table.cells(n)) <= set(classes)]
    return filled if len(filled) == 1 else []


def _split_column(table: Table, free: list[int]) -> int | None:
    # A heading such as "split" settles it, so that an unknown value there is refused.
    if headed := _headed(table, _SPLIT_WORDS, free):
        return headed[0]
    filled = [n for n in free if table.cells(n)]
    if len(filled) + len(table.labels) < 2:  # the only column left holds the labels
        return None
    for n in filled:
        if bare(table.title(n)) not in LABEL_WORDS and all(map(split_named, table.cells(n))):
            return n
    # A column "valid" that is mostly true says something else, and so does a class called "val".
    flags = [] if "split_flags" in table.data.as_is else flag_columns(table, filled)
    for n in () if _are_one_hot(table, flags) else flags:
        is_named = re.fullmatch(r"(is|in)?val(id(ation)?)?|(is|in)test", bare(table.title(n)))
        if is_named and 2 * sum(bool(to_flag(x)) for x in table.cells(n)) <= len(table.preview):
            return n
    return None


def _headed(table: Table, words: Sequence[str], among: list[int]) -> list[int]:
    return [n for each in words for n in among if bare(table.title(n)) == each][:1]


def _are_flags(table: Table, columns: Sequence[int]) -> bool:
    cells = {row[n] for n in columns for row in table.records if n < len(row)} - {""}
    known = [x for x in cells if to_flag(x) is not None or x.lower() not in table.unknown]
    if "spelling" in table.data.as_is and not all(map(_USUAL_FLAG.fullmatch, known)):
        return False
    return bool(columns and (known or not cells)) and None not in map(to_flag, known)


def _are_one_hot(table: Table, columns: list[int]) -> bool:
    sums = [sum(bool(to_flag(cell(row, n))) for n in columns) for row in table.preview]
    return len(columns) > 1 and max(sums) == 1 and sum(sums) >= 0.75 * len(sums)
