"""The features of a split: from the cache, and by one pass over the images that it lacks."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leanloop.config.schema import Config
from leanloop.data.batch import Batch, BatchMaker, Request
from leanloop.data.renewal import RenewablePool
from leanloop.data.source import Data
from leanloop.data.workers import fit_shared_memory
from leanloop.memory.allocator import reuse_freed_memory
from leanloop.memory.budget import START
from leanloop.memory.buffers import OverBudget, allocate, require_room
from leanloop.memory.sizes import MIB
from leanloop.parts.data import workers_for
from leanloop.parts.model import keeps_freed
from leanloop.store.files import cache_folder
from leanloop.system.console import progress_bar
from leanloop.system.errors import UserError
from leanloop.training.features.body import Body
from leanloop.training.features.cache import FeatureCache, key_of
from leanloop.training.run import TrainingRun
from leanloop.vision.images.folder import ImageFiles
from leanloop.vision.images.framing import Framing

MOST_HELD = 16 * MIB  # a split's features go to a mapped file beyond this, so memory stays flat
SAVED_TOGETHER = 256  # since each write to the cache waits for the disk


@dataclass
class Extracted:
    rows: Tensor  # one for each distinct file
    is_filled: NDArray[np.bool_]
    unreadable: dict[int, str] = field(default_factory=dict)  # why, by row


def extract(run: TrainingRun, body: Body, files: ImageFiles) -> Extracted:
    cfg, ranks = run.cfg, run.world.size
    files = replace(files, augment=None, cache=None)
    result = Extracted(_buffer(cfg, files.distinct, body.width), np.zeros(files.distinct, bool))
    with closing(FeatureCache(_cache_file(cfg, body, files))) as cache:
        # Each rank does its share, and then takes the rest from the cache if it can see theirs.
        _fill(run, body, files, cache, result, range(run.world.rank, files.distinct, ranks))
        run.world.gather(None)
        _fill(run, body, files, cache, result, range(files.distinct))
    return result


def _fill(
    run: TrainingRun,
    body: Body,
    files: ImageFiles,
    cache: FeatureCache,
    result: Extracted,
    rows: range,
) -> None:
    vectors, keys = result.rows.numpy(), np.zeros((files.distinct, 16), np.uint8)
    is_missing = np.zeros(files.distinct, bool)
    for row in (n for n in rows if not (result.is_filled[n] or n in result.unreadable)):
        # The key comes first, in case the file changes while it is read.
        if key := key_of(f"{files.base}/{files.index[row][0]}"):
            keys[row] = np.frombuffer(key, np.uint8)
        if found := cache.get(key):
            vectors[row], result.is_filled[row] = np.frombuffer(found, np.float32), True
        is_missing[row] = not found
    unsaved: dict[bytes, bytes] = {}
    try:
        for asked, batch in _batches(run, files, np.flatnonzero(is_missing), body.batch_size):
            broken = (row for row in asked if row not in batch.indices)
            result.unreadable |= {n: e.reason for n, e in zip(broken, batch.skipped, strict=True)}
            if batch.size:
                vectors[batch.indices] = body(batch.data[0]).numpy()
                result.is_filled[batch.indices] = True
            unsaved |= {keys[n].tobytes(): vectors[n].tobytes() for n in batch.indices}
            if len(unsaved) >= SAVED_TOGETHER:
                cache.add(unsaved)
                unsaved.clear()
    finally:  # so that a run that is stopped here goes on from here
        cache.add(unsaved)


def _batches(
    run: TrainingRun, files: ImageFiles, rows: NDArray[np.intp], size: int
) -> Iterator[tuple[list[int], Batch]]:
    if not len(rows):
        return
    cfg, ranks = run.cfg, run.world.machine.ranks
    reuse_freed_memory(keeps_freed(cfg))
    batch_bytes = size * cfg.data.channels * int(np.prod(cfg.data.shape))
    workers = fit_shared_memory(workers_for(cfg, ranks), batch_bytes, ranks)
    maker, starts = BatchMaker(Data({"val": files}, []), cfg.seed, int), range(0, len(rows), size)
    requests = (Request("val", rows[start : start + size].tolist()) for start in starts)
    with (
        closing(RenewablePool(maker, workers, cfg.loader.timeout, None, run.guard.workers)) as pool,
        progress_bar("Features", total=len(rows), unit=" images") as bar,
    ):
        for start, batch in zip(starts, pool.map(requests), strict=True):
            if batch.error:
                raise batch.error
            yield (asked := rows[start : start + size].tolist()), batch
            bar.update(len(asked))


def _cache_file(cfg: Config, body: Body, files: ImageFiles) -> Path:
    decisive = body.digest, Framing.of(cfg.data, cfg.augment), files.rules
    name = hashlib.sha256(ascii(decisive).encode()).hexdigest()[:32]
    return cache_folder(cfg.data.cache_dir) / f"features-{name}.sqlite"


def _buffer(cfg: Config, *shape: int) -> Tensor:
    with suppress(OverBudget):
        if (size := 4 * shape[0] * shape[1]) <= MOST_HELD:
            require_room(size, cfg.memory.limit, "", "", 2 * START)
            return allocate(shape, torch.float32, cfg.memory.preallocate)
    # The mapping outlives the file's name, except on Windows, where the folder stays behind.
    parent = cache_folder(cfg.data.cache_dir)
    with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder:
        try:
            return allocate(shape, torch.float32, path=Path(folder, "features.npy"))
        except OSError as error:
            raise UserError(f"{error}. Choose a data.cache_dir with more room.") from None
