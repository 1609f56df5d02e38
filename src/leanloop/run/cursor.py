"""One loader's place in its data: its own state if it has one, or else what replays its batches."""

import copy
import gc
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from torch.utils import data

from leanloop.data.dataloader import DataLoader
from leanloop.data.random_state import differing, set_states, states_of
from leanloop.data.seeding import cpu_generators
from leanloop.system.console import log
from leanloop.system.errors import UserError

LONG_REPLAY_SECONDS = 5
MOST_NOTED_DRAWS = 300  # each takes about 30 KiB
_END = object()


class Cursor:
    """It does not keep its loader alive, whose workers would then stay as well."""

    def __init__(self, loader: Any, shared: list[Any], taken: Iterable[Any]) -> None:
        """`shared` are the generators of the whole loop, and `taken` those of other cursors."""
        self._shared = shared
        self.loader: Callable[[], Any] = lambda: None
        with suppress(TypeError):  # a list has no state to follow from pass to pass
            self.loader = weakref.ref(loader)
        taken = {id(generator) for generator in (*shared, *taken)}
        self.generators = [
            each for each in cpu_generators(_unwrapped(loader)) if id(each) not in taken
        ]
        self.length = _length(loader)
        self._is_stateful = _has_state(loader)
        # Such workers are seeded only once, so what they draw depends on every earlier pass.
        self._is_persistent = getattr(loader, "persistent_workers", False) and not self._is_stateful
        # torch fixes a pass's order at its start. Any other iterable may draw at any batch.
        is_indexed = isinstance(loader, data.DataLoader) and not isinstance(
            loader.dataset, data.IterableDataset
        )
        self._may_draw = not (is_indexed or self._is_stateful)
        self._passes: list[dict[str, Any]] = []
        self._after_fetch: Any = None

    @property
    def batches(self) -> int:
        """Of the latest pass."""
        return int(self._passes[-1]["batches"])

    def start(self, loader: Iterable[Any]) -> Iterator[Any]:
        self._passes = self._passes if self._is_persistent else []
        own = states_of(self.generators)
        notes: dict[str, Any] = {"batches": 0, "draws": {}, "by_steps": []}
        self._passes.append({"shared": states_of(self._shared), "own": own, **notes})
        self._after_fetch = None
        return self._noting_draws(iter(loader))

    def advance(self) -> None:
        self._passes[-1]["batches"] += 1
        if isinstance(loader := self.loader(), DataLoader):  # the step may loop over it as well
            self._after_fetch = loader.state_dict()

    def state_dict(self, is_under_way: bool) -> dict[str, Any]:
        loader, state = self.loader(), self._after_fetch if is_under_way else None
        if state is None and self._is_stateful and loader is not None:
            state = loader.state_dict()
        return {
            "length": self.length,
            "loader": copy.deepcopy(state),
            "passes": [*self._passes],
            "own": states_of(self.generators),
        }

    def resume(self, loader: Any, state: dict[str, Any], is_under_way: bool) -> Iterator[Any]:
        """The rest of the pass that was under way. The shared generators stay as they are."""
        is_alike = state["length"] == self.length and (state["loader"] is None) != self._is_stateful
        if is_under_way and not is_alike:
            raise UserError(
                f"This run cannot resume: its loader was another kind, or had {state['length']} "
                f"batches and has {self.length} now. Undo that, or start a new run_dir."
            )
        self._passes, before = state["passes"], states_of(self._shared)
        batches: Iterator[Any] = iter(())
        if state["loader"] is not None and self._is_stateful:
            loader.load_state_dict(state["loader"])
            if is_under_way:
                batches = iter(loader)
            elif isinstance(loader, DataLoader):  # the pass may have been left with `break`
                loader.end_epoch()
        elif is_under_way or self._is_persistent:
            batches = self._noting_draws(self._replay(loader))
        set_states(self.generators, state["own"])
        set_states(self._shared, before)
        return batches

    def _noting_draws(self, batches: Iterator[Any]) -> Iterator[Any]:
        """A replay has no steps, so it needs the state that they left wherever the loader draws."""
        if not self._may_draw:
            yield from batches
            return
        draws, before = self._passes[-1]["draws"], states_of(self._shared)
        by_steps = self._passes[-1]["by_steps"]  # the generators that a step has drawn from
        for batch in batches:
            after = states_of(self._shared)
            if differing(before, after) & {*by_steps} and len(draws) < MOST_NOTED_DRAWS:
                draws[self.batches] = before
                if len(draws) == MOST_NOTED_DRAWS:
                    log.warning(
                        "The loader and the step keep drawing from one generator, so from here on "
                        "a resumed run may get its batches in another order. Give the loader "
                        "workers, or hand a DataLoader itself to run.steps()."
                    )
            yield batch
            before = states_of(self._shared)
            by_steps += differing(after, before) - {*by_steps}

    def _replay(self, loader: Any) -> Iterator[Any]:
        batches: Iterator[Any] = iter(())
        began, is_announced = time.monotonic(), False
        total = sum(each["batches"] for each in self._passes)
        for each in self._passes:
            set_states(self._shared, each["shared"])
            set_states(self.generators, each["own"])
            batches = iter(loader)
            for number in range(each["batches"]):
                if number in each["draws"]:
                    set_states(self._shared, each["draws"][number])
                if next(batches, _END) is _END:
                    raise UserError(
                        f"This run cannot resume: its loader ends after {number:,} batches, and it "
                        f"had stopped after {each['batches']:,}. Undo that, or start a new run_dir."
                    )
                if not is_announced and time.monotonic() > began + LONG_REPLAY_SECONDS:
                    is_announced = True
                    log.info(
                        f"Replaying {total:,} batches, so that the loader goes on exactly where it "
                        "stopped. leanloop.DataLoader needs no replay."
                    )
            if each is not self._passes[-1] and each["batches"] == self.length:
                next(batches, None)  # a sampler may draw once more as it ends
        return batches


def _unwrapped(loader: Any) -> Any:
    """A `zip`, an `enumerate` or a generator shows what it holds only to the garbage collector."""
    if hasattr(loader, "__dict__") or not isinstance(loader, Iterator):
        return loader
    return [each for each in gc.get_referents(loader) if not callable(each)]


def _length(loader: Any) -> int | None:
    if isinstance(loader, DataLoader) and loader.lanes:  # the workers and the ranks decide it
        return None
    with suppress(TypeError):
        return len(loader)
    return None


def _has_state(loader: Any) -> bool:
    with suppress(AttributeError):  # a wrapper may have the methods although its loader has not
        return hasattr(loader, "load_state_dict") and loader.state_dict() is not None
    return False
