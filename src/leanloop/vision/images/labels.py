"""An image's label for each kind of task: from cells of text, and to what the task trains on.

In between, a label is one string, as samples.csv shows it: a class, a JSON list of classes, a
number, or a JSON list of numbers in which null is unknown.
"""

import ast
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

from leanloop.config.schema import TaskKind
from leanloop.vision.images.walk import nfc

Values = tuple[Any, ...]  # classes, or numbers with None for an unknown one
Target = int | Values  # in an index: a class's number, the numbers of several, or measurements

_FLAGS: dict[str | float, bool] = {
    **dict.fromkeys((1, "true", "t", "yes", "y", "x"), True),
    **dict.fromkeys((0, -1, "false", "f", "no", "n", ""), False),
    # A spreadsheet saves true and false in its own language.
    **dict.fromkeys(("wahr", "vrai", "verdadero", "verdadeiro", "vero"), True),
    **dict.fromkeys(("falsch", "faux", "falso"), False),
}
NOT_KNOWN = {
    *("na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "null", "-", "--", "?", "??", "???"),
    *("#value!", "#ref!", "#name?", "#div/0!", "\\n", "\u2013", "\u2014"),
    *("tbd", "unlabeled", "unlabelled"),
}
_NO_NUMBER = {*NOT_KNOWN, "", "none"}  # none may well be a class
_WITH_THOUSANDS = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class Labelled(NamedTuple):
    path: str  # below the listing's base, with forward slashes
    label: str
    split: str  # "" where neither a folder nor a table says
    group: str = ""


File = tuple[str, str, str, str]  # a `Labelled` as a plain tuple, which is much quicker to make


@dataclass(frozen=True)
class LabelReader:
    kind: TaskKind
    separator: str | None = None
    decimal_mark: str = ""  # "" if no cell has shown which it is

    def values(self, cells: Sequence[str]) -> Values:
        """Raises `ValueError` for a cell that should be a number and is none."""
        if self.kind == "regression":
            numbers = tuple(to_number(cell, self.decimal_mark) for cell in cells)
            return numbers if any(number is not None for number in numbers) else ()
        return tuple(nfc(name) for cell in cells for name in self._names(cell) if name)

    def text(self, values: Values) -> str:
        if self.kind == "multilabel":
            return json.dumps(sorted(set(values)), ensure_ascii=False)
        return json.dumps(values) if len(values) > 1 else str(values[0])

    def _names(self, cell: str) -> Iterable[str]:
        if self.kind == "multilabel" and (listed := as_list(cell)) is not None:
            return listed
        return map(str.strip, cell.split(self.separator)) if self.separator else (cell,)


def classes_in(kind: TaskKind, label: str) -> list[str]:
    names: list[str] = json.loads(label) if kind == "multilabel" else [label]
    return [] if kind == "regression" else names


def count_classes(kind: TaskKind, labels: Sequence[str]) -> Counter[str]:
    if kind == "multilabel":
        return Counter(chain.from_iterable(json.loads(f"[{','.join(labels)}]")))
    return Counter(labels if kind == "classification" else ())


def target_of(kind: TaskKind, label: str, numbers: Mapping[str, int]) -> Target:
    if kind == "classification":
        return numbers[label]
    values = json.loads(label)
    if kind == "multilabel":
        return tuple(numbers[name] for name in values)
    values = values if isinstance(values, list) else [values]
    return tuple(math.nan if value is None else value for value in values)


def as_list(cell: str) -> list[str] | None:
    """A list as JSON or Python writes it."""
    if cell.startswith("[") and cell.endswith("]"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return [str(each).strip() for each in parse(cell)]
    return None


@lru_cache(64)  # a table of flags repeats the same few cells millions of times
def to_flag(cell: str) -> bool | None:
    try:
        return _FLAGS.get(float(cell.replace(",", ".")))
    except ValueError:
        return _FLAGS.get(cell.lower())


def to_number(cell: str, decimal_mark: str) -> float | None:
    if cell.lower() in _NO_NUMBER:
        return None
    text = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}\b)", "", cell.replace("\u2212", "-"))
    if not decimal_mark and "," in text and _EITHER_WAY.fullmatch(text):
        raise ValueError(f"{cell!r} may have a decimal comma or a thousands separator")
    mark = decimal_mark or decimal_mark_of([text]) or "."
    if _WITH_THOUSANDS[mark].fullmatch(text):
        text = text.replace("," if mark == "." else ".", "")
    with suppress(ValueError):
        if "_" not in text and math.isfinite(number := float(text.replace(",", "."))):
            return number
    raise ValueError(f"{cell!r} is not a number")


def are_numbers(cells: Iterable[str]) -> bool:
    try:
        return bool([n for cell in set(cells) if (n := to_number(cell, ".")) is not None])
    except ValueError:
        return False


def decimal_mark_of(cells: Iterable[str]) -> str:
    """By the first cell that settles it. 1,234 and 1.234 do not."""
    for cell in cells:
        marks = re.findall(r"[.,]", cell)
        if marks and not _EITHER_WAY.fullmatch(cell):
            is_repeated = marks.count(marks[-1]) > 1
            return ".,".replace(marks[-1], "") if is_repeated else str(marks[-1])
    return ""
