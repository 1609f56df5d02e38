"""Fitting the verbs that only read the data once. Their batch size never changes a result."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from leanloop.config.schema import Config
from leanloop.memory.sizes import format_size
from leanloop.run.guard import Guard, guarded
from leanloop.run.peak import CAUTION
from leanloop.system.console import log
from leanloop.system.errors import OutOfMemory
from leanloop.system.nested import as_overrides
from leanloop.training.fit import remedies
from leanloop.training.fit.footprint import Footprint
from leanloop.training.fit.remedies import BATCH, WORKERS, Changes


@contextmanager
def fitted_pass(cfg: Config, footprint: Footprint, stage: str) -> Iterator[tuple[Config, Guard]]:
    """The settings to use, and the guard that watches the block."""
    may_change = cfg.memory.fit != "off"
    if footprint.room.held > footprint.room.limit:
        held = format_size(footprint.room.held)
        log.warning(f"{held} are held already, so memory.limit only bounds the buffers.")
        with guarded("auto", stage, may_change, cfg.memory.probe) as guard:
            yield cfg, guard
        return
    size, workers = cfg.loader.batch_size, footprint.workers(cfg).count
    options = [each for each in remedies.remedies(cfg, workers, False) if WORKERS in each]
    halves = [{BATCH: size >> n} for n in range(1, int(math.log2(size)) + 1)]
    options = [{"loader.prefetch_factor": 1}, *options[:-1], *halves, *options[-1:]]
    changes: Changes = {}
    if any(footprint.excess(cfg)):
        # If nothing is sure to fit, the leanest settings have the best chance.
        useful = options if footprint.excess(cfg)[0] else halves
        leanest = {key: value for each in useful for key, value in each.items()}
        changes = remedies.least_change(cfg, footprint, options, CAUTION) or leanest
    if changes and may_change:
        overrides = " ".join(as_overrides(changes))
        log.warning(f"{remedies.shortfall(cfg, footprint)}, so memory.fit uses {overrides}.")
        cfg, changes = cfg.replace(changes), {}
    try:
        with guarded(cfg.memory.limit, stage, may_change, cfg.memory.probe) as guard:
            yield cfg, guard
    except OutOfMemory as shortage:
        if not shortage.part:
            raise
        if shortage.part == "device" and not changes:
            half = cfg.loader.batch_size // 2
            changes = {BATCH: half} if half else {"trainer.device": "cpu"}
        fix = "Lower loader.batch_size or loader.num_workers."
        if changes:
            fix = f"To make room, try {' '.join(as_overrides(changes))}"
        raise OutOfMemory(f"{shortage} {fix}") from None
