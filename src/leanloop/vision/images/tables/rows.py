"""The rows of a table as text, whatever its format."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import chain, islice
from pathlib import Path
from typing import Any

import chardet

from leanloop.data import storage
from leanloop.system.errors import Failure, UserError, first_line

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".xlsx", ".parquet")
PREVIEW_ROWS = 200
# Given more to choose from, a detector takes short Western tables for something else.
_DETECTED = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
Row = tuple[int, list[str]]  # the line's number, and its cells


@dataclass(frozen=True)
class Dialect:
    """One way of reading a file: with one delimiter, say, or one of its sheets."""

    path: Path
    read: Callable[[], Iterable[Row]]
    encoding: str = "utf-8"
    sheet: str = ""  # if its workbook has several
    delimiter: str = ""

    @property
    def is_legacy(self) -> bool:
        """Whether it is read in another encoding than Unicode's."""
        return not self.encoding.startswith(("utf", "ascii"))

    def rows(self) -> Iterator[Row]:
        """Those that hold anything."""
        with _explaining(self.path):
            for line, row in self.read():
                if any(cells := [cell.strip().strip("\ufeff\u200b\x1a\0") for cell in row]):
                    yield line, cells

    def with_two_cells(self) -> "Dialect":
        """The first word, and the rest of the line."""
        return replace(
            self, read=lambda: ((n, [row[0], " ".join(row[1:])]) for n, row in self.rows())
        )


def dialects(path: Path, encoding: str) -> list[Dialect]:
    suffix = path.suffix.lower()
    with _explaining(path):
        if suffix == ".xlsx":
            with _workbook(path) as book:
                names = [sheet.title for sheet in book.worksheets]
            return [
                Dialect(path, partial(_sheet, path, name), sheet=name * (len(names) > 1))
                for name in names
            ]
        if suffix == ".parquet":
            return [Dialect(path, lambda: _as_rows(_parquet(path)))]
        content = storage.read(path)
    if content.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path.name} is a workbook. Save it as .xlsx or as CSV.")
    errors = "strict"
    if encoding == "auto":
        found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_DETECTED)
        encoding, errors = (found["encoding"] or "utf-8").lower(), "replace"
    opened = partial(open_text, path, encoding, errors)
    if suffix == ".jsonl":
        return [Dialect(path, lambda: _as_rows(_json_lines(opened)), encoding)]
    # The last of these takes each line as one cell.
    return [
        Dialect(path, partial(_delimited, opened, each), encoding, delimiter=each)
        for each in ",;\t| \x1f"
    ]


def open_text(path: Path, encoding: str, errors: str) -> io.TextIOWrapper:
    return io.TextIOWrapper(storage.open_file(path), encoding, errors, newline="")


def _delimited(opened: Callable[[], Any], delimiter: str) -> Iterator[Row]:
    with opened() as file:
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        for row in reader:
            yield reader.line_num, row


def _json_lines(opened: Callable[[], Any]) -> Iterator[tuple[int, dict[str, Any]]]:
    with opened() as file:
        for line, text in enumerate(file, 1):
            if text := text.strip("\ufeff\x1a\0 \t\r\n"):
                try:
                    yield line, dict(json.loads(text))
                except (ValueError, TypeError):
                    raise ValueError(f"line {line} is not one JSON object") from None


def _parquet(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        parquet = import_module("pyarrow.parquet")
    except ImportError:
        raise UserError(f"{path.name} needs the parquet extra: pip install pyarrow") from None
    with storage.open_file(path) as opened, parquet.ParquetFile(opened) as file:
        batches = file.iter_batches(batch_size=1024)
        yield from enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1)


def _as_rows(records: Iterator[tuple[int, dict[str, Any]]]) -> Iterator[Row]:
    """The keys of the first records are the header."""
    first = list(islice(records, PREVIEW_ROWS))
    keys = list(dict.fromkeys(key for _, record in first for key in record))
    yield 0, keys
    for line, record in chain(first, records):
        yield line, [_text(record.get(key)) for key in keys]


def _sheet(path: Path, name: str) -> Iterator[Row]:
    with _workbook(path) as book:
        book[name].reset_dimensions()  # some programs record too small a size
        for line, row in enumerate(book[name].iter_rows(values_only=True), 1):
            yield line, [*map(_text, row)]


@contextmanager
def _workbook(path: Path) -> Iterator[Any]:
    load = import_module("openpyxl").load_workbook
    with storage.open_file(path) as file, closing(load(file, True, data_only=True)) as book:
        yield book


def _text(value: Any) -> str:
    if isinstance(value, list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None or value != value else str(value)


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except (Failure, MemoryError):
        raise
    except FileNotFoundError:
        raise UserError(f"data.labels: {path} does not exist. Check the path.") from None
    except UnicodeError as error:
        raise UserError(f"Cannot read {path} ({error}). Change data.encoding.") from None
    except Exception as error:  # the libraries raise almost anything on a damaged file
        raise UserError(f"Cannot read {path} ({first_line(error)}). Save it again.") from None
