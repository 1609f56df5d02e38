"""Which of a table's columns hold the labels, the split and the groups. Settings come first."""

import re
from collections.abc import Collection, Sequence

from leanloop.config import DataConfig, TaskKind
from leanloop.images.labels import are_numbers, to_flag
from leanloop.images.layout import split_named
from leanloop.images.tables.table import LABEL_WORDS, Table, cell, word

_SPLIT_WORDS = ("split", "set", "subset", "partition")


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

    if data.group_column:
        table.group = named("data.group_column", data.group_column)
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
            table.labels = _by_content(table, [n for n in free if table.cells(n)], kind, classes)
    are_several = len(table.labels) > 1 or (kind == "multilabel" and bool(table.headings))
    table.are_flags = kind != "regression" and are_several and _are_flags(table, table.labels)
    table.others = [n for n in free if n not in table.labels and table.cells(n)]
    return table


def flag_columns(table: Table, among: Sequence[int]) -> list[int]:
    return [n for n in among if cell(table.headings, n) and _are_flags(table, [n])]


def split_of_flag(table: Table) -> str:
    """What true means, if the split's column holds true and false."""
    column = table.split_column
    if column is None or not (table.cells(column) and _are_flags(table, [column])):
        return ""
    return split_named(cell(table.headings, column)) or ("val" if table.has_named_split else "")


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
    return bool(columns) and all(to_flag(c) is not None for n in columns for c in table.cells(n))


def _is_one_hot(table: Table, columns: list[int]) -> bool:
    sums = [sum(bool(to_flag(cell(row, n))) for n in columns) for row in table.preview]
    return max(sums) == 1 and sum(sums) >= 0.75 * len(sums)
