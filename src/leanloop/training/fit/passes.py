"""Fitting the verbs that only read the data once. Their batch size never changes a result."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from leanloop.config.schema import Config
from leanloop.memory.bounds import has_only_reserved
from leanloop.run.guard import Guard
from leanloop.run.peak import CAUTION
from leanloop.system.console import log
from leanloop.system.errors import Aborted, OutOfMemory
from leanloop.system.nested import as_overrides
from leanloop.training.fit import remedies
from leanloop.training.fit.footprint import Footprint
from leanloop.training.fit.remedies import BATCH, WORKERS, Changes


@contextmanager
def fitted_pass(cfg: Config, footprint: Footprint, guard: Guard, stage: str) -> Iterator[Config]:
    """The settings to use. A shortage in the block comes with advice."""
    if remedies.is_tight(cfg, footprint):
        cfg = cfg.replace(remedies.NOT_KEEPING)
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
    if changes and cfg.memory.fit != "off":
        overrides = " ".join(as_overrides(changes))
        log.warning(f"{remedies.shortfall(cfg, footprint)}, so memory.fit uses {overrides}.")
        cfg, changes = cfg.replace(changes), {}
    try:
        guard.enter_stage(stage)
        yield cfg
    except (Aborted, Exception) as error:
        if has_only_reserved(error) or not (shortage := guard.explain(error)) or not shortage.part:
            raise
        guard.stop_watching()
        if shortage.part == "device" and not changes:
            half = cfg.loader.batch_size // 2
            changes = {BATCH: half} if half else {"trainer.device": "cpu"}
        fix = "Lower loader.batch_size or loader.num_workers."
        if changes:
            fix = f"To make room, try {' '.join(as_overrides(changes))}"
        raise OutOfMemory(f"{shortage} {fix}") from None
