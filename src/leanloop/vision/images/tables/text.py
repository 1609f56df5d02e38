"""Tables in text files, delimited or JSON Lines, read a line at a time."""

import csv
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

import chardet

from leanloop.data import storage
from leanloop.vision.images.tables import limits

# Given more to choose from, a detector takes short Western tables for something else.
_DETECTED = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_BLOCK_BYTES, _EVIDENCE_BYTES = 2**16, 2**22
Records = Iterator[tuple[int, list[Any]]]  # the line's number, and its values


def detect_encoding(path: Path, most_bytes: int) -> str:
    """The detector holds all that it is given, so it gets the start and what is not ASCII."""
    with storage.open_stream(path) as file:
        evidence = bytearray(file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES))
        # UTF-16 shows in its first bytes, many of which are zero.
        is_utf16 = evidence.count(0) > len(evidence) // 10
        while not is_utf16 and len(evidence) < _EVIDENCE_BYTES and file.tell() < most_bytes:
            if not (block := file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES)):
                break
            if not block.isascii():
                evidence += b"".join(x for x in block.splitlines(True) if not x.isascii())
    found = chardet.detect(evidence, max_bytes=len(evidence) + 1, include_encodings=_DETECTED)
    return (found["encoding"] or "utf-8").lower()


@dataclass(frozen=True)
class Text:
    path: Path
    encoding: str
    errors: str

    def delimited(self, delimiter: str) -> Records:
        # csv has one limit for the whole process, and its default refuses a run-length mask.
        csv.field_size_limit(max(csv.field_size_limit(), limits.MOST_CHARACTERS))
        ended, room = 0, limits.MOST_CHARACTERS

        def lines() -> Iterator[str]:
            nonlocal room
            for text in self._lines():
                if (room := room - len(text)) < 0:  # quotes carry a row over many lines
                    raise limits.too_long(self.path, ended + 1)
                yield text

        reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True)
        for row in reader:
            ended, room = reader.line_num, limits.MOST_CHARACTERS
            yield ended, row

    def json_lines(self) -> Records:
        """The keys of the first records are the header."""
        keys: dict[str, None] = {}
        records = size = 0
        for line, text in enumerate(islice(self._lines(), limits.FIRST_LINES), 1):
            keys |= dict.fromkeys(record := _json_object(line, text))
            records, size = records + bool(record), size + len(text)
            is_enough = records >= limits.PREVIEW_ROWS or size > limits.FIRST_BYTES
            if is_enough or len(keys) > limits.MOST_COLUMNS:
                break
        yield 0, list(keys)
        for line, text in enumerate(self._lines(), 1):
            yield line, [*map(_json_object(line, text).get, keys)]

    def _lines(self) -> Iterator[str]:
        stream = storage.open_stream(self.path)
        with io.TextIOWrapper(stream, self.encoding, self.errors, newline="") as file:
            for line in count(1):
                # Without a size, a file that has no line breaks would be read whole.
                if not (text := file.readline(limits.MOST_CHARACTERS + 1)):
                    return
                if len(text) > limits.MOST_CHARACTERS:
                    raise limits.too_long(self.path, line)
                yield text


def _json_object(line: int, text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text.strip("\ufeff\x1a\0 \t\r\n") or "{}"))
    except (ValueError, TypeError):
        raise ValueError(f"line {line} is not one JSON object") from None
