"""Labels that are no class of their own: marks for "not known", and other spellings."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import starmap

from leanloop.config.schema import DataConfig, TaskKind
from leanloop.system.console import first_few
from leanloop.vision.images.found import FoundFiles, Row, in_batches
from leanloop.vision.images.labels import NOT_KNOWN, LabelReader, classes_in, count_classes
from leanloop.vision.images.notes import Notes, Reading, Tally, Unclear

_AMONG_NUMBERS = re.compile(r"(?i)-\d+(\.0)?|none|unknown|missing|\W*n\W+a")
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")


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
