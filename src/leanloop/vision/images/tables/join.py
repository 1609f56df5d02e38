"""What one or more tables say about each image."""

import math
from array import array
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

from leanloop.data.packed import PackedList
from leanloop.system.console import first_few, plain, progress_bar
from leanloop.system.errors import UserError
from leanloop.vision.images.labels import LabelReader, Values, decimal_mark_of, to_flag
from leanloop.vision.images.notes import Tally
from leanloop.vision.images.tables.table import Table, cell, split_meant

CONFLICTING = "images have conflicting rows and are left out"
SEVERAL = "images have several labels and are left out"
MISSING = "rows name no image and are left out"
LONG = "rows have more cells than the header"
CODES = {"0": "train", "1": "val", "2": "test"}
REMEMBERED = 4096  # different labels, so that each of the usual few is worked out only once
Said = tuple[Values | None, str, str]  # by one row: the label, the split and the group


class Entry(NamedTuple):
    label: str | None = None
    split: str = ""
    group: str = ""
    problem: str = ""


class Joined:
    """What the rows say waits in a mapped file, and a few integers link each image to its own."""

    def __init__(self, tables: list[Table], reader: LabelReader, by_name: bool) -> None:
        """`by_name` says that a table's name gives its rows a split."""
        self.tables, self.problems, self.warnings = tables, Tally(), list[str]()
        self._reader, self.by_name = reader, by_name
        self.name = first_few([table.name for table in tables])
        self.negatives: set[str] = set()  # the cells that are read as false, in columns of flags
        # If so, an image that no table puts in a split is in none.
        self.lists_training = by_name and any(table.split == "train" for table in tables)
        self._paths = tables[0].files.paths
        # Each image's last row; and each row's previous one, and its place in `_said`.
        self._last = array("i", [-1]) * len(self._paths)
        self._previous, self._says = array("i"), array("i")
        self._said = PackedList(self._new_ones(chain.from_iterable(map(self._read, tables))))

    @property
    def rows(self) -> int:
        """How many name an image."""
        return len(self._previous)

    def __iter__(self) -> Iterator[tuple[str, Entry | None]]:
        """Each image in order, with None if no row names it."""
        merged = lru_cache(REMEMBERED)(self._merged)
        for path, row in zip(self._paths, self._last, strict=True):
            numbers = []
            while row >= 0:
                numbers.append(self._says[row])
                row = self._previous[row]
            yield path, merged(*numbers) if numbers else None

    def _new_ones(self, rows: Iterator[Said]) -> Iterator[Said]:
        """Rows that say the same share one item."""
        known: dict[Said, int] = {}
        count = 0
        for said in rows:
            self._says.append(number := known.get(said, count))
            if number == count:
                if len(known) < REMEMBERED:
                    known[said] = count
                count += 1
                yield said

    def _merged(self, *numbers: int) -> Entry:
        rows = [self._said[number] for number in numbers]
        kind, labels = self._reader.kind, {row[0] for row in rows if row[0] is not None}
        splits, groups = {row[1] for row in rows} - {""}, {row[2] for row in rows} - {""}
        if kind == "multilabel" and labels:  # which may come as a row for each label
            labels = {tuple(name for names in labels for name in names)}
        if max(len(labels), len(splits), len(groups)) > 1:
            return Entry(problem=CONFLICTING)
        values = next(iter(labels), None)
        if kind == "classification" and values and len(values) > 1:
            return Entry(problem=SEVERAL)
        label = None if values is None else self._reader.text(values)
        return Entry(label, "".join(splits), "".join(groups))

    def _read(self, table: Table) -> Iterator[Said]:
        has_labels = table.labels and (len(self.tables) == 1 or any(map(table.cells, table.labels)))
        split_of = lru_cache(REMEMBERED)(partial(self._split, table))
        reader = self._reader_for(table)
        values_of = lru_cache(REMEMBERED)(partial(_values, table, reader, self.negatives))
        # A row may be short, and a column missing. Either gives an empty cell of the padding.
        columns = (table.file, table.split_column, table.group, *table.labels)
        pick = itemgetter(*(-1 if column is None else column for column in columns))
        padding = [""] * (1 + max(column or 0 for column in columns))
        width = len(table.headings) or math.inf
        for line, row in progress_bar("Reading labels", table.rows(), unit=" rows"):
            name, said, group, *cells = pick(row + padding)
            values = None
            try:
                split = split_of(said)
                if not (found := table.find(name, split)):
                    self.problems.add(MISSING, name or f"line {line}")
                    continue
                if len(found) > 1:
                    paths = first_few([self._paths[n] for n in found])
                    raise ValueError(f"{plain(name)} could be {paths}. Give its path")
                if has_labels:
                    is_long = len(row) > width and any(row[len(table.headings) :])
                    values, problems = values_of(is_long, *cells)
                    for problem in problems:
                        self.problems.add(problem, name)
            except ValueError as error:
                raise UserError(f"{table.path.name}, line {line}: {error}.") from None
            self._previous.append(self._last[found[0]])
            self._last[found[0]] = len(self._previous) - 1
            yield values, split, group

    def _reader_for(self, table: Table) -> LabelReader:
        if self._reader.kind != "regression":
            return self._reader
        mark = decimal_mark_of(cell(row, n) for _, row in table.rows() for n in table.labels)
        if mark == ",":
            self.warnings.append(f"{table.path.name}: the numbers are read with decimal commas.")
        return LabelReader("regression", None, mark)

    def _split(self, table: Table, said: str) -> str:
        named, flagged = table.split if self.by_name else "", table.flagged
        if flagged and (flag := to_flag(said)) is not None:
            if flag:
                return flagged
            return {"train": "val", "val": named or "train", "test": named}[flagged]
        split = split_meant(said, table.data)
        if not split and table.data.split_column:
            if not any(split_meant(x, table.data) for x in table.cells(table.split_column or 0)):
                split = CODES.get(said, "")
            elif said.isdecimal() or said.lower().startswith("train"):  # a fold, or "trainval"
                split = "train"
        if said and not split:
            fix = "Change it, or use data.split_column=false"
            raise ValueError(f"{said!r} is not train, val or test. {fix}")
        return split or named


def _values(
    table: Table, reader: LabelReader, negatives: set[str], is_long: bool, *cells: str
) -> tuple[Values | None, list[str]]:
    """A row's label and its problems. `is_long` says that it has more cells than the header."""
    if is_long and table.dialect.delimiter and reader.kind != "classification":
        raise ValueError("it has more cells than the header. Quote any that hold a comma")
    problems = [LONG] if is_long else []
    is_known = [text.lower() not in table.unknown for text in cells]
    if reader.kind == "regression":
        cells = tuple(text * known for text, known in zip(cells, is_known, strict=True))
    elif not all(is_known) and (table.are_flags or not any(cells)):
        return None, problems
    if table.are_flags:
        if odd := [text for text in cells if to_flag(text) is None]:
            raise ValueError(f"{odd[0]!r} is neither 0 nor 1. Change it, or data.label_column")
        negatives.update(text for text in cells if not to_flag(text))
        on = (n for n, text in zip(table.labels, cells, strict=True) if to_flag(text))
        values = LabelReader("classification").values([str(table.heading(n)) for n in on])
    else:
        try:
            values = reader.values(cells)
        except ValueError as error:
            raise ValueError(f"{error}. Write it as a plain number, such as 1234.5") from None
    if None in values:
        problems.append("rows lack a target, and count only for the others")
    if reader.kind == "multilabel" and not values and not table.are_flags:
        problems.append("rows have an empty cell, which means that no label applies")
    return values if values or reader.kind == "multilabel" else None, problems
