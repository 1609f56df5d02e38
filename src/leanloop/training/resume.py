"""Whether a run may resume from a checkpoint, and the command that does so."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import psutil

from leanloop.config.composing import as_dict, as_override_value
from leanloop.config.references import concealed, essential
from leanloop.config.schema import Config, Pluggable, settings
from leanloop.data.source import Data, SupportsContents
from leanloop.run.checkpoints import Checkpoint
from leanloop.run.world import World
from leanloop.system import signals
from leanloop.system.console import first_few, for_shell, log
from leanloop.system.errors import UserError
from leanloop.system.masking import comparable, masked, masked_command, slow_digest
from leanloop.system.nested import leaves


class CannotResume(UserError):
    """Its argument says what has changed. A second one offers a way to go on."""

    def __str__(self) -> str:
        return (
            f"This run cannot resume: {self.args[0]}. Undo that, or start a new run_dir "
            "(model.weights=RUN starts from these weights)."
        ) + "".join(self.args[1:])


@dataclass
class Identity:
    """What a checkpoint holds to tell whether a later start is of the same run."""

    salt: str = field(default_factory=lambda: os.urandom(16).hex())
    former_defaults: dict[str, Any] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    contents: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, saved: Checkpoint | None) -> Self:
        if not saved:
            return cls()
        refuse_own_loop(saved)
        return cls(saved["training"]["secrets"]["salt"], saved["training"]["former_defaults"])

    def entries(self, cfg: Config) -> dict[str, Any]:
        former = self.former_defaults.items()
        return {
            "settings": fixed_settings(cfg),
            "secrets": {"salt": self.salt, "digests": secret_digests(cfg, self.salt)},
            "former_defaults": {key: value for key, value in former if cfg.value_of(key) == value},
            "fingerprints": self.fingerprints,
            "contents": self.contents,
        }

    def with_former_defaults(self, cfg: Config) -> Config:
        """A run keeps the defaults that it began with, so that its command still resumes it."""
        # A preset's value that depends on whose part it is for counts as a default too.
        former, composed = self.former_defaults, cfg.origin.composed
        written = dict(leaves(as_dict(composed, False))) if composed else {}
        unset = [k for k in former if not cfg.is_set(k) or "${if_own:" in str(written.get(k))]
        kept = {k: former[k] for k in unset if cfg.value_of(k) != former[k]}
        if kept:
            log.info(f"This run keeps the values that it began with for {', '.join(kept)}.")
        return cfg.replace(kept)

    def check_data(self, cfg: Config, data: Data, saved: Checkpoint | None, world: World) -> None:
        """Take note of the data, and compare it with the other ranks' and the checkpoint's."""
        self.fingerprints, self.contents = fingerprints(data), contents(data)
        compared = {} if "changed_files" in cfg.data.as_is else self.contents
        ranks = world.gather(compared)
        if differing := [name for name in compared if len({each[name] for each in ranks}) > 1]:
            raise UserError(
                f"The ranks have different {first_few(differing)} samples. Give each machine the "
                "same files, and seed whatever splits or orders a Dataset."
            )
        if not saved:
            return
        if saved["classes"] != data.classes:
            differing = sorted(set(saved["classes"]) ^ set(data.classes)) or ["their order"]
            raise CannotResume(f"the classes changed ({first_few(differing)})")
        before, now = saved["training"]["fingerprints"], self.fingerprints
        if changed := [name for name in before | now if before.get(name) != now.get(name)]:
            raise CannotResume(
                f"the {first_few(changed)} data changed. Files or samples were added, removed, "
                "renamed, relabelled or rewritten"
            )
        before = saved["training"]["contents"]
        if changed := [name for name, new in compared.items() if before.get(name, new) != new]:
            raise CannotResume(
                f"the {first_few(changed)} data holds other samples than before. Files were "
                "replaced, or a Dataset has split itself in another way"
            )


def fingerprints(data: Data) -> dict[str, str]:
    return {name: f"{len(source)}:{source.fingerprint}" for name, source in data.splits.items()}


def contents(data: Data) -> dict[str, str]:
    """For the splits that can tell: see `SupportsContents`."""
    splits = data.splits.items()
    return {name: s.contents() for name, s in splits if isinstance(s, SupportsContents)}


def refuse_own_loop(saved: Checkpoint) -> None:
    if "positions" in saved["training"]:
        raise UserError(
            "This run is of a script's own loop, so only that script can resume it or build its "
            "model. model.weights=RUN starts a new run from its weights."
        )


def fixed_settings(cfg: Config) -> dict[str, Any]:
    """As a checkpoint stores them, without secrets."""
    return {name: concealed(cfg, key, value) for name, key, value in _fixed(cfg)}


def secret_digests(cfg: Config, salt: str) -> dict[str, str]:
    """For each fixed value that `fixed_settings` conceals, unless it is plainly a credential."""
    stored = dict(leaves(comparable({k: concealed(cfg, k, value) for _, k, value in _fixed(cfg)})))
    hidden = {key: value for key, value in _essentials(cfg).items() if value != stored.get(key)}
    return {key: slow_digest(ascii(value), salt) for key, value in hidden.items()}


def _essentials(cfg: Config) -> dict[str, Any]:
    return dict(leaves({key: essential(cfg, key, value) for _, key, value in _fixed(cfg)}))


def _fixed(cfg: Config) -> Iterator[tuple[str, str, Any]]:
    """Each one's name in a checkpoint, its key in the config, and its value."""
    yield from ((key, key, value) for key, value, is_fixed in settings(cfg) if is_fixed)
    for name, part in cfg:
        if isinstance(part, Pluggable):
            yield f"{name} arguments", name, part.model_extra or {}


def check_settings(saved: Checkpoint, cfg: Config, ranks: int) -> None:
    """A credential may change, and a secret may move into the environment."""
    before, stored = saved["training"]["settings"], fixed_settings(cfg)
    changed = [
        f"{name} was {masked(before[name])} and is now {stored[name]}"
        for name, _, value in _fixed(cfg)
        if name in before and comparable(before[name]) not in map(comparable, (value, stored[name]))
    ]
    was = saved["training"]["global_batch"]
    now = cfg.loader.batch_size * cfg.trainer.accumulate_steps * ranks
    if now != was:
        product = "loader.batch_size x trainer.accumulate_steps x ranks"
        changed.append(f"the global batch ({product}) was {was} and is now {now}")
    if changed:
        raise CannotResume("; ".join(changed))
    if changed := changed_secrets(saved, cfg):
        as_is = as_override_value([*cfg.data.as_is, "changed_secrets"])
        raise CannotResume(
            f"the concealed value of {first_few(changed)} changed",
            f"\nIf that does not affect what is learned, add: {for_shell(f'data.as_is={as_is}')}",
        )


def changed_secrets(saved: Checkpoint, cfg: Config) -> list[str]:
    """An argument is the same whether it stands in its section or under `options`."""
    salt, digests = (saved["training"]["secrets"][key] for key in ("salt", "digests"))
    if not digests or "changed_secrets" in cfg.data.as_is:
        return []
    now = {key.replace(".options.", "."): value for key, value in _essentials(cfg).items()}
    given = {key: now[name] for key in digests if (name := key.replace(".options.", ".")) in now}
    return [key for key, value in given.items() if slow_digest(ascii(value), salt) != digests[key]]


def announce_resume(saved: Checkpoint, total_steps: int) -> None:
    log.info(f"Resuming at step {saved['step']:,} of {total_steps:,}.")
    if total_steps != (planned := saved["training"]["total_steps"]):
        verb = "extended" if total_steps > planned else "shortened"
        log.info(f"The run is {verb} from {planned:,} steps, so the schedule is recomputed.")


def resume_command(run_dir: Path) -> str:
    """This command as it was started, with `resume=` in place of its settings."""
    if not signals.owns_process:
        return f"call leanloop.train again with the same objects, and run_dir={run_dir}"
    words, arguments = sys.orig_argv, sys.argv[1:]
    if "TORCHELASTIC_RUN_ID" in os.environ:
        with suppress(psutil.Error):
            words = psutil.Process(os.getppid()).cmdline()
    start = words[: len(words) - len(arguments)]
    if start + arguments != words:  # called from someone's own program
        start, arguments = ["leanloop"], ["train"]
    verb = ["train"] if "train" in arguments else []
    return for_shell(*masked_command(start), *verb, f"resume={run_dir}")
