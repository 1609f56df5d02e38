"""Whether the right column of a table gives the labels, and whether its text is read rightly."""

import re
from collections.abc import Iterator
from typing import Any

from leanloop.config.schema import DataConfig, TaskKind
from leanloop.system.console import first_few, plain
from leanloop.vision.images.labels import are_numbers, to_flag
from leanloop.vision.images.notes import Notes, Reading, Unclear
from leanloop.vision.images.tables.columns import flag_columns, group_word, is_label_heading
from leanloop.vision.images.tables.join import CODES
from leanloop.vision.images.tables.table import Table, cell
from leanloop.vision.images.words import any_split_named

_NOT_WESTERN = re.compile(
    r"[^\0-\x7f\s]{3}"  # a run
    r"|[^\0-\x7f\sÀ-ÿŒœŠšŽž\u2013-\u201e…°µ€£«»²³½®©™§ºª¿¡·±]"  # a sign that no label has
    r"|[a-z][À-ÖØ-ÞŒŠŽ]|[^\0-\x7f][\^`@\\{}~]"  # two bytes of one character
)
_ENCODINGS = {
    "Japanese": "cp932",  # Shift-JIS with what Windows adds to it
    "simplified Chinese": "gbk",
    "Cyrillic": "cp1251",
    "Korean": "cp949",
    "traditional Chinese": "big5",
}


def ask_about_label_columns(table: Table, data: DataConfig, kind: TaskKind) -> None:
    if data.label_columns or "labels" in data.as_is:
        return
    if table.are_flags:
        _ask_about_spoilt_flags(table)
        return
    chosen = table.labels[0]
    named = [n for n in table.others if is_label_heading(cell(table.headings, n))]
    usable = [n for n in named if kind != "regression" or are_numbers(table.cells(n))]
    if rivals := [n for n in usable if _divides_otherwise(table, n, chosen)]:
        headings = [table.heading(n) for n in (*rivals[:4], chosen)]
        raise Unclear(
            f"Several columns of {plain(table.name)} could be the labels, and they differ.",
            *(Reading(f"If it is {each!r}", {"data.label_column": each}) for each in headings),
        )


def _ask_about_spoilt_flags(table: Table) -> None:
    """One odd cell must not cost a class its whole column."""
    for column in table.others:
        cells = table.cells(column)
        if 0 < len(odd := [text for text in cells if to_flag(text) is None]) <= len(cells) / 10:
            without = {"data.label_column": [*map(table.heading, table.labels)]}
            raise Unclear(
                f"Column {table.heading(column)!r} of {plain(table.name)} holds {odd[0]!r} among "
                "its 0 and 1. If it is a class, correct that.",
                Reading("If it is no class", without),
            )


def _divides_otherwise(table: Table, column: int, chosen: int) -> bool:
    """A class's number beside its name gives the same model."""
    theirs: dict[str, str] = {}
    ours: dict[str, str] = {}
    differs = False
    for _, row in table.rows():
        if (a := cell(row, column)) and (b := cell(row, chosen)):
            is_same = (theirs.setdefault(a, b), ours.setdefault(b, a)) == (b, a)
            if (differs := differs or not is_same) and len(theirs) > 1:
                return True
    return False


def suggest_columns(table: Table, data: DataConfig, kind: TaskKind, notes: Notes) -> None:
    if not data.label_columns:
        for reading in column_readings(table, kind):
            notes.suggest(*reading)


def suggest_splits(table: Table, data: DataConfig, notes: Notes) -> None:
    """For a column that is headed as the split, and whose values will be refused."""
    if table.split_column is None or table.flagged or data.split_column is not None:
        return
    heading, values = table.heading(table.split_column), set(table.cells(table.split_column))
    if values and values <= CODES.keys():
        condition = f"If 0, 1 and 2 in {heading!r} mean train, val and test"
        notes.suggest(condition, {"data.split_column": heading})
    if not all(map(any_split_named, values)):
        notes.suggest(f"If {heading!r} is not the split", {"data.split_column": False})


def column_readings(table: Table, kind: TaskKind) -> Iterator[Reading]:
    """With each of the unused columns that could be the labels, the likeliest first."""
    free = [n for n in table.others if not _is_identifier(cell(table.headings, n))]
    numbers = [n for n in free if are_numbers(table.cells(n))]
    flags = flag_columns(table, free)
    if kind == "regression":
        single = numbers
    else:
        single = [n for n in free if _repeats(table, n) and not (len(flags) > 1 and n in flags)]
    single.sort(key=lambda n: not is_label_heading(cell(table.headings, n)))

    def reading(columns: list[int], **task: str) -> Reading:
        headings = [*map(table.heading, columns)]
        what = "targets" if task.get("task", kind) == "regression" else "labels"
        where = f"{first_few([*map(repr, headings)])} of {plain(table.name)}"
        chosen: Any = headings if len(headings) > 1 else headings[0]
        return Reading(f"If the {what} are in {where}", task | {"data.label_column": chosen})

    if len(flags) > 1 and kind != "regression":
        yield reading(flags, task="multilabel")
    yield from (reading([n]) for n in single[:3])
    measured = [n for n in numbers if n not in flags]
    if measured and (kind == "regression" or not table.labels):
        yield reading(sorted(measured + table.labels), task="regression")


def _repeats(table: Table, column: int) -> bool:
    cells = table.cells(column)
    is_named = is_label_heading(cell(table.headings, column))
    may_repeat_later = table.is_cut and not table.labels
    return is_named or (1 < len(set(cells)) < 0.8 * len(cells)) or may_repeat_later


def _is_identifier(heading: str) -> bool:
    is_id = re.search(r"(?i:(?<![a-z])id)$|Id$|ID$", heading)
    return not is_label_heading(heading) and bool(is_id or group_word(heading))


def ask_about_encoding(table: Table, data: DataConfig, notes: Notes) -> None:
    """Any bytes can be read as Windows-1252, so only the text can show that they are not."""
    if data.encoding != "auto" or not table.dialect.is_legacy:
        return
    used = (table.file, *table.labels)
    rows = (row for _, row in table.dialect.rows())
    example = ""
    for text in (text for row in rows for n in used if not (text := cell(row, n)).isascii()):
        example = example or f", which gives {text!r}"
        if not _looks_western(text) and "encoding" not in data.as_is:
            raise Unclear(
                f"{plain(table.name)} is not in UTF-8, and as Windows-1252 it holds {text!r}. Save "
                "it as UTF-8, or name its encoding.",
                *(Reading(f"If it is {k}", {"data.encoding": v}) for k, v in _ENCODINGS.items()),
                Reading("If that text is right", {"data.encoding": "cp1252"}),
            )
    if example:
        notes.warnings.append(f"{plain(table.name)} is read as data.encoding=cp1252{example}.")


def _looks_western(text: str) -> bool:
    """Accents come one or two at a time, among plain letters. Other scripts turn into runs."""
    if _NOT_WESTERN.search(text):
        return False
    odd = re.findall(r"[^\0-\x7f\s]", text)
    is_short_word = len(odd) < len(text) and all(re.match("[À-ÿŒœ°µ€£]", each) for each in odd)
    return 2 * len(odd) < len(text) or len(text) == 1 or is_short_word
