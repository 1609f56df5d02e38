"""What Hydra's launcher calls for each job, in this process, another one or another machine."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from leanloop.cli.sweep.ledger import Entry, Ledger
from leanloop.config.composing import Arguments, as_dict, quoted
from leanloop.config.references import variables_in
from leanloop.store.outputs import digest_of
from leanloop.system.errors import Outdated
from leanloop.system.masking import is_credential, masked, masked_command, slow_digest
from leanloop.system.nested import leaves, literal
from leanloop.system.processes import run_module


@dataclass
class JobRunner:
    ledger: Ledger
    words: list[str]  # the flags and the hydra.* settings, which every job gets
    common_keys: list[str]  # those that have the same value in every job

    def __call__(self, cfg: DictConfig) -> float | None:
        """The best validation metric. None makes a sweeper count the trial as failed."""
        if self.ledger.stop_marker.exists():
            return None
        hydra, ledger = HydraConfig.get(), self.ledger
        overrides, offered = list(hydra.overrides.task), Path(hydra.runtime.output_dir)
        keyed = zip(Arguments(overrides).keys, overrides, strict=True)
        swept = {key: override for key, override in keyed if key not in self.common_keys}
        own = " ".join(masked_command([*swept.values()]))
        digests = _digests(cfg, [*swept], ledger.salt) | _digests_of_model_files(cfg)
        run_dir = os.path.relpath(offered, ledger.folder)
        entry = Entry(ledger.start, hydra.job.num, own, [*swept], digests, run_dir)
        _remove_if_empty(offered)
        print(f"\nJob {entry.job}: {own}", flush=True)
        command = ["train", *self.words, *overrides, f"++hydra.job.num={entry.job}"]
        command.append(f"++hydra.job.id={quoted(str(hydra.job.id))}")
        self._run(entry, command)
        if entry.exit_status:
            return None
        summary = ledger.summary(entry)
        right = "maximize" if summary.get("higher_is_better") else "minimize"
        direction = OmegaConf.select(hydra, "sweeper.direction")  # type: ignore[arg-type]
        if "metric" in summary and getattr(direction, "name", direction or right) != right:
            ledger.stop_marker.write_text(
                f"The search is for the worst {summary['metric']}. Set "
                f"hydra.sweeper.direction={right}."
            )
        return summary.get("best_metric")

    def _run(self, entry: Entry, command: list[str]) -> None:
        """Even a finished job is started, since only it can see whether its data has changed."""
        ledger, offered, outdated = self.ledger, entry.run_dir, set[str]()
        while True:
            entry.run_dir = offered
            is_repeat = ledger.place(entry, outdated)
            ledger.write(entry)
            folder = ledger.folder / entry.run_dir
            run_dir, is_new = f"run_dir={quoted(literal(str(folder)))}", not folder.exists()
            status = 0 if is_repeat else run_module("leanloop", [*command, run_dir])
            if is_new or status != Outdated.exit_code:
                break
            outdated.add(entry.run_dir)
        entry.exit_status = status
        ledger.write(entry)


def _digests(cfg: DictConfig, swept: list[str], salt: str) -> dict[str, str]:
    """Unresolved, since `${now:...}` differs at each start, but with the variables it reads.

    A new token does not make a new job, unless the sweep is over it.
    """
    digests = {}
    for key, value in leaves(as_dict(cfg, resolve=False)):
        parts = [value, *masked(variables_in(value), hides=is_credential).values()]
        if not key.startswith(tuple(swept)):
            parts = masked(parts, key, is_credential)
        text = ascii(parts)
        if len(parts) > 1 or masked(parts, key) != parts:
            text = slow_digest(text, salt)
        digests[key] = hashlib.sha256(text.encode()).hexdigest()[:12]
    return digests


def _digests_of_model_files(cfg: DictConfig) -> dict[str, str]:
    """Only a first start reads initial weights, so the job cannot tell that they were replaced."""
    digests = {}
    for key, _ in leaves({"model": as_dict(cfg, resolve=False).get("model")}):
        # The job will say what is wrong with a setting.
        with suppress(OmegaConfBaseException, OSError, ValueError):
            path = Path(os.path.expanduser(str(OmegaConf.select(cfg, key))))
            of_a_run = path.glob("checkpoints/*.pt") if key == "model.weights" else ()
            for file in filter(Path.is_file, (path, *of_a_run)):
                digests[f"{file.name} in {key}"] = digest_of(file)
    return digests


def _remove_if_empty(folder: Path) -> None:
    """The launcher has made this folder, and perhaps a log that the run would take for a user's."""
    with suppress(OSError):
        if not (folder / "train.log").stat().st_size:
            (folder / "train.log").unlink()
    with suppress(OSError):
        folder.rmdir()
