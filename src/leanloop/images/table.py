"""Labels from a table, as spreadsheets and people write them."""

import codecs
import csv
import os
import re
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from leanloop.console import first_few, progress_bar
from leanloop.errors import UserError
from leanloop.images.layout import Labelled, split_named
from leanloop.images.walk import IMAGE_SUFFIXES, images_under, nfc

# Header words, without case or punctuation. Earlier ones win.
_LABEL_WORDS = (
    *("label", "labels", "labelname", "classname", "class", "category", "species", "breed"),
    *("diagnosis", "target", "classid", "labelid", "categoryid", "y"),
)
_SPLIT_WORDS = ("split", "set", "subset", "partition")
_FILE_HEADINGS = (r"(?i)file|im(age|g)|path|\bname", r"(?i)id\b")
_UNLISTED, _CONFLICT = -1, -2
_PREVIEW_ROWS = 200


def read_table(table: Path, base: Path, warnings: list[str]) -> Iterator[Labelled]:
    """The images under `base` that the table labels, in sorted order."""
    files = _Files(base)
    columns = _find_columns(table, files)
    # One integer for each file costs 4 MB for a million files, far less than a dict of rows.
    meanings: dict[tuple[str, str], int] = {}
    assigned = array("i", [_UNLISTED]) * len(files.paths)
    problems = _Problems()
    rows = islice(_rows(table, columns.delimiter), columns.rows_above, None)
    for line, row in progress_bar("Reading labels", rows, unit=" rows"):
        name, label, said = (_cell(row, n) for n in (columns.file, columns.label, columns.split))
        split = split_named(said) or ""
        if said and not split:
            raise UserError(
                f"{table.name}, line {line}: {said!r} is not train, val or test. "
                "Change it, or rename that column."
            )
        matches = files.find(name, split or split_named(table.stem))
        if not matches:
            problems.add("rows name no image and are left out", name or f"line {line}")
        elif len(matches) > 1:
            paths = first_few([files.paths[n] for n in matches])
            raise UserError(f"{table.name}, line {line}: {name} could be {paths}. Give its path.")
        elif label:
            meaning = meanings.setdefault((nfc(label), split), len(meanings))
            agrees = assigned[matches[0]] in (_UNLISTED, meaning)
            assigned[matches[0]] = meaning if agrees else _CONFLICT

    labels = list(meanings)
    split_folders: dict[str, str] = {}
    for path, meaning in zip(files.paths, assigned, strict=True):
        if meaning == _UNLISTED:
            problems.add("images have no label and are left out", path)
        elif meaning == _CONFLICT:
            problems.add("images have conflicting rows and are left out", path)
        else:
            label, split = labels[meaning]
            if not split and (folder := next(filter(split_named, path.split("/")[:-1]), None)):
                split = split_folders[folder] = split_named(folder) or ""
            yield Labelled(path, label, split)
    if split_folders:
        warnings.append(f"These folders give the splits: {first_few(sorted(split_folders))}.")
    warnings += [f"{table.name}: {sentence}" for sentence in problems.sentences()]


class _Files:
    """The images under a folder, found by path, by name, or by name without its extension."""

    def __init__(self, base: Path) -> None:
        self.paths = sorted(progress_bar("Listing", images_under(base), unit=" files"), key=nfc)
        self.paths.sort(key=_stem)

    def find(self, name: str, split: str | None = None) -> list[int]:
        """The best matches. Of equally good ones, those in a folder named for `split`."""
        name = nfc(name.replace("\\", "/"))
        for stem in (_stem(name), _stem(name + ".jpg")):
            start = bisect_left(self.paths, stem, key=_stem)
            stop = bisect_right(self.paths, stem, start, key=_stem)
            # Thousands of folders may each hold a 1.jpg, so try the exact path before ranking them.
            exact = bisect_left(self.paths, name, start, stop, key=nfc)
            if exact < stop and nfc(self.paths[exact]) == name:
                return [exact]
            if scores := {n: _closeness(self.paths[n], name, split) for n in range(start, stop)}:
                best = max(scores.values())
                return [n for n, score in scores.items() if score == best and best[0]]
        return []


def _closeness(path: str, name: str, split: str | None) -> tuple[int, ...]:
    """Ranks files that share a stem. The first number is 0 if the folders contradict."""
    *folders, file = nfc(path).split("/")
    *named_folders, named_file = [part for part in name.split("/") if part != "."] or [""]
    agree = [a == b for a, b in zip(folders[::-1], named_folders[::-1], strict=False)]
    in_split = split is not None and split in map(split_named, folders)
    exact = (file == named_file, os.path.splitext(file)[0] == named_file)
    return all(agree), sum(agree), *exact, in_split, folders == named_folders


def _stem(path: str) -> str:
    """Without folders, extension, case or the leading zeros that a spreadsheet drops."""
    name = nfc(path[path.rfind("/") + 1 :]).lower()
    if name.endswith(IMAGE_SUFFIXES):
        name = name[: name.rfind(".")]
    return (name.lstrip("0") or "0") if name.isdecimal() else name


@dataclass
class _Columns:
    delimiter: str
    rows_above: int
    file: int
    label: int
    split: int | None


def _find_columns(table: Path, files: _Files) -> _Columns:
    delimiter, column, rows = _find_file_column(table, files)
    first = next(n for n, row in enumerate(rows) if files.find(_cell(row, column)))
    above, header = _header(rows, first, column)
    others = [n for n in range(max(map(len, rows))) if n != column]
    values = {n: {_cell(row, n) for row in rows[above:]} - {""} for n in others}
    filled = [n for n in others if values[n]]

    # A heading such as "split" settles it, so that an unknown value there is refused.
    split = _column_named(header, _SPLIT_WORDS, others)
    if split is None and len(filled) > 1:
        unnamed = (n for n in filled if _cell(header, n) not in _LABEL_WORDS)
        split = next((n for n in unnamed if all(map(split_named, values[n]))), None)
    candidates = [n for n in filled if n != split]
    label = _column_named(header, _LABEL_WORDS, [n for n in others if n != split])
    if label is None and len(candidates) != 1:
        raise UserError(f"Which column of {table.name} holds the labels? Head it 'label'.")
    return _Columns(delimiter, above, column, candidates[0] if label is None else label, split)


def _find_file_column(table: Path, files: _Files) -> tuple[str, int, list[list[str]]]:
    """The delimiter and the column that name the most files, and the first rows read that way."""
    candidates = []
    for delimiter in ",;\t| ":
        rows = [row for _, row in islice(_rows(table, delimiter), _PREVIEW_ROWS)]
        for column in range(min(50, max(map(len, rows), default=0))):
            cells = [_cell(row, column) for row in rows if len(row) > 1]
            found = [files.find(cell)[:1] if cell else [] for cell in cells]
            if hits := {cell for cell, match in zip(cells, found, strict=True) if match}:
                # Row numbers match files named 1.jpg as well, so a name or a heading counts more.
                spelled_out = sum(cell.lower() != _stem(cell) for cell in hits)
                heading = " ".join(cell for cell in cells[:5] if cell not in hits)
                headed = [bool(re.search(pattern, heading)) for pattern in _FILE_HEADINGS]
                score = (spelled_out, 2 * len(hits) >= len(cells) - 2, *headed, len(hits))
                candidates.append((score, found, (delimiter, column, rows)))
    if not candidates:
        raise UserError(
            f"No column of {table.name} names the images beside a label. It needs a file name and "
            "a label in each row; data.labels chooses another table."
        )
    score, found, best = max(candidates, key=lambda candidate: candidate[0])
    if any(s == score and f != found and other[0] == best[0] for s, f, other in candidates):
        raise UserError(f"Two columns of {table.name} could name the images. Head one 'file'.")
    return best


def _header(rows: list[list[str]], first: int, column: int) -> tuple[int, list[str]]:
    """How many rows precede the data, and the header's words. The first files may be missing."""
    words = [[re.sub(r"[\W_]", "", cell.lower()) for cell in row] for row in rows[:first]]
    for n in reversed(range(first)):
        if len(words[n]) > 1 and set(words[n]) & set(_LABEL_WORDS):
            return n + 1, words[n]
    looks_like_data = (n for n in range(first) if re.search(r"\d|\.\w", _cell(rows[n], column)))
    above = next((n for n in looks_like_data if len(rows[n]) == len(rows[first])), first)
    return above, words[above - 1] if above else []


def _column_named(header: list[str], words: Sequence[str], among: list[int]) -> int | None:
    return next((n for word in words for n in among if _cell(header, n) == word), None)


def _cell(row: list[str], column: int | None) -> str:
    return row[column] if column is not None and column < len(row) else ""


def _rows(table: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, with their line numbers."""
    try:
        with table.open(newline="", encoding=_encoding(table), errors="replace") as file:
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
            for row in reader:
                if any(cells := [cell.strip().strip("\ufeff\u200b\x1a\0") for cell in row]):
                    yield reader.line_num, cells
    except (OSError, csv.Error) as error:
        raise UserError(f"Cannot read the table {table} ({error}). Save it as CSV.") from None


def _encoding(table: Path) -> str:
    with table.open("rb") as file:
        head = file.read(4)
        if head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
            raise UserError(f"{table.name} is a workbook. Save it as CSV.")
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        if b"\0" in head[:2]:
            return "utf-16-le" if head[0] else "utf-16-be"
        file.seek(0)
        try:
            for _ in codecs.iterdecode(iter(lambda: file.read(2**16), b""), "utf-8"):
                pass
        except UnicodeDecodeError:
            return "cp1252"
    return "utf-8-sig"


class _Problems:
    """A count and a few examples of each kind."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = {}

    def add(self, kind: str, example: str) -> None:
        self._counts[kind] += 1
        if self._counts[kind] <= 5:
            self._examples.setdefault(kind, []).append(example)

    def sentences(self) -> Iterator[str]:
        for kind, count in self._counts.items():
            ending = ", ..." if count > 5 else "."
            yield f"{count:,} {kind}: {first_few(self._examples[kind])}{ending}"
