"""Reading a folder for a command: a result, or a refusal with overrides that have been tried."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from leanloop.config.schema import DataConfig, TaskKind
from leanloop.system.addresses import as_path
from leanloop.system.errors import UserError
from leanloop.system.nested import with_texts
from leanloop.vision.images.index import FileCounts, Listing, count_files, list_files
from leanloop.vision.images.mounting import root_of
from leanloop.vision.images.notes import Notes, Reading, Unclear, with_readings
from leanloop.vision.images.questions.paths import suggest_labels_in_names
from leanloop.vision.images.questions.pixels import ask_about_pixels

T = TypeVar("T")
MOST_OFFERED = 6
MOST_QUESTIONS = 4  # that a suggestion may still lead to


def read_for_training(data: DataConfig, kind: TaskKind, notes: Notes) -> tuple[Listing, FileCounts]:
    listing = list_files(data, kind, notes)
    counted = count_files(listing)
    ask_about_pixels(listing.base, listing.files.column("paths"), data)
    return listing, counted


@dataclass
class Reader(Generic[T]):
    read: Callable[[DataConfig, TaskKind, Notes], T]
    data: DataConfig
    kind: TaskKind
    may_change_task: bool = True

    def __call__(self, notes: Notes) -> T:
        """After a refusal, `notes.suggestions` holds those that work."""
        try:
            return self.read(self.data, self.kind, notes)
        except Unclear as unclear:
            notes.suggestions, lines = unclear.readings, [unclear.text]
        except UserError as refusal:
            lines = [str(refusal), *notes.warnings]
            with suppress(UserError):
                if not self.data.label_pattern:
                    suggest_labels_in_names(root_of(self.data), notes)
        notes.suggestions = self.tried(notes.suggestions, lines[0])
        raise UserError(with_readings("\n".join(lines), notes.suggestions))

    def tried(self, readings: list[Reading], *asked: str) -> list[Reading]:
        return [each for each in readings if self._works(each, asked)][:MOST_OFFERED]

    def _works(self, reading: Reading, asked: tuple[str, ...]) -> bool:
        """Whether it leads to a result, perhaps after answers to other questions than `asked`."""
        other = self.following(reading)
        if other == self or not (self.may_change_task or other.kind == self.kind):
            return False
        try:
            other.read(other.data, other.kind, Notes())
        except Unclear as unclear:
            if unclear.text in asked or len(asked) > MOST_QUESTIONS:
                return False
            return any(other._works(x, (*asked, unclear.text)) for x in reversed(unclear.readings))
        except UserError:
            return False
        return True

    def following(self, reading: Reading) -> "Reader[T]":
        changes = {key.removeprefix("data."): value for key, value in reading.settings.items()}
        kind = changes.pop("task", self.kind)
        if changes.get("labels"):
            root = as_path(self.data.root or "")
            changes["labels"] = with_texts(changes["labels"], lambda name: str(root / name))
        return Reader(self.read, self.data.model_copy(update=changes), kind, self.may_change_task)
