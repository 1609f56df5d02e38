"""The rows of a table as text, whatever its format. No format is ever held whole."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from leanloop.data import storage
from leanloop.memory.sizes import format_size
from leanloop.system.errors import Failure, UserError, first_line, raise_if_out_of_memory
from leanloop.vision.images.tables import limits
from leanloop.vision.images.tables.parquet import parquet_records
from leanloop.vision.images.tables.text import Records, Text, detect_encoding
from leanloop.vision.images.tables.workbook import sheet_records, sheets

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".xlsx", ".parquet")
Row = tuple[int, list[str]]  # the line's number, and its cells


@dataclass(frozen=True)
class Dialect:
    """One way of reading a file: with one delimiter, say, or one of its sheets."""

    path: Path
    read: Callable[[], Iterable[Row]]
    encoding: str = "utf-8"
    sheet: str = ""  # if its workbook has several
    delimiter: str = ""
    is_partial: bool = False  # whether it is good only for a first look

    @property
    def is_legacy(self) -> bool:
        """Whether it is read in another encoding than Unicode's."""
        return not self.encoding.startswith(("utf", "ascii"))

    def rows(self) -> Iterator[Row]:
        """Those that hold anything."""
        with _explaining(self.path):
            for line, row in self.read():
                if len(row) > limits.MOST_COLUMNS and any(row[limits.MOST_COLUMNS :]):
                    raise limits.too_wide(self.path)
                if line > limits.MOST_ROWS:
                    raise limits.too_many_rows(self.path)
                if any(cells := _stripped(row)):
                    yield line, cells

    def first_rows(self, start: int, stop: int, step: int = 1) -> Iterator[list[str]]:
        """A slice of `rows` for a preview. It ends early where the file's start does."""
        room, number = limits.FIRST_BYTES, 0
        with _explaining(self.path):
            for _, row in islice(self.read(), limits.FIRST_LINES):
                room -= len(row) + len(text := "".join(row))
                if _stripped([text])[0]:
                    if number >= start and (number - start) % step == 0:
                        # Too wide a row may still name an image, which makes the file a table.
                        is_too_wide = len(row) > limits.MOST_COLUMNS
                        yield shortened(
                            _stripped(row[: limits.FIRST_COLUMNS] if is_too_wide else row)
                        )
                    number += 1
                if room < 0 or number >= stop:
                    return

    def with_two_cells(self) -> "Dialect":
        """The first word, and the rest of the line."""
        return replace(self, read=lambda: ((n, _in_two(row)) for n, row in self.read()))


def shortened(row: list[str]) -> list[str]:
    """For a row that is kept, since a few hundred masks would fill the memory."""
    return [text[: limits.LONGEST_NAME + 1] for text in row]


def dialects(path: Path, encoding: str, is_first_look: bool) -> list[Dialect]:
    """A first look is quick whatever the file's size, and shows whether it names images."""
    suffix = path.suffix.lower()
    with _explaining(path):
        size = storage.status(path).size
        if size > limits.MOST_BYTES and not is_first_look:
            raise limits.past_limit(path, f"it is over {format_size(limits.MOST_BYTES)}")
        if suffix == ".xlsx":
            parts = sheets(path)
            return [
                Dialect(
                    path, _as_text(path, sheet_records, path, part), sheet=name * (len(parts) > 1)
                )
                for name, part in parts.items()
            ]
        if suffix == ".parquet":
            read = _as_text(path, parquet_records, path, is_first_look)
            return [Dialect(path, read, is_partial=is_first_look)]
        if storage.read(path, 0, min(size, 4)) in (b"PK\3\4", b"\xd0\xcf\x11\xe0"):
            raise UserError(f"{path.name} is a workbook. Save it as .xlsx or as CSV.")
        text = Text(path, encoding, "strict")
        if encoding == "auto":
            most_bytes = limits.FIRST_BYTES if is_first_look else size
            text = Text(path, detect_encoding(path, most_bytes), "replace")
    is_partial = is_first_look and size > limits.FIRST_BYTES
    dialect = partial(Dialect, path, encoding=text.encoding, is_partial=is_partial)
    if suffix == ".jsonl":
        return [dialect(_as_text(path, text.json_lines))]
    # The last of these takes each line as one cell.
    return [dialect(partial(text.delimited, each), delimiter=each) for each in ",;\t| \x1f"]


def _as_text(
    path: Path, records: Callable[..., Records], *arguments: Any
) -> Callable[[], Iterator[Row]]:
    def read() -> Iterator[Row]:
        for line, values in records(*arguments):
            if sum(map(len, row := [*map(_text, values)])) > limits.MOST_CHARACTERS:
                raise limits.too_long(path, line)
            yield line, row

    return read


def _text(value: Any) -> str:
    if isinstance(value, list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None or value != value else str(value)


def _stripped(row: list[str]) -> list[str]:
    return [text.strip().strip("\ufeff\u200b\x1a\0") for text in row]


def _in_two(row: list[str]) -> list[str]:
    first, *rest = _stripped(row) or [""]
    return [first, " ".join(rest)]


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except Failure:
        raise
    except FileNotFoundError:
        raise UserError(f"data.labels: {path} does not exist. Check the path.") from None
    except UnicodeError as error:
        raise UserError(f"Cannot read {path} ({error}). Change data.encoding.") from None
    except Exception as error:  # the libraries raise almost anything on a damaged file
        raise_if_out_of_memory(error)
        raise UserError(f"Cannot read {path} ({first_line(error)}). Save it again.") from None
