"""Where someone's own loop is, and bringing it back there. It draws and seeds nothing itself.

A resumed script starts at its top. The epoch's own code runs again with the random state that it
had, the passes that were over give no batches, and the one that was under way gives the rest.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import Any

from leanloop.data.dataloader import DataLoader
from leanloop.data.random_state import global_generators, set_states, states_of, storable
from leanloop.run.cursor import Cursor
from leanloop.run.states import KeptGenerator
from leanloop.run.torch_workers import PersistentLoaders
from leanloop.system.errors import UserError


class Position:
    def __init__(
        self, saved: dict[str, Any] | None, kept: Mapping[str, Any], arrive: Callable[[Any], None]
    ) -> None:
        """`arrive` is called with the loader once the script is back where it had stopped."""
        self._saved, self._kept, self._arrive = saved, kept, arrive
        self.epoch: int = saved["epoch"] if saved else 0
        self._epoch_start = self._shared_state()
        self._passes = 0  # that have begun in this epoch
        self._cursors: list[Cursor] = []  # in the order in which their loaders first came
        self._unmet: list[dict[str, Any]] = saved["cursors"] if saved else []
        self._has_epochs = self._is_in_epoch = False
        self._persistent = PersistentLoaders()
        self._marked: dict[str, Any] = {}

    @property
    def is_behind(self) -> bool:
        """Whether the script is repeating what it did before it stopped."""
        return self._saved is not None

    def epochs(self, count: int) -> Iterator[int]:
        if self._has_epochs:
            raise UserError("A run has one run.epochs(). For several stages, branch on the epoch.")
        self._has_epochs = True
        if saved := self._saved:
            self._set_shared_state(saved["epoch_start"])
            if saved["is_over"]:
                return
            if not saved["passes"] and not saved["current"]:
                self._saved = None
        while True:
            self._passes, self._epoch_start, self._is_in_epoch = 0, self._shared_state(), False
            if self.epoch >= count:
                return
            self._is_in_epoch = True
            yield self.epoch
            if self.is_behind:
                raise UserError(
                    "This run cannot resume: the epoch ended before the run.steps() in which it "
                    "had stopped. Undo the change to the code, or start a new run_dir."
                )
            self.epoch += 1

    def start_pass(self, loader: Any) -> tuple[Cursor, Iterator[Any]] | None:
        """None for a pass that was over before the run stopped."""
        saved, self._passes = self._saved, self._passes + 1
        is_over = bool(saved and (saved["is_over"] or self._passes <= saved["passes"]))
        is_under_way = bool(saved and saved["current"] and not is_over)
        cursor, earlier = self._cursor_for(loader)
        if earlier and not is_under_way:
            cursor.resume(loader, earlier, is_under_way=False)
        if is_over:
            return None
        batches = None
        if saved:
            if is_under_way:
                batches = cursor.resume(loader, saved["current"], is_under_way=True)
            self._persistent.start(saved["persistent"])
            self._arrive(loader)
            set_states(self._generators(), saved["random"])
            self._saved = None
        return cursor, cursor.start(loader) if batches is None else batches

    def mark(self, cursor: Cursor | None) -> None:
        """Take the state to save: before a batch is fetched, or with None once the loop has ended."""
        states = [each.state_dict(is_under_way=each is cursor) for each in self._cursors]
        self._marked = {
            "epoch": self.epoch,
            "epoch_start": self._epoch_start,
            "passes": self._passes - bool(cursor),
            "current": cursor and states[self._cursors.index(cursor)],
            "cursors": states + self._unmet,
            "random": states_of(self._generators()),
            "is_over": self._is_in_epoch and not cursor,  # it was left with `break`
        }

    def state_dict(self) -> Any:
        stepped = [each.loader() for each in self._cursors]
        return storable(self._marked) | {"persistent": self._persistent.state(stepped)}

    def _cursor_for(self, loader: Any) -> tuple[Cursor, dict[str, Any] | None]:
        """With its saved state, if a resumed run meets it for the first time."""
        if known := next((each for each in self._cursors if each.loader() is loader), None):
            return known, None
        self._cursors = [each for each in self._cursors if each.loader() is not None]
        taken = [generator for each in self._cursors for generator in each.generators]
        self._cursors.append(Cursor(loader, self._generators(), taken))
        return self._cursors[-1], self._unmet.pop(0) if self._unmet else None

    def _generators(self) -> list[Any]:
        own = (each.generator for each in self._kept.values() if isinstance(each, KeptGenerator))
        return global_generators(*own)

    def _shared_state(self) -> dict[str, Any]:
        """leanloop's loaders count their epochs, also those that `steps` sees only inside a `zip`."""
        return {
            "random": states_of(self._generators()),
            "loaders": [each.state_dict() for each in DataLoader.alive],
        }

    def _set_shared_state(self, state: dict[str, Any]) -> None:
        set_states(self._generators(), state["random"])
        for loader, saved in product(DataLoader.alive, state["loaders"]):
            if all(
                loader.state_dict()[key] == saved[key] for key in ("seed", "samples", "batch_size")
            ):
                loader.load_state_dict(saved)
                loader.end_epoch()
