"""Where a run came from: its command line, its git commit, and Hydra's record."""

import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from leanloop.composing import literal
from leanloop.config import Config, with_texts
from leanloop.console import for_shell, log
from leanloop.files import write_text
from leanloop.masking import masked_command, masked_hydra_node
from leanloop.outputs import is_foreign
from leanloop.references import as_stored

_HYDRA_FILES = ("config.yaml", "hydra.yaml", "overrides.yaml")


def command_line() -> str:
    return for_shell(*masked_command(sys.orig_argv))


def git_state() -> dict[str, Any] | None:
    """Of the working folder's repository, or else of this code's. Untracked files do not count."""
    status = ["git", "--no-optional-locks", "status", "--porcelain=2", "--branch", "-uno"]
    for folder in (Path.cwd(), Path(__file__).parent):
        with suppress(OSError, subprocess.SubprocessError):
            done = subprocess.run(status, cwd=folder, capture_output=True, timeout=10)
            if commit := re.match(rb"# branch\.oid ([0-9a-f]+)", done.stdout):
                is_dirty = any(not line.startswith(b"#") for line in done.stdout.splitlines())
                return {"commit": commit[1].decode(), "dirty": is_dirty}
    return None


def write_hydra_record(cfg: Config, run_dir: Path, is_first_start: bool) -> None:
    """The three files that Hydra writes. `--config-path RUN/.hydra` repeats the run from them."""
    composed = cfg.origin.composed
    if not (composed and composed.hydra.output_subdir):
        return
    folder = run_dir / composed.hydra.output_subdir
    if folder.resolve() == run_dir.resolve():
        return
    if not is_first_start and (folder / "config.yaml").exists():
        return
    # A leanloop.train() inside another Hydra application may share its folder.
    if any(is_foreign(folder / name) for name in _HYDRA_FILES):
        log.info(f"{folder} is not as leanloop wrote it, so it is left alone.")
        return
    folder.mkdir(parents=True, exist_ok=True)
    hydra: Any = OmegaConf.to_container(composed.hydra, enum_to_str=True)
    hydra["run"]["dir"] = hydra["runtime"]["output_dir"] = literal(str(run_dir))
    hydra = masked_hydra_node(hydra)
    here = literal(str(run_dir))  # a repeat of the run must not write into this one

    def portable(text: str) -> str:
        return re.sub(rf"{re.escape(here)}(?=$|[/\\])", "${hydra:runtime.output_dir}", text)

    files = {
        "hydra.yaml": {"hydra": hydra},
        "overrides.yaml": hydra["overrides"]["task"],
        "config.yaml": with_texts(as_stored(cfg) | {"run_dir": None}, portable),
    }
    for name, content in files.items():
        write_text(folder / name, yaml.safe_dump(content, sort_keys=False, allow_unicode=True))
