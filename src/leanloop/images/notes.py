"""What the reader says about a folder: what it assumed, what it left out, and what else it saw."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from leanloop.composing import TEXT_KEYS, as_override_value
from leanloop.console import first_few, for_shell, log
from leanloop.errors import UserError


class Reading(NamedTuple):
    """One way to take a folder."""

    condition: str  # such as "If these are masks"
    settings: dict[str, Any]


class Question(NamedTuple):
    """Readings that are all plausible and give different models. The present one comes last."""

    text: str
    readings: list[Reading]

    def __str__(self) -> str:
        ways = (f"  {Suggestion(why, as_typed(settings))}" for why, settings in self.readings)
        return "\n".join((self.text, *ways))


class Suggestion(NamedTuple):
    message: str
    overrides: list[str]

    def __str__(self) -> str:
        return f"{self.message}, add: {for_shell(*self.overrides)}"


@dataclass
class Notes:
    labels_from: str = ""
    split_from: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    suggestions: list[Suggestion] = field(default_factory=list)
    agreeing: list[Path] = field(default_factory=list)  # tables that say what the folders say

    @property
    def origin(self) -> str:
        split = "; ".join(dict.fromkeys(self.split_from))
        return f"Labels: {self.labels_from or 'unclear'}. Split: {split or 'unclear'}."

    def suggest(self, message: str, settings: dict[str, Any]) -> None:
        """`message` ends with a condition, such as "If these are masks"."""
        overrides = as_typed(settings)
        if all(overrides != each.overrides for each in self.suggestions):
            self.suggestions.append(Suggestion(message, overrides))

    def log(self) -> None:
        log.info(self.origin)
        for line in (*self.warnings, *self.suggestions):
            log.warning(str(line))

    @contextmanager
    def beside_refusals(self) -> Iterator[None]:
        """A refusal in this block also says what was left out, and what could be tried."""
        try:
            yield
        except UserError as refusal:
            lines = map(str, (refusal, *self.warnings, *self.suggestions))
            raise UserError("\n".join(lines)) from None


def as_typed(settings: dict[str, Any]) -> list[str]:
    def typed(key: str, value: Any) -> str:
        text = value if key in TEXT_KEYS else as_override_value(value)
        # Double quotes need no escaping inside the shell's single ones.
        return text if key in TEXT_KEYS or "\\" in text or '"' in text else text.replace("'", '"')

    return [f"{key}={typed(key, value)}" for key, value in settings.items()]


class Tally:
    """A count and a few examples of each kind of problem."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = {}

    def add(self, kind: str, example: str) -> None:
        self.counts[kind] += 1
        if self.counts[kind] <= 5:
            self._examples.setdefault(kind, []).append(example)

    def sentences(self) -> Iterator[str]:
        for kind, count in self.counts.items():
            ending = ", ..." if count > 5 else "."
            yield f"{count:,} {kind}: {first_few(self._examples[kind])}{ending}"
