"""The record that Hydra keeps of each job, in .hydra/."""

import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from leanloop.config.references import as_stored
from leanloop.config.schema import Config
from leanloop.store.files import write_text
from leanloop.store.outputs import is_foreign
from leanloop.system.console import log
from leanloop.system.masking import masked, masked_command
from leanloop.system.nested import literal, with_texts


def write_hydra_record(cfg: Config, run_dir: Path, is_first_start: bool) -> None:
    """The three files that Hydra writes. `--config-path RUN/.hydra` repeats the run from them."""
    composed = cfg.origin.composed
    if not (composed and composed.hydra.output_subdir):
        return
    folder = run_dir / composed.hydra.output_subdir
    is_written = not is_first_start and (folder / "config.yaml").exists()
    if is_written or folder.resolve() == run_dir.resolve():
        return
    here = literal(str(run_dir))
    hydra: Any = OmegaConf.to_container(composed.hydra, enum_to_str=True)
    hydra["run"]["dir"] = hydra["runtime"]["output_dir"] = here
    hydra = masked_hydra_node(hydra)

    def portable(text: str) -> str:  # a repeat of the run must not write into this one
        return re.sub(rf"{re.escape(here)}(?=$|[/\\])", "${hydra:runtime.output_dir}", text)

    files = {
        "hydra.yaml": {"hydra": hydra},
        "overrides.yaml": hydra["overrides"]["task"],
        "config.yaml": with_texts(as_stored(cfg) | {"run_dir": None}, portable),
    }
    # A leanloop.train() inside another Hydra application may share its folder.
    if any(is_foreign(folder / name) for name in files):
        log.info(f"{folder} is not as leanloop wrote it, so it is left alone.")
        return
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_text(folder / name, yaml.safe_dump(content, sort_keys=False, allow_unicode=True))


def masked_hydra_node(hydra: dict[str, Any]) -> dict[str, Any]:
    """It has the command line, and the values of the variables that Hydra copies."""
    job = hydra["job"]
    overrides = {name: masked_command(words) for name, words in hydra["overrides"].items()}
    job = job | {
        "override_dirname": masked_command([job["override_dirname"]])[0],
        "env_set": job["env_set"] | {name: f"${{oc.env:{name}}}" for name in job["env_copy"]},
    }
    return dict(masked(hydra | {"overrides": overrides, "job": job}))
