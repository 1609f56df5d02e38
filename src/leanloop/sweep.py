"""--multirun: Hydra's sweeper chooses the jobs, and each trains in a fresh process."""

import argparse
import json
import math
import sys
from contextlib import suppress
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from leanloop.errors import UserError
from leanloop.overrides import CONFIG_DIR, load_config, quote_path, quoted, sweep_choices
from leanloop.patching import patched
from leanloop.processes import run_module


def sweep(overrides: list[str]) -> int:
    """Returns the highest exit status of any job. One that fails does not stop the rest."""
    choices = [c for c in sweep_choices(overrides) if not c[0].startswith("hydra/")]
    first = [values[0] for values in choices]
    settings = [c for c in first if not c.lstrip("+").startswith(("hydra.sweep", "hydra.launcher"))]
    cfg = load_config(*settings)
    if cfg.resume:
        raise UserError("resume names one run. Repeat the sweep with the same run_dir instead.")
    search_path = [override for override in overrides if override.startswith("hydra.searchpath")]
    arguments = [quote_path(override, sweeping=True) for override in overrides]
    if cfg.run_dir:
        arguments.append(f"hydra.sweep.dir={quoted(cfg.run_dir)}")
    statuses = [0]

    @hydra.main(str(CONFIG_DIR), "config", version_base="1.3")
    def train(_: DictConfig) -> float:
        """Returns the best validation metric, for sweepers that optimise."""
        job = HydraConfig.get()
        print(f"\nJob {job.job.num}: {' '.join(job.overrides.task)}", flush=True)
        run_dir = Path(job.runtime.output_dir)
        own = [*search_path, *job.overrides.task, f"run_dir={quoted(str(run_dir))}"]
        statuses.append(run_module("leanloop", ["train", *own]))
        if statuses[-1] == 0:
            with suppress(TypeError):  # there was nothing to validate on
                return float(json.loads((run_dir / "summary.json").read_text())["best_metric"])
        return math.nan

    # Hydra reads sys.argv. And on Python 3.14, argparse's check of help texts fails on Hydra's.
    with (
        patched(sys, "argv", [sys.argv[0], "--multirun", *arguments]),
        patched(argparse.ArgumentParser, "_check_help", lambda *_: None),
    ):
        train()
    return max(status if status >= 0 else 1 for status in statuses)
