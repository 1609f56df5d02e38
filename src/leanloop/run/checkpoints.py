"""A run's checkpoints: written completely or not at all, and checked when read."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from leanloop.run.progress import Progress
from leanloop.store.files import replacing
from leanloop.store.outputs import move_foreign_aside, record
from leanloop.store.saved import Damaged, read_saved
from leanloop.store.upgrade import FORMAT_VERSION, upgrade
from leanloop.system.console import first_few, log
from leanloop.system.errors import Failure, UserError, explain_system_error

Checkpoint = dict[str, Any]


def state_in(checkpoint: Checkpoint, name: str) -> Any:
    """The model is at the top level, for programs that only want the weights."""
    states = checkpoint if name == "model" else checkpoint["training"]
    if name not in states:
        raise UserError(
            f"The checkpoint has no state for {name}. Undo the change to the code, or start a new "
            "run_dir."
        )
    return states[name]


def read_checkpoint(path: Path) -> Checkpoint:
    checkpoint = read_saved(path)
    version = checkpoint.get("format_version")
    if not isinstance(version, int):
        raise Damaged(f"{path} is not a leanloop checkpoint. Plain weights go in model.weights.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this "
            "leanloop reads. Upgrade leanloop."
        )
    return upgrade(checkpoint)


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints"
        self.last, self.previous = self.folder / "last.pt", self.folder / "previous.pt"
        self.best = self.folder / "best.pt"
        self._last_is_damaged = False
        self._written: dict[Path, object] = {}  # their stamps, which spare a search of the record

    def existing(self) -> list[Path]:
        return [path for path in (self.last, self.previous, self.best) if path.exists()]

    def has_more_than_best(self) -> bool:
        return self.last.exists() or self.previous.exists()

    def latest(self) -> Checkpoint | None:
        """The newest undamaged one. None if the run has not saved yet."""
        problems = []
        for path in self.existing():
            try:
                checkpoint = read_checkpoint(path)
            except Damaged as problem:
                problems.append(str(problem))
                self._last_is_damaged |= path == self.last
                continue
            if problems:
                log.warning(
                    f"{problems[0]} Falling back to {path.name}, step {checkpoint['step']}."
                )
            return checkpoint
        if problems:
            raise UserError(f"{problems[0]} No earlier one is usable. Start a new run_dir.")
        return None

    def of_best(self, progress: Progress) -> Checkpoint:
        """The best weights, from whichever checkpoint has them undamaged."""
        step = progress.best_step
        for path in reversed(self.existing()):
            with suppress(Damaged):
                checkpoint = read_checkpoint(path)
                # Another run's may be of the same step. As texts, scores that are NaN are equal.
                scores = str(checkpoint["training"]["progress"]["best"])
                if checkpoint["step"] == step and scores == str(progress.best):
                    return checkpoint
        raise UserError(
            f"The test needs the best weights, of step {step}, but {self.best} is missing, damaged "
            f"or replaced. Put it back and resume, or run leanloop evaluate checkpoint={self.last}"
        )

    def save(self, checkpoint: Checkpoint, is_best: bool) -> None:
        # Best first: if last.pt never follows, the resumed run arrives at the same best again.
        if is_best:
            self.save_best(checkpoint)
        self._write(checkpoint, self.last, None if self._last_is_damaged else self.previous)
        self._last_is_damaged = False

    def save_best(self, checkpoint: Checkpoint) -> None:
        self._write(checkpoint, self.best, None)

    def _write(self, checkpoint: Checkpoint, path: Path, keep_old_as: Path | None) -> None:
        try:
            self.folder.mkdir(exist_ok=True)
            with replacing(path, keep_old_as) as file:
                torch.save(checkpoint, file)
                file.flush()
                if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
                    raise UserError(
                        f"A state_dict() holds {first_few(unsafe)}, which cannot be loaded safely. "
                        "Return only tensors, and Python's numbers, strings, lists and dicts."
                    )
                self._make_way(path)
                if keep_old_as and path.exists():
                    self._make_way(keep_old_as)
                    record(keep_old_as, path)
                    self._written[keep_old_as] = _stamp(path)
                record(path, Path(file.name))
            self._written[path] = _stamp(path)
        except (OSError, RuntimeError) as error:
            cause = error if isinstance(error, OSError) else error.__context__
            if not isinstance(cause, OSError):  # torch's zip writer hides the real error
                raise
            fix = explain_system_error(cause) or f"{cause.strerror}. Fix that, then resume."
            raise Failure(f"{path} was not saved. {fix}") from None

    def _make_way(self, path: Path) -> None:
        if path.exists() and _stamp(path) != self._written.get(path):
            move_foreign_aside(path)


def _stamp(path: Path) -> tuple[int, int, int]:
    about = path.stat()
    return about.st_ino, about.st_size, about.st_mtime_ns
