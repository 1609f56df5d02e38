"""What the reader says about a folder: what it assumed, what it left out, and what else it saw."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from leanloop.config.composing import TEXT_KEYS, as_override_value
from leanloop.config.schema import DataConfig, Rule
from leanloop.system.console import first_few, for_shell, log
from leanloop.system.errors import Failure, UserError


class Reading(NamedTuple):
    """One way to take a folder."""

    condition: str  # such as "If these are masks"
    settings: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.condition}, add: {for_shell(*as_typed(self.settings))}"


class Unclear(Failure, ValueError):
    """Readings that are all plausible and give different models. The present one comes last.

    It is no `UserError`, after which the reader may try another way by itself.
    """

    exit_code = UserError.exit_code

    def __init__(self, text: str, *readings: Reading) -> None:
        super().__init__(text, *readings)
        self.text, self.readings = text, [*readings]

    def __str__(self) -> str:
        return with_readings(self.text, self.readings)


@dataclass
class Notes:
    labels_from: str = ""
    split_from: list[str] = field(default_factory=list)
    grouped_by: str = ""
    warnings: list[str] = field(default_factory=list)
    suggestions: list[Reading] = field(default_factory=list)

    @property
    def origin(self) -> str:
        split = "; ".join(dict.fromkeys(self.split_from))
        return f"Labels: {self.labels_from or 'unclear'}. Split: {split or 'unclear'}."

    def suggest(self, condition: str, settings: dict[str, Any]) -> None:
        if all(settings != each.settings for each in self.suggestions):
            self.suggestions.append(Reading(condition, settings))

    def log(self) -> None:
        log.info(self.origin)
        for line in self.warnings:
            log.warning(line)


def with_readings(text: str, readings: Iterable[Reading]) -> str:
    return "\n  ".join((text, *map(str, readings)))


def as_is(data: DataConfig, rule: Rule) -> dict[str, Any]:
    """The setting that turns off one more rule."""
    return {"data.as_is": [*data.as_is, rule]}


def excluding(data: DataConfig, *globs: str) -> dict[str, Any]:
    return {"data.exclude": [*data.exclude, *globs]}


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

    def sentence(self, kind: str) -> str:
        ending = ", ..." if self.counts[kind] > 5 else "."
        return f"{self.counts[kind]:,} {kind}: {first_few(self._examples[kind])}{ending}"

    def sentences(self) -> Iterator[str]:
        return map(self.sentence, self.counts)
