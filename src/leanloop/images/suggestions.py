"""What could change a folder's meaning and is not used. Nothing here decides anything."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from leanloop.config import DataConfig, TaskKind
from leanloop.console import first_few, plain
from leanloop.errors import UserError
from leanloop.images.labels import are_numbers, as_list, to_number
from leanloop.images.layout import Layout, Level, split_named
from leanloop.images.notes import Notes
from leanloop.images.tables.columns import choose_columns, flag_columns, split_of_flag
from leanloop.images.tables.join import CODES
from leanloop.images.tables.names import Files
from leanloop.images.tables.nearby import MOST_TABLES, table_names
from leanloop.images.tables.table import LABEL_WORDS, Table, cell, open_table, word
from leanloop.images.walk import NETPBM_SUFFIXES

_GROUP = re.compile(
    r"patient|lesion|video|subject|case|study|group|person|session|slide|clip|series"
)
_OF_SPLITS = re.compile(r"(?i)split|fold|setid|(?<![a-z])(train|val|test)")
_MASK = re.compile(
    r"(?i)(?:^|[/_ .-])(mask|seg|segmentation|gt|label|trimap|annotation)s?(?:[/_ .-]|\d)"
)
_IN_NAMES = (  # before a number, after a number, and a number that comes first
    r"(?:^|/)([^\W\d][^/]*?)[._ (-]*\d+\)?\.\w+$",
    r"(?:^|/)([^\W\d_]+)[._ -][^/]*\.\w+$",
    r"\d[._ -]+([^\W\d][^/\d]*)\.\w+$",
    r"(?:^|/)(\d+)[_ -][^/]*$",
)


def other_tables(
    layout: Layout,
    used: list[Table],
    files_in: Callable[[int], Files],
    data: DataConfig,
    kind: TaskKind,
    notes: Notes,
) -> None:
    root, taken = layout.levels[0].path, {*notes.agreeing, *(table.path for table in used)}

    def name(path: Path) -> str:
        return path.relative_to(root).as_posix()

    lists: dict[str, Table] = {}
    unread: list[str] = []
    for number, level, file in _files_near(layout):
        if (path := level.path / file) in taken:
            continue
        table = None
        with suppress(UserError):
            if file in table_names(level):
                table = open_table(path, files_in(number), data)
                choose_columns(table, data, kind, layout.classes)
        if table and table.is_placeholder:
            unread += [name(path)] * (file in level.tables)
            continue
        if table and table.split and not any(table.split == each.split for each in used):
            lists.setdefault(table.split, table)
        elif (
            table
            and not data.labels
            and (choices := _label_settings(table, kind, with_chosen=True))
        ):
            for settings in choices[:2]:
                notes.suggest(
                    f"{plain(name(path))} is not used. If it holds the labels",
                    {"data.labels": name(path)} | settings,
                )
        elif (
            _OF_SPLITS.search(file)
            or file in level.tables
            or file.endswith((".jsonl", ".xlsx", ".parquet"))
        ):
            unread.append(name(path))
    if lists:
        paths = {split: name(table.path) for split, table in lists.items()}
        labels: Any = [*(name(table.path) for table in used), *paths.values()] if used else paths
        if not used and [*lists] == ["train"] and not lists["train"].is_list:
            labels = paths["train"]
        shown = first_few([*paths.values()])
        notes.suggest(f"To take the labels or the split from {shown}", {"data.labels": labels})
    if unread and not data.labels:
        unread.sort(key=lambda each: not _OF_SPLITS.search(each))
        notes.warnings.append(
            f"These may hold labels or a split, and are not used: {first_few(unread)}. data.labels "
            "takes tables with a column of file names."
        )


def _files_near(layout: Layout) -> Iterator[tuple[int, Level, str]]:
    """Those beside the images' folders, and in folders without images, two deep."""
    for number, level in enumerate(layout.levels):
        sides = [level / name for name in level.empty[:MOST_TABLES]]
        sides += [side / name for side in sides for name in side.empty[:MOST_TABLES]]
        for place in (level, *sides):
            names = place.others if len(place.others) <= 2 * MOST_TABLES else table_names(place)
            yield from ((number, place, name) for name in names)


def other_columns(table: Table, data: DataConfig, kind: TaskKind, notes: Notes) -> None:
    name = plain(table.path.name)
    if not data.label_columns:
        for settings in _label_settings(table, kind):
            column = settings["data.label_column"]
            what = "are the" if isinstance(column, list) else "holds the"
            what += " targets" if settings.get("task", kind) == "regression" else " labels"
            shown = first_few([*map(str, column)]) if isinstance(column, list) else repr(column)
            notes.suggest(f"If {shown} in {name} {what}", settings)


def groups_and_splits(table: Table, data: DataConfig, notes: Notes) -> None:
    name, column = plain(table.path.name), table.split_column
    if column is not None and data.split_column is None and not split_of_flag(table):
        heading, values = table.heading(column), set(table.cells(column))
        if values and values <= CODES.keys():
            message = f"If 0, 1 and 2 in {heading!r} mean train, val and test"
            notes.suggest(message, {"data.split_column": heading})
        if not all(map(split_named, values)):
            notes.suggest(f"If {heading!r} is not the split", {"data.split_column": False})
    for n in table.others:
        heading, cells = table.heading(n), table.cells(n)
        if data.group_column is None and _groups_images(table, n):
            notes.suggest(
                f"Images with the same {heading!r} may land on both sides of the split. To keep "
                "them together",
                {"data.group_column": heading},
            )
        as_split = replace(table, split_column=n, has_named_split=True)
        is_split = _OF_SPLITS.search(str(heading)) and split_of_flag(as_split) and cells
        if data.split_column is None and table.split_column is None and is_split:
            notes.suggest(
                f"If {heading!r} in {name} gives the split", {"data.split_column": heading}
            )


def _label_settings(
    table: Table, kind: TaskKind, with_chosen: bool = False
) -> list[dict[str, Any]]:
    """The likeliest first. `with_chosen` includes the columns that are found unaided."""
    free = [n for n in table.others if not _is_identifier(table, n)]
    numbers = [n for n in free if are_numbers(table.cells(n))]
    flags = flag_columns(table, free)
    if kind == "regression":
        single = numbers
    else:
        single = [n for n in free if _repeats(table, n) and not (len(flags) > 1 and n in flags)]
    single.sort(
        key=lambda n: not re.search("|".join(LABEL_WORDS[:-1]), word(str(table.heading(n))))
    )
    found: list[dict[str, Any]] = [{"data.label_column": table.heading(n)} for n in single[:3]]
    if len(flags) > 1 and kind != "regression":
        found.insert(0, {"task": "multilabel", "data.label_column": [*map(table.heading, flags)]})
    measured = [n for n in numbers if n not in flags]
    if measured and (kind == "regression" or not table.labels):
        headings = [*map(table.heading, sorted(measured + table.labels))]
        column = headings if len(headings) > 1 else headings[0]
        found.append({"task": "regression", "data.label_column": column})
    if with_chosen and table.labels:
        is_plausible = len(set(table.cells(table.labels[0]))) < len(table.preview)
        is_plausible = is_plausible or table.is_cut or bool(table.headings)
        found[:0] = [{}] * is_plausible
    return found


def _repeats(table: Table, column: int) -> bool:
    cells = table.cells(column)
    is_named = word(str(table.heading(column))) in LABEL_WORDS
    may_repeat_later = table.is_cut and not table.labels
    return is_named or (1 < len(set(cells)) < 0.8 * len(cells)) or may_repeat_later


def _is_identifier(table: Table, column: int) -> bool:
    heading = word(cell(table.headings, column))
    is_id = re.search(r"(?i:(?<![a-z])id)$|Id$|ID$", cell(table.headings, column))
    return heading not in LABEL_WORDS and bool(is_id or (_GROUP.fullmatch(heading)))


def _groups_images(table: Table, column: int) -> bool:
    cells = table.cells(column)
    is_named = bool(_GROUP.search(word(cell(table.headings, column))))
    return _is_identifier(table, column) and (
        1 < len(set(cells)) < len(cells) or (is_named and table.is_cut)
    )


def encoding(table: Table, data: DataConfig, notes: Notes) -> None:
    if data.encoding == "auto" and not re.match(r"utf-8|ascii", table.dialect.encoding):
        odd = (text for _, row in table.rows() for text in row if not text.isascii())
        example = "".join(f", which gives {text!r}" for text in islice(odd, 1))
        notes.warnings.append(
            f"{plain(table.name)} is read as {table.dialect.encoding}{example}. If that is wrong, "
            "set data.encoding, for example to shift_jis, gbk or cp1251."
        )


def other_task(classes: Collection[str], data: DataConfig, kind: TaskKind, notes: Notes) -> None:
    """Several labels in a cell, or measurements, each of which has become a class."""
    task = {"task": "multilabel"} if kind == "classification" else {}
    if task and (listed := next((name for name in classes if as_list(name) is not None), None)):
        notes.suggest(f"{listed!r} is one class. If it is a list of labels", task)
    elif not data.label_separator and (separator := _separator(classes, kind)):
        example = next(name for name in sorted(classes) if separator in name)
        notes.suggest(
            f"{example!r} is one class. If it is several labels",
            task | {"data.label_separator": separator},
        )
    if task and are_numbers(classes):
        numbers = {to_number(name, ".") or 0 for name in classes}
        is_count = numbers in (set(range(len(numbers))), set(range(1, len(numbers) + 1)))
        is_named = re.search(
            "folders|" + "|".join(LABEL_WORDS[:-1]), notes.labels_from.partition(" of ")[0]
        )
        if any(n % 1 for n in numbers) or (len(numbers) > 5 and not (is_count and is_named)):
            notes.suggest(
                f"Each of {len(classes):,} numbers is a class. If they are measurements",
                {"task": "regression"},
            )


def _separator(classes: Collection[str], kind: TaskKind) -> str | None:
    """One whose parts recur. A space or a comma may also be part of a name."""
    for separator in "|;,+/ " if not are_numbers(classes) else " ":
        joined = [name.split(separator) for name in classes if separator in name]
        parts = Counter(part.strip() for name in classes for part in name.split(separator))
        recurring = sum(parts[part.strip()] > 1 for each in joined for part in each)
        is_likely = separator in "|;" or (kind == "multilabel" and separator != " ")
        if joined and (is_likely or recurring > 0.6 * sum(map(len, joined))):
            return separator
    return None


def labels_in_names(paths: Sequence[str], data: DataConfig, notes: Notes) -> None:
    for pattern in () if data.label_pattern else _IN_NAMES:
        found = [(match[1], path) for path in paths if (match := re.search(pattern, path))]
        labels = Counter(label for label, _ in found)
        if len(found) >= len(paths) / 3 and 1 < len(labels) <= len(found) / 2:
            notes.suggest(
                f"If the names hold the labels, such as {found[0][0]!r} in {plain(found[0][1])}",
                {"data.label_pattern": pattern},
            )
            return


def masks(paths: Sequence[str], classes: Collection[str], data: DataConfig, notes: Notes) -> None:
    """Suggest excluding what look like masks among some `paths`, unless a class is so named."""
    netpbm = [path for path in paths if path.lower().endswith(NETPBM_SUFFIXES)]
    if 0 < len(netpbm) < len(paths):
        message = f"{plain(netpbm[0])} is a sample. If such files are depth maps or masks"
        exclude(message, f"*{netpbm[0][-4:]}", data, notes)
    marks = {m[0].rstrip("0123456789.").lstrip("/"): p for p in paths if (m := _MASK.search(p))}
    for mark, example in islice(marks.items(), 2):
        is_class = any(mark.strip("/") in name for name in classes)
        if not is_class and not all(mark in path for path in paths):
            pattern = mark.strip("/") if mark.endswith("/") else f"*{mark}*"
            exclude(f"{plain(example)} is a sample. If such files are masks", pattern, data, notes)


def exclude(message: str, pattern: str, data: DataConfig, notes: Notes) -> None:
    notes.suggest(message, {"data.exclude": [*data.exclude, pattern]})
