"""Starting a sweep, stopping it, and its exit status."""

import logging
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from omegaconf import OmegaConf

from leanloop.cli.sweep.jobs import JobRunner
from leanloop.cli.sweep.ledger import Ledger
from leanloop.config.composing import Arguments, as_dict, quoted, resolving
from leanloop.config.explaining import explaining_settings
from leanloop.config.hydra_record import masked_hydra_node
from leanloop.config.overrides import config_from, sweep_choices
from leanloop.config.plugins import search_working_folder
from leanloop.store.files import make_folder, write_text
from leanloop.store.outputs import refuse_foreign
from leanloop.system.addresses import absolute
from leanloop.system.console import for_shell, log
from leanloop.system.errors import Failure, Interrupted, UserError, first_line, wants_traceback
from leanloop.system.masking import masked
from leanloop.system.nested import literal
from leanloop.system.patching import patched
from leanloop.system.processes import ask_to_stop, python_path
from leanloop.system.signals import handle_stop_signals

_SWEEPERS_FILES = ("multirun.yaml", "optimization_results.yaml")


def sweep(arguments: Arguments) -> int:
    """Returns the highest exit status of any job. One that fails does not stop the rest."""
    choices = sweep_choices(arguments.overrides)
    folder = _folder(arguments, [values[0] for values in choices])
    refuse_foreign(folder, "sweep.csv", *_SWEEPERS_FILES)
    if "data.fold" in arguments.keys:
        refuse_foreign(folder, "folds.csv")
    ledger = Ledger(folder, f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}")

    keyed = zip(arguments.keys, arguments.quoted(sweeping=True), strict=True)
    typed = [(key, override) for key, override in keyed if key != "run_dir"]
    in_folder = f"hydra.sweep.dir={quoted(literal(str(folder)))}"
    for_hydra = [override for key, override in typed if key.startswith("hydra")]
    last = dict(zip(Arguments([values[0] for values in choices]).keys, choices, strict=True))
    common = [key for key, values in last.items() if len(values) == 1]
    runner = JobRunner(ledger, [*arguments.flags, *for_hydra, in_folder], common)
    # Each job's own process writes .hydra/ and changes its folder.
    ours = [in_folder, "hydra.mode=MULTIRUN", "hydra.output_subdir=null", "hydra.job.chdir=false"]

    search_working_folder()
    os.environ["PYTHONPATH"] = python_path()  # for the processes that unpickle `runner`
    # It would say of each failed trial that None is not a number.
    logging.getLogger("hydra_plugins.hydra_optuna_sweeper").setLevel(logging.CRITICAL)
    statuses = [0]
    try:
        with (
            handle_stop_signals(partial(_stop, ledger)),
            explaining_settings(),
            patched(OmegaConf, "save", partial(_save, OmegaConf.save)),
        ):
            overrides = [override for _, override in typed] + ours
            arguments.hydra().multirun(arguments.name, runner, overrides)
    except Exception as error:
        if isinstance(error, Failure) or wants_traceback():
            raise
        log.error(f"The sweep ended early: {first_line(error)}")
        statuses.append(1)
    finally:
        log.disabled = False  # as hydra/job_logging=disabled would have left it
        ledger.report()
        if any(entry.exit_status != 0 for entry in ledger.current()):
            again = for_shell(f"run_dir={folder}")
            log.info(f"To go on with the jobs that did not finish, repeat the command with {again}")
    if ledger.stop_marker.exists() and (refusal := ledger.stop_marker.read_text()):
        raise UserError(f"{refusal} With {for_shell(f'run_dir={folder}')}, finished jobs are kept.")
    statuses += [entry.exit_status or int(entry.exit_status is None) for entry in ledger.current()]
    return max(status if status >= 0 else 1 for status in statuses)


def _folder(arguments: Arguments, first_job: list[str]) -> Path:
    """Loading the first job's settings also finds a typo before anything starts."""
    job = Arguments.parse([*arguments.flags, *first_job, "++hydra.job.num=0", "++hydra.job.id=0"])
    with explaining_settings(), resolving(composed := job.composed):
        if OmegaConf.select(composed, "resume"):
            raise UserError("resume names one run. Repeat the sweep with the same run_dir instead.")
        named = (OmegaConf.select(composed, key) for key in ("run_dir", "hydra.sweep.dir"))
        folder, *others = (absolute(str(n)) for n in named if n)
    # A ??? is for the sweeper to fill in, so such a job cannot be checked yet.
    if "???" not in str(as_dict(composed, resolve=False)):
        config_from(job)
    if "hydra.sweep.dir" in job.keys and others not in ([], [folder]):
        raise UserError("run_dir and hydra.sweep.dir name different folders. Leave one out.")
    return make_folder(Path(folder), "run_dir")


def _save(save: Callable[..., None], config: Any, f: Any, resolve: bool = False) -> None:
    """Takes the place of `OmegaConf.save`, so that the sweeper's files are written as ours are."""
    if os.path.basename(str(f)) not in _SWEEPERS_FILES:
        return save(config, f, resolve)
    values: Any = OmegaConf.to_container(config, enum_to_str=True)
    if "hydra" in values:
        values["hydra"] = masked_hydra_node(values["hydra"])
    return write_text(Path(f), OmegaConf.to_yaml(masked(values)))


def _stop(ledger: Ledger, number: int, frame: object) -> None:
    """Let the jobs on this machine save first, since a launcher that is interrupted kills them."""
    jobs = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if _is_job(process) and not _is_job(process.parent()):  # its workers look the same
                ledger.stop_marker.touch()
                ask_to_stop(process)
                jobs.append(process)
    psutil.wait_procs(jobs)
    raise Interrupted(f"Stopped by {signal.Signals(number).name}.")


def _is_job(process: psutil.Process | None) -> bool:
    return bool(process and any(word.startswith("++hydra.job.num=") for word in process.cmdline()))
