"""Labels that may be no class: marks for "not known", other spellings, lists and measurements."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import starmap

from leanloop.config.schema import DataConfig, TaskKind
from leanloop.system.console import first_few
from leanloop.vision.images.found import FoundFiles, Row, in_batches
from leanloop.vision.images.labels import (
    NOT_KNOWN,
    LabelReader,
    are_numbers,
    as_list,
    classes_in,
    count_classes,
    to_number,
)
from leanloop.vision.images.notes import Notes, Reading, Tally, Unclear, as_is
from leanloop.vision.images.words import LABEL_WORDS, words_in

_AMONG_NUMBERS = re.compile(r"(?i)-\d+(\.0)?|none|unknown|missing|\W*n\W+a")
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_SEPARATORS = "|;,+/&\u3001\uff0c\uff1b"  # the last are those of Chinese and Japanese
_WITH_UNIT = re.compile(r"-?\d+([.,]\d+)? ?([^\W\d_]{1,3}|%|°\w?)")
_OF_CLASSES = {*LABEL_WORDS, "id", "code"} - {"target", "y"}
_OF_AMOUNTS = {"age", "count", "num", "number", "n", "score", "size", "weight", "days", "years"}


def with_clean_labels(
    files: FoundFiles, data: DataConfig, kind: TaskKind, notes: Notes, are_cells: bool
) -> FoundFiles:
    counts = Counter[str]()
    for batch in files.batches if kind != "regression" else ():
        counts += count_classes(kind, batch.labels)
    unknown = _unknown(counts, data, are_cells)
    renaming = _renaming({k: n for k, n in counts.items() if k not in unknown}, data)
    if renaming:
        changes = first_few([*starmap("{!r} as {!r}".format, renaming.items())])
        notes.warnings.append(f"Other spellings are read as one class: {changes}.")
    if not (unknown or renaming):
        return files
    problems, reader = Tally(), LabelReader(kind)

    def cleaned() -> Iterator[Row]:
        for path, label, split, group, size in files:
            names = classes_in(kind, label)
            if marks := unknown.intersection(names):
                problems.add(f"images are labelled {min(marks)!r} and are left out", path)
            else:
                label = reader.text(tuple(renaming.get(name, name) for name in names))
                yield path, label, split, group, size

    clean = FoundFiles(in_batches(cleaned()))
    notes.warnings += problems.sentences()
    return clean


def _unknown(names: Iterable[str], data: DataConfig, are_cells: bool) -> set[str]:
    """Someone who makes a folder called null may well mean a class."""
    unknown = set(map(str, data.na_values or ())).intersection(names)
    if "unknown_labels" in data.as_is:
        return unknown
    marks = {name for name in names if name.lower() in NOT_KNOWN}
    others = set(names) - marks
    doubtful = {m for m in marks if not are_cells or any(_are_alike(m, name) for name in others)}
    counting = {name for name in others if re.fullmatch(r"\d+(\.0)?", name)}
    if len(counting) > 1 and len(odd := others - counting) == 1:
        doubtful |= {name for name in odd if _AMONG_NUMBERS.fullmatch(name) and are_cells}
    if doubtful and data.na_values is None:
        raise Unclear(
            f"Some images are labelled {min(doubtful)!r}.",
            Reading("If that means not known", {"data.na_values": sorted(doubtful)}),
            Reading("If it is a class", {"data.na_values": []}),
        )
    return unknown | marks - doubtful


def _are_alike(mark: str, name: str) -> bool:
    """NA may be a class beside EU, and - beside +."""
    is_same_sort = mark.isalpha() == name.isalpha() and not name.isdecimal()
    return len(mark) == len(name) <= 2 and is_same_sort


def _renaming(counts: dict[str, int], data: DataConfig) -> dict[str, str]:
    names = {name: name if "spelling" in data.as_is else _visible(name) for name in counts}
    spellings = defaultdict[str, Counter[str]](Counter)
    for name, count in counts.items():
        spellings[_loosely(name)][names[name]] += count
    if data.merge_lookalikes:
        names = {name: spellings[_loosely(name)].most_common(1)[0][0] for name in counts}
    elif data.merge_lookalikes is None:
        for key, alike in spellings.items():
            if len(alike) > 1 and len(key) > 1:  # a and A are two classes of letters
                raise Unclear(
                    f"These classes are spelled almost alike: {first_few([*map(repr, alike)])}.",
                    Reading("If they are one class", {"data.merge_lookalikes": True}),
                    Reading("If they differ", {"data.merge_lookalikes": False}),
                )
    return {old: new for old, new in names.items() if old != new}


def _visible(name: str) -> str:
    """Text that is pasted from a page brings no-break spaces, and characters without width."""
    return " ".join(_INVISIBLE.sub("", name).split()) or name


def _loosely(name: str) -> str:
    """The same for "Red fox" and "red_fox.", or for "1" and "1.0"."""
    if "_" not in name:
        with suppress(ValueError):
            return str(float(name)) if len(name) < 16 else name  # a float has no more digits
    text = unicodedata.normalize("NFKC", _visible(name)).casefold()
    return text.replace("_", " ").strip(" .") or name


def ask_about_single_labels(
    counts: Counter[str], data: DataConfig, kind: TaskKind, headings: list[str]
) -> None:
    """For data in which each image seems to have one label. `headings` are those of a table."""
    if "joined_labels" not in data.as_is and not data.label_separator:
        _ask_about_joined(counts, data, kind, are_cells=bool(headings))
    if kind == "classification" and "numbers" not in data.as_is:
        _ask_about_numbers(counts, next(iter(headings), "" if data.label_pattern else None), data)


def _ask_about_joined(
    classes: Collection[str], data: DataConfig, kind: TaskKind, are_cells: bool
) -> None:
    task = {"task": "multilabel"} if kind == "classification" else {}
    one_class = Reading("If it is one class", as_is(data, "joined_labels"))
    if task and (listed := next((name for name in classes if as_list(name) is not None), None)):
        several = Reading("If it is a list of labels", task)
        raise Unclear(f"{listed!r} would be one class.", several, one_class)
    spaces = [" and ", " "] * are_cells  # in a folder's name, a space is only a space
    for separator in spaces if are_numbers(classes) else [*_SEPARATORS, *spaces]:
        if example := _joined_by(separator, classes, kind):
            several = Reading("If it is several labels", task | {"data.label_separator": separator})
            raise Unclear(f"{example!r} would be one class.", several, one_class)


def _joined_by(separator: str, classes: Collection[str], kind: TaskKind) -> str | None:
    """A name such as "T-shirt/top" or "red fox" holds a separator too, so its parts must recur."""
    parts = {name: [*filter(None, map(str.strip, name.split(separator)))] for name in classes}
    joined = sorted(name for name in classes if len(parts[name]) > 1)
    if not joined or separator in "|;":
        return min(joined, default=None)
    uses = Counter(part for each in parts.values() for part in each)
    # Many mixtures of a few words, some longer than others, are no names.
    lengths = {*map(len, parts.values())}
    are_mixtures = len(uses) < len(classes) and len(lengths) > 1 and max(lengths) > 2
    for name in joined:
        alone = [part in classes for part in parts[name]]
        recurring = all(uses[part] > 1 for part in parts[name])
        if all(alone) or (any(alone) and separator != " "):
            return name
        if recurring and (are_mixtures or kind == "multilabel" or separator != " "):
            return name
    return None


def _ask_about_numbers(classes: Counter[str], heading: str | None, data: DataConfig) -> None:
    """`heading` is that of the labels' column, or None if they are the names of folders."""
    images = classes.total()
    as_classes = Reading("If they are classes", as_is(data, "numbers"))
    are_mostly_unique = heading is not None and len(classes) > max(5, images / 2)
    if not are_numbers(classes):
        if heading is not None and len(classes) > 10 and all(map(_WITH_UNIT.fullmatch, classes)):
            text = f"Each of {len(classes):,} amounts, such as {min(classes)!r}, would be a class."
            raise Unclear(f"{text} For task=regression, remove their unit.", as_classes)
        if are_mostly_unique and len(classes) > 0.9 * images > 10:
            text = f"The {images:,} images have {len(classes):,} different labels, such as "
            raise Unclear(f"{text}{min(classes)!r}. Check data.label_column.", as_classes)
        return
    numbers = {to_number(name, ".") or 0 for name in classes}
    words = set(words_in(heading or ""))
    if heading is None or len(numbers) <= 5:
        are_codes = True
    elif numbers in (set(range(len(numbers))), set(range(1, len(numbers) + 1))):
        are_codes = bool(words & _OF_CLASSES or not words & _OF_AMOUNTS)
    else:
        named = _OF_CLASSES - {"label", "labels"} if len(numbers) > 10 else _OF_CLASSES
        are_codes = bool(words & named) and not are_mostly_unique
    if not are_codes or any(number % 1 for number in numbers):
        raise Unclear(
            f"Each of {len(classes):,} numbers, from {min(numbers):g} to {max(numbers):g}, would "
            "be a class.",
            Reading("If they are measurements", {"task": "regression"}),
            as_classes,
        )
