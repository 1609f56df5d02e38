"""A stream whose samples have numbers, which is what the trainer asks its data for."""

import os
from typing import Any, NamedTuple

from torch.utils.data._utils import worker as torch_worker

from leanloop.data.source import Machine, NoSample
from leanloop.data.streams.passes import Seeds, StreamPass, start_of
from leanloop.system.console import log, progress_bar
from leanloop.system.errors import Failure, UserError, first_line
from leanloop.system.patching import patched

MOST_COUNTED = 1_000_000


class Bookmark(NamedTuple):
    first: int = 0  # the number of the first sample of its pass
    epoch: int = 0
    taken: int = 0
    state: Any = None


class Numbered:
    """Reading on is cheap. Going back starts again, from the bookmark or from the beginning.

    Ranks that have the same stream each pass over the others' samples. If the stream gives each
    rank its own, a rank's batches are simply its next samples.
    """

    def __init__(
        self, stream: Any, name: str, seed: int, machine: Machine, is_endless: bool
    ) -> None:
        """If it `is_endless`, each pass is followed by another."""
        self.stream, self._name, self._seed, self._is_endless = stream, name, seed, is_endless
        self._machine, self.bookmark, self.length, self.padding = machine, Bookmark(), 0, 0
        starts = machine.gather(start_of(stream))
        self.digest, self.readers = "".join(starts), len(starts) if len(set(starts)) > 1 else 1
        if self.readers > 1:
            log.info(f"{name} begins differently on each rank, so each is taken to have its part.")
        self.batch_size = 1
        self._passes: dict[int, tuple[StreamPass, Bookmark]] = {}  # by pid, since forks share files

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_passes": {}}

    def __len__(self) -> int:
        return self.length

    def set_length(self, known: int | None, multiple: int) -> None:
        """Ranks with streams of their own get whole batches, of `multiple` samples together."""
        self.length = known or self._count()
        if self.readers > 1:
            lengths = self._machine.gather(self.length // self.readers if known else self.length)
            total = sum(lengths) if self._is_endless else max(lengths) * self.readers
            self.length = -(-total // multiple) * multiple
            self.padding = 0 if self._is_endless else self.length - sum(lengths)
        if not self.length:
            raise UserError(f"{self._name} has no samples. Check its arguments.")

    def __getitem__(self, position: int) -> Any:
        if self.readers > 1:
            batch, place = divmod(position, self.batch_size)
            position = batch // self.readers * self.batch_size + place
        reading, start = self._pass_for(position)
        while True:
            if samples := self._take(reading):
                if start.first + reading.taken > position:
                    return samples[0]
            elif not self._is_endless:
                raise NoSample
            elif not reading.taken:
                raise UserError(
                    f"{self._name} has no samples in pass {start.epoch + 1}. Each iter() must start it again."
                )
            else:
                reading, start = self._start(Bookmark(start.first + reading.taken, start.epoch + 1))

    def mark(self) -> Bookmark:
        """Where this process has got to. Without a state, that is the start of the pass."""
        if os.getpid() not in self._passes:
            return self.bookmark
        reading, start = self._passes[os.getpid()]
        state = reading.state()
        return start._replace(taken=0 if state is None else reading.taken, state=state)

    def _pass_for(self, position: int) -> tuple[StreamPass, Bookmark]:
        mark, current = self.bookmark, self._passes.get(os.getpid())
        marked = mark.first + mark.taken
        if marked > position:
            mark, marked = Bookmark(), 0
        if current and marked <= current[1].first + current[0].taken <= position:
            return current
        return self._start(mark)

    def _start(self, mark: Bookmark) -> tuple[StreamPass, Bookmark]:
        if hasattr(self.stream, "set_epoch"):  # with which Hugging Face's shuffle anew
            self.stream.set_epoch(mark.epoch)
        seeds = Seeds(self._seed, mark.epoch, self._machine.rank if self.readers > 1 else 0)
        self._passes[os.getpid()] = StreamPass(self.stream, seeds, mark.taken, mark.state), mark
        return self._passes[os.getpid()]

    def _take(self, reading: StreamPass) -> list[Any]:
        try:
            with patched(torch_worker, "_worker_info", None):  # so that it gives all its samples
                return reading.take(1)
        except OSError as error:  # unlike a broken sample, this has ended the stream
            del self._passes[os.getpid()]
            fix = "Try again once it can be read."
            raise Failure(f"{self._name} has failed ({first_line(error)}). {fix}") from None

    def _count(self) -> int:
        reading, _ = self._start(Bookmark())
        with progress_bar("Counting", unit=" samples") as bar:
            while self._take(reading):
                bar.update()
                if reading.taken > MOST_COUNTED:
                    fix = "Set trainer.max_steps." if self._is_endless else "Give it an end."
                    raise UserError(f"{self._name} has over {MOST_COUNTED:,} samples. {fix}")
        return reading.taken
