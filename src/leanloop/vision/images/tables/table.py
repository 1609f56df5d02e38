"""Opening a table: its dialect, its header, and the column that names the images."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, pairwise, zip_longest
from pathlib import Path

from leanloop.config.schema import DataConfig
from leanloop.system.console import first_few
from leanloop.system.errors import UserError
from leanloop.vision.images.labels import NOT_KNOWN
from leanloop.vision.images.tables.limits import (
    FIRST_COLUMNS,
    FIRST_ROWS,
    LONGEST_NAME,
    PREVIEW_ROWS,
    PastLimit,
)
from leanloop.vision.images.tables.names import Files, as_local, stem
from leanloop.vision.images.tables.rows import Dialect, Row, dialects, shortened
from leanloop.vision.images.words import LABEL_WORDS, any_split_named, bare, split_named

FEW_VALUES = 12
ROWS_AN_IMAGE, SPARE_ROWS = 10, 100_000  # see `_matches_by_chance`
_CHUNK_BYTES = 2**23
_FILE_HEADINGS = (r"(?i)file|im(age|g)|path|\bname", r"(?i)id\b")


class NamesNoImages(UserError):
    pass


class TooLargeToTell(NamesNoImages):
    """It passed a limit before it had named an image, so it may be any file."""


@dataclass
class Table:
    dialect: Dialect
    files: Files
    data: DataConfig
    split: str  # the one that its name, its folder or data.labels stands for
    folder: str  # the split's folder that it lies in, whose images alone it can name
    preview: list[list[str]]  # rows below the header: see `_look_through`
    is_cut: bool  # whether the file may have more rows than that
    is_foreign: bool = False  # whether the folders in its paths are those of another machine
    headings: list[str] = field(default_factory=list)
    rows_above: int = 0
    file: int = 0
    # `columns.py` fills these in.
    labels: list[int] = field(default_factory=list)
    are_flags: bool = False  # whether each of those stands for a class
    others: list[int] = field(default_factory=list)  # which hold something, and are not used
    split_column: int | None = None
    flagged: str = ""  # the split that true stands for, if that column holds true and false
    group: int | None = None

    @property
    def path(self) -> Path:
        return self.dialect.path

    @property
    def name(self) -> str:
        return self.folder + self.path.name

    @property
    def length(self) -> int:
        return sum(1 for _ in self.rows())

    @property
    def is_list(self) -> bool:
        """Whether it only names images."""
        return not any(any(row[: self.file] + row[self.file + 1 :]) for row in self.preview)

    @property
    def is_placeholder(self) -> bool:
        """Whether it is a contest's sample submission, or a model's output."""
        rests = (row[: self.file] + row[self.file + 1 :] for _, row in self.rows())
        may_be_constant = self.is_list or self.split in ("train", "val")
        is_constant = not (may_be_constant or any(a != b for a, b in pairwise(rests)))
        return is_constant or self.is_output

    @property
    def is_output(self) -> bool:
        return is_named_as_output(self.path)

    @cached_property
    def unknown(self) -> set[str]:
        """In lower case, the cells that say that a value is not known."""
        given = {str(each).lower() for each in self.data.na_values or ()}
        return given if "unknown_labels" in self.data.as_is else given | NOT_KNOWN

    @cached_property
    def records(self) -> list[list[str]]:
        """The preview, without a row or two of units or totals."""
        named = [row for row in self.preview if self.find(cell(row, self.file))]
        return named if len(named) >= len(self.preview) - 2 else self.preview

    def rows(self) -> Iterator[Row]:
        return islice(self.dialect.rows(), self.rows_above, None)

    def find(self, name: str, split: str = "") -> list[int]:
        """The images that a cell may name, by their places in `files.paths`."""
        if len(name) > LONGEST_NAME:
            return []
        found = self.files.find(name, split or self.split)
        if not (found or self.data.exact_names):
            found = self.files.find(as_local(name, self.is_foreign), split or self.split)
        if self.folder:
            return [n for n in found if self.files.paths[n].startswith(self.folder)]
        return found

    def cells(self, column: int) -> list[str]:
        """Those of the preview that are filled."""
        return [row[column] for row in self.preview if column < len(row) and row[column]]

    def title(self, column: int) -> str:
        return cell(self.headings, column)

    def heading(self, column: int) -> str | int:
        """As a setting would name it: by its number from 1, if it has no title."""
        return self.title(column) or column + 1

    def column(self, heading: str | int) -> int | None:
        for spelling, columns in self._columns.items():
            if (column := columns.get(spelling(str(heading)))) is not None:
                return column
        width = max(map(len, self.preview))
        return heading - 1 if isinstance(heading, int) and 0 < heading <= width else None

    @cached_property
    def _columns(self) -> dict[Callable[[str], str], dict[str, int]]:
        """For each way of spelling the headings, the first column that has each."""
        backwards = [*enumerate(self.headings)][::-1]
        return {spell: {spell(text): n for n, text in backwards} for spell in (str, bare)}

    def lacks(self, setting: str, heading: str | int) -> UserError:
        has = f"It has {first_few(self.headings, 12)}" if self.headings else "Give a number"
        return UserError(f"{setting}: {self.path.name} has no column {heading!r}. {has}.")


Candidate = tuple[tuple[int, ...], list[list[int]], Table]  # see `_file_columns`


def cell(row: list[str], column: int | None) -> str:
    return row[column] if column is not None and column < len(row) else ""


def is_named_as_output(path: Path) -> bool:
    return bool(re.search(r"(?i)submission|predict", path.name))


def split_meant(text: str, data: DataConfig) -> str:
    """The split that a table's name, a heading or a cell stands for."""
    return split_named(text) if "held_out" in data.as_is else any_split_named(text)


def open_table(
    path: Path, files: Files, data: DataConfig, split: str = "", folder: str = ""
) -> Table:
    """Only a file that names images in its first rows is read any further."""
    split = split or split_meant(path.stem, data)
    try:
        first_look = dialects(path, data.encoding, is_first_look=True)
        table = _best_reading(path, first_look, files, data, split, folder)
    except PastLimit as error:
        raise TooLargeToTell(str(error)) from None
    if not data.tables and data.file_column is None and _matches_by_chance(table):
        raise NamesNoImages(
            f"{path.name} has far more rows than there are images, and only its bare numbers match "
            "their names. If it does label them, set data.file_column."
        )
    if table.dialect.is_partial:
        whole = dialects(path, data.encoding, is_first_look=False)
        table = _best_reading(path, whole, files, data, split, folder)
    if table.dialect.delimiter == " " and table.file == 0:
        _mend_spaces(table)
    # Unlike the preview, these rows raise at a limit, and do not end early if they are long.
    length = sum(1 for _ in islice(table.rows(), PREVIEW_ROWS))
    table.is_cut = table.is_cut or length > len(table.preview)
    # With one column beside the names, there is nothing to choose.
    has_choice = max(map(len, (table.headings, *table.preview))) > 2
    if "first_rows" not in data.as_is and table.is_cut and has_choice:
        _look_through(table)
    return table


def _matches_by_chance(table: Table) -> bool:
    """Almost any long table has numbers that match files named 1.jpg, 2.jpg and so on."""
    has_only_numbers = all(text.isdecimal() for text in table.cells(table.file) if table.find(text))
    if not has_only_numbers or re.search(_FILE_HEADINGS[0], table.title(table.file)):
        return False
    most = ROWS_AN_IMAGE * len(table.files.paths) + SPARE_ROWS
    return any(islice(table.rows(), most, None))


def _best_reading(
    path: Path, ways: list[Dialect], files: Files, data: DataConfig, split: str, folder: str
) -> Table:
    """By the dialect and the column that name the most images."""
    tables, past_limit = list[Table](), dict[Dialect, PastLimit]()

    def first_rows(dialect: Dialect, *span: int) -> Iterator[list[str]]:
        try:
            yield from dialect.first_rows(*span)
        except PastLimit as error:  # the wrong delimiter can leave a quote open
            past_limit[dialect] = PastLimit(str(error))  # a traceback would keep the long row

    for dialect in ways:
        rows = list(first_rows(dialect, 0, PREVIEW_ROWS))
        tables.append(Table(dialect, files, data, split, folder, rows, len(rows) == PREVIEW_ROWS))
    candidates = _candidates(tables)
    if not candidates and "first_rows" not in data.as_is:  # the first files may be missing
        for table in (each for each in tables if each.is_cut):
            table.preview[10:] = first_rows(table.dialect, PREVIEW_ROWS, FIRST_ROWS, 50)
        candidates = _candidates(tables)
    if not candidates and ways[0] in past_limit:
        raise past_limit[ways[0]]
    if not candidates and data.file_column is not None:
        unaided = open_table(path, files, data.model_copy(update={"file_column": None}), split)
        if unaided.column(data.file_column) is None:
            raise unaided.lacks("data.file_column", data.file_column)
    if not candidates:
        which = "No column" if data.file_column is None else f"No cell in column {data.file_column}"
        hint = " It is not in UTF-8, so check data.encoding." * tables[0].dialect.is_legacy
        raise NamesNoImages(
            f"{which} of {path.name} names the images. It needs a file name and a label in each "
            f"row; data.labels chooses another table.{hint}"
        )
    score, hits, best = max(candidates, key=lambda candidate: candidate[0])
    if any(s == score and h != hits and t.dialect is best.dialect for s, h, t in candidates):
        raise UserError(f"Two columns of {path.name} could name the images. Set data.file_column.")
    return best


def _candidates(tables: list[Table]) -> list[Candidate]:
    candidates: list[Candidate] = []
    for is_foreign, is_list in ((False, False), (False, True), (True, False), (True, True)):
        tried = (replace(table, is_foreign=is_foreign) for table in tables)
        found = [each for table in tried for each in _file_columns(table, is_list)]
        # A later way of reading wins only with whole names, where the earlier had mere numbers.
        candidates += [each for each in found if each[0][0] or not candidates]
        if any(score[0] for score, _, _ in candidates):
            break
    return candidates


def _file_columns(table: Table, is_list: bool) -> Iterator[Candidate]:
    """For each column that names any image: how likely it is, the images, and the table so read."""
    rows, wanted = table.preview, table.data.file_column
    for column in range(min(FIRST_COLUMNS, max(map(len, rows), default=0))):
        cells = [cell(row, column) for row in rows if (len(row) == 1) == is_list]
        found = [table.find(text)[:1] for text in cells]
        if hits := {text for text, match in zip(cells, found, strict=True) if match}:
            # Row numbers match files named 1.jpg as well, so a name or a heading counts more.
            spelled_out = sum(text.lower() != stem(text) for text in hits)
            heading = " ".join(text for text in cells[:5] if text not in hits)
            headed = [bool(re.search(pattern, heading)) for pattern in _FILE_HEADINGS]
            score = (spelled_out, 2 * len(hits) >= len(cells) - 2, *headed, len(hits))
            n, headings = _header(table, column, hits)
            read = replace(table, file=column, rows_above=n, headings=headings, preview=rows[n:])
            if wanted is None or read.column(wanted) == column:
                yield score, found, read


def _header(table: Table, column: int, hits: set[str]) -> tuple[int, list[str]]:
    """How many rows precede the data, and the headings. The first files may be missing."""
    rows, named = table.preview, [table.data.file_column, *table.data.label_columns]
    words = {*LABEL_WORDS, *(bare(each) for each in named if isinstance(each, str))}
    first = next(n for n, row in enumerate(rows) if cell(row, column) in hits)
    for n in reversed(range(first)):
        if len(rows[n]) > 1 and words & set(map(bare, rows[n])):
            return n + 1, rows[n]
    looks_like_data = (n for n in range(first) if re.search(r"\d|\.\w", cell(rows[n], column)))
    above = next((n for n in looks_like_data if len(rows[n]) == len(rows[first])), first)
    header = rows[above - 1] if above else []
    is_title = bool(header and header[0] and not any(header[1:]) and any(rows[first][1:]))
    return above, [] if is_title else header


def _mend_spaces(table: Table) -> None:
    """With spaces as delimiters, a label may hold some, and the file names may have no heading."""
    widths = {len([*filter(None, row)]) for row in table.preview}
    table.headings = [*filter(None, table.headings)]
    if table.headings and widths == {len(table.headings) + 1}:
        table.headings.insert(0, "")
    elif len(table.headings) <= 2 and (widths == {2} or (len(widths) > 1 and max(widths) > 2)):
        table.dialect = table.dialect.with_two_cells()
        table.preview = [shortened(row) for _, row in islice(table.rows(), len(table.preview))]


def _look_through(table: Table) -> None:
    """Make the preview stand for the whole table, whose first rows may all be alike.

    It takes evenly spread rows, and the first row with each of a column's first few values.
    """
    even, step, firsts = list[list[str]](), 1, list[list[str]]()
    seen = defaultdict[int, set[str]](set)
    for chunk in _chunks(table):
        even += chunk[::step]
        while len(even) > 2 * PREVIEW_ROWS:
            even, step = even[::2], 2 * step
        for n, cells in enumerate(zip_longest(*chunk, fillvalue="")):
            if room := FEW_VALUES - len(seen[n]):
                new = sorted(set(cells) - seen[n])[:room]
                seen[n].update(new)
                firsts += [chunk[cells.index(text)] for text in new]
    table.preview = [*{id(row): row for row in even + firsts}.values()]


def _chunks(table: Table) -> Iterator[list[list[str]]]:
    """4,096 rows at a time, or fewer if they are wide or long."""
    chunk, size = [], 0
    for _, row in table.rows():
        length = sum(map(len, row))
        chunk.append(shortened(row) if length > LONGEST_NAME else row)
        size += length + 8 * len(row)
        if len(chunk) == 4096 or size > _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
