"""Classes that may be something else: several labels in one, or measurements."""

import re
from collections import Counter
from collections.abc import Collection

from leanloop.config.schema import DataConfig, TaskKind
from leanloop.vision.images.labels import are_numbers, as_list, to_number
from leanloop.vision.images.notes import Reading, Unclear, as_is
from leanloop.vision.images.tables.table import LABEL_WORDS
from leanloop.vision.images.words import words_in

_SEPARATORS = "|;,+/&\u3001\uff0c\uff1b"  # the last are those of Chinese and Japanese
_WITH_UNIT = re.compile(r"-?\d+([.,]\d+)? ?([^\W\d_]{1,3}|%|°\w?)")
_OF_CLASSES = {*LABEL_WORDS, "id", "code"} - {"target", "y"}
_OF_AMOUNTS = {"age", "count", "num", "number", "n", "score", "size", "weight", "days", "years"}


def ask_about_joined_labels(
    classes: Collection[str], data: DataConfig, kind: TaskKind, are_cells: bool
) -> None:
    """For data in which each image seems to have one label."""
    if "joined_labels" in data.as_is or data.label_separator:
        return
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


def ask_about_numbers(
    classes: Collection[str], images: int, heading: str | None, data: DataConfig
) -> None:
    """`heading` is that of the labels' column, or None if they are the names of folders."""
    if "numbers" in data.as_is:
        return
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
