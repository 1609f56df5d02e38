"""A stream's batches from several workers and ranks, none of which repeats another's samples.

A lane is one worker's copy of the stream. The lanes take turns, as in torch's DataLoader.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count, repeat
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info
from torch.utils.data._utils import worker as torch_worker

from leanloop.data.batch import Batch
from leanloop.data.fetching import Fetcher, unwrapped
from leanloop.data.renewal import RenewablePool
from leanloop.data.streams.passes import Seeds, StreamPass, start_of
from leanloop.data.streams.ranks import Ranks
from leanloop.system.console import log
from leanloop.system.errors import UserError


class Division(NamedTuple):
    lanes: int  # 1 unless the stream divides itself among the workers
    starts_alike: bool
    stride: int  # the number of ranks, if each would read the same samples; else 1
    ranks: int


class Bookmark(NamedTuple):
    taken: int = 0
    state: Any = None
    has_ended: bool = False


class Order(NamedTuple):
    """What each worker needs for a pass."""

    seed: int
    epoch: int
    rank: int
    division: Division
    bookmarks: tuple[Bookmark, ...]


@dataclass
class StreamFetcher(Fetcher):
    """Its requests are "probe", "wait", an `Order` for the first batch, and "next"."""

    batch_size: int = 1
    drop_last: bool = False
    _asked: set[str] = field(default_factory=set)  # of torch's WorkerInfo, by the user's code

    def start_worker(self, number: int) -> None:
        real = get_worker_info()
        object.__setattr__(real, "dataset", self.dataset)
        torch_worker._worker_info = _Noting(real, self._asked)  # type: ignore[assignment]
        self._lane = number
        if self.worker_init_fn:
            self.worker_init_fn(number)

    def load(self, request: Any) -> Any:
        if request == "probe":
            return start_of(self.dataset), self._asked.copy()
        if request == "wait":
            return None
        if isinstance(request, Order):
            self._begin(request)
        return self._next() if self._pass else None

    def _begin(self, order: Order) -> None:
        lane, division = getattr(self, "_lane", 0), order.division
        self._pass: StreamPass | None = None
        if lane < division.lanes and not (mark := order.bookmarks[lane]).has_ended:
            reader = lane + division.lanes * (order.rank if division.stride == 1 else 0)
            seeds = Seeds(order.seed, order.epoch, reader, division.starts_alike)
            self._own = slice(order.rank % division.stride, None, division.stride)
            self._count = self.batch_size * division.stride
            self._pass = StreamPass(self.dataset, seeds, mark.taken, mark.state)
            self._pass.skip_to(mark.taken, self._count)

    def _next(self) -> tuple[Bookmark, list[Any]]:
        assert self._pass
        samples = self._pass.take(self._count)[self._own]
        if len(samples) < (self.batch_size if self.drop_last else 1):
            self._pass = None
            return Bookmark(has_ended=True), []
        mark = Bookmark(self._pass.taken, self._pass.state())
        with self.seeded(self._pass.seed_for_collating() + self._own.start, self._pass.taken):
            return mark, [self.collate(samples if self.is_batched else samples[0])]


class _Noting:
    def __init__(self, info: Any, asked: set[str]) -> None:
        self._info, self._asked = info, asked

    def __getattr__(self, name: str) -> Any:
        self._asked.add(name)
        return getattr(self._info, name)


class Lanes:
    """Where a loader is in its stream."""

    def __init__(self, workers: int, ranks: Ranks) -> None:
        self._workers, self._ranks = max(1, workers), ranks
        self._division: Division | None = None
        self._bookmarks: list[Bookmark] = []
        self._turn = 0
        self._has_warned = False

    @property
    def has_ranks(self) -> bool:
        return self._ranks.size > 1

    def state_dict(self) -> dict[str, Any]:
        bookmarks = [list(each) for each in self._bookmarks]
        division = self._division and list(self._division)
        return {"division": division, "bookmarks": bookmarks, "turn": self._turn}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._bookmarks = [Bookmark(*each) for each in state["bookmarks"]]
        self._division = Division(*state["division"]) if self._bookmarks else None
        self._turn = state["turn"]

    def start_over(self) -> None:
        self._bookmarks, self._turn = [], 0

    def batches(self, pool: RenewablePool, seed: int, epoch: int) -> Iterator[Batch]:
        """The rest of a pass. It ends for all ranks as soon as it does for one."""
        self._division = division = self._checked(self._divide(pool))
        self._bookmarks = self._bookmarks or [Bookmark()] * division.lanes
        seed = self._ranks.gather(seed)[0]  # ranks that read one stream must shuffle it alike
        own = self._own_batches(
            pool, lambda marks: Order(seed, epoch, self._ranks.rank, division, marks)
        )
        while True:
            lane, mark, batch = next(own, (0, Bookmark(), None))
            if not self._ranks.all(batch is not None):
                break
            assert batch is not None
            self._bookmarks[lane], self._turn = mark, (lane + 1) % division.lanes
            yield batch
        if batch is not None and division.stride == 1 and not self._has_warned:
            self._has_warned = True
            log.info(
                f"Another rank's stream has ended, so rank {self._ranks.rank} leaves the rest of its own."
            )

    def _own_batches(
        self, pool: RenewablePool, order: Callable[[tuple[Bookmark, ...]], Order]
    ) -> Iterator[tuple[int, Bookmark, Batch]]:
        """Requests go to the workers in turn, so those before the lane that is due get a "wait"."""
        first = repeat(order(tuple(self._bookmarks)), self._workers)
        answers = pool.map(chain(repeat("wait", self._turn), first, repeat("next")))
        for number in count():
            if all(each.has_ended for each in self._bookmarks):
                return
            if answer := unwrapped(next(answers)):
                lane, (mark, batches) = number % self._workers, answer
                if batches:
                    yield lane, mark, Batch(batches[0])
                else:
                    self._bookmarks[lane] = mark

    def _divide(self, pool: RenewablePool) -> Division:
        if self._workers == self._ranks.size == 1:
            return Division(1, True, 1, 1)
        answers = [unwrapped(each) for each in pool.map(repeat("probe", self._workers))]
        starts = [start for start, _ in answers]
        asked, do_differ = set().union(*(each for _, each in answers)), len(set(starts)) > 1
        is_divided = "num_workers" in asked or ("id" in asked and do_differ)
        if self._workers > 1 and not is_divided and not self._division:
            log.info("The stream does not divide itself among the workers, so only one reads it.")
        is_shared = len(set(self._ranks.gather(starts[0]))) == 1
        if not (is_shared or self._division or self._ranks.rank):
            log.info(
                "The stream begins differently on each rank, so each is taken to have its part."
            )
        lanes, ranks = self._workers if is_divided else 1, self._ranks.size
        return Division(lanes, do_differ or lanes == 1, ranks if is_shared else 1, ranks)

    def _checked(self, division: Division) -> Division:
        saved = self._division if self._bookmarks else None
        if saved and (saved.lanes, saved.ranks) != (division.lanes, division.ranks):
            raise UserError(
                f"This stream was divided among {saved.lanes} workers on each of {saved.ranks} "
                "ranks, and only as many can go on in the middle of its epoch. Undo that change."
            )
        return saved or division
