"""leanloop VERB [KEY=VALUE ...]

new        write a project of your own in the folder NAME
train      train a model; the same as python train.py
evaluate   score checkpoint=RUN, class by class
predict    label the images at data.root=PATH with checkpoint=RUN
export     write checkpoint=RUN as safetensors and ONNX
check      read every image under data.root and report what is wrong
plan       predict a training run's peak memory without doing it
compare    run KEY=a,b side by side, each in a fresh process
report     rebuild report.html for a RUN, or compare several RUNs or a SWEEP
watch      run any command after --, and say what took its memory

VERB --help        list every setting as well
--cfg job          print the settings and stop
--multirun         train once for each combination of KEY=a,b
--config-dir DIR   also look for config groups in DIR
--hydra-help       list the rest of Hydra's flags, which all work here
"""

import argparse
import atexit
import os
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module

from leanloop import __version__
from leanloop.cli import showing
from leanloop.cli.project import Project
from leanloop.cli.run_names import take_run_names
from leanloop.cli.starting import exiting_at_the_limit
from leanloop.cli.sweep.launch import sweep
from leanloop.cli.verbs import run_guarded
from leanloop.config.composing import Arguments, as_dict, hydra_parser, lenient_argparse, resolving
from leanloop.config.explaining import explaining_settings
from leanloop.config.overrides import config_from, sweep_choices
from leanloop.config.schema import TERMS, Config
from leanloop.memory.allocator import prefer_huge_pages
from leanloop.memory.terms import using_terms
from leanloop.system.console import log, log_to_terminal
from leanloop.system.errors import OutOfMemory, Stop, UserError, explain_system_error
from leanloop.system.processes import (
    exit_quickly,
    exit_without_other_ranks,
    importing,
    is_among_ranks,
    share_cores,
)
from leanloop.system.signals import StopRequests, exit_on_signals

VERBS = ("train", "evaluate", "predict", "export", "check", "plan", "compare", "report")
# Hydra's settings that do nothing in some commands, by how their keys start.
_NEVER = ("hydra.runtime", "hydra.overrides", "hydra.help", "hydra.hydra_help")
_IN_A_SWEEP = ("hydra.sweep", "hydra.launcher")
_IN_TRAINING = (
    *("hydra.job.chdir", "hydra.callbacks", "hydra.output_subdir"),
    *("hydra.verbose", "hydra.job_logging", "hydra.hydra_logging"),
)


def main(words: Sequence[str], find_project: Callable[[], Project]) -> int:
    exit_on_signals()
    log_to_terminal()
    prefer_huge_pages()
    share_cores()
    atexit.register(exit_quickly)
    try:
        status = _run(words, find_project)
    except Exception:
        if not is_among_ranks():
            raise
        traceback.print_exc()
        status = 1
    if status and is_among_ranks():
        exit_without_other_ranks(status)
    return status


@using_terms(TERMS)
def _run(words: Sequence[str], find_project: Callable[[], Project]) -> int:
    try:
        options, project = _parse(words), find_project()
        with project.passed_on():
            return _dispatch(options, project)
    except Stop as stop:
        log.error(stop)
        return stop.exit_code
    except MemoryError as error:
        log.error(str(error) or "Out of memory. Lower loader.batch_size or loader.num_workers.")
        return OutOfMemory.exit_code
    except Exception as error:
        if not (failure := explain_system_error(error)):
            raise
        log.error(failure)
        return failure.exit_code


def _parse(words: Sequence[str]) -> argparse.Namespace:
    """Hydra's own flags, after a verb."""
    with lenient_argparse():
        parser = argparse.ArgumentParser(
            "leanloop",
            usage="%(prog)s VERB [KEY=VALUE ...]",
            parents=[hydra_parser()],
            add_help=False,
            conflict_handler="resolve",
        )
    parser.add_argument("--version", action="version", version=__version__)
    options = parser.parse_intermixed_args(words)
    first = next(iter(options.overrides), None)
    options.verb = options.overrides.pop(0) if first in VERBS else None
    options.runs = []
    if options.verb == "report":
        options.runs, options.overrides = take_run_names(options.overrides)
    if first and not (options.verb or showing.is_asked(options)):
        parser.error(f"{first} is not a verb. Start with one of {', '.join(VERBS)}, watch, new.")
    return options


def _dispatch(options: argparse.Namespace, project: Project) -> int:
    options.config_path = options.config_path or project.config_path
    arguments = Arguments.of(options)
    if options.experimental_rerun:
        raise UserError("Instead of --experimental-rerun, use --config-path RUN/.hydra.")
    if not options.verb and (options.help or not showing.is_asked(options)):
        print(__doc__, end="")
    elif showing.is_asked(options):
        if options.multirun:  # as for the sweep's first job
            firsts = [choices[0] for choices in sweep_choices(arguments.overrides)]
            arguments = replace(arguments, overrides=firsts)
        showing.show(options, arguments, __doc__, VERBS, project)
    elif options.multirun or arguments.asks_for_sweep():
        if options.verb != "train":
            raise UserError("--multirun goes with train. Run the other verbs one at a time.")
        _refuse(arguments, ("hydra.run",), "in a sweep. Use hydra.sweep.dir or run_dir")
        return sweep(arguments)
    else:
        if not arguments.is_job_of_sweep:
            _refuse(arguments, _IN_A_SWEEP, "in a single run. Add --multirun")
        if options.verb == "train":
            _train(arguments, project)
        else:
            _run_tool(options.verb, arguments, project, options.runs)
    return 0


def _train(arguments: Arguments, project: Project) -> None:
    cfg = _load(arguments)
    project.announce()
    with exiting_at_the_limit(cfg), importing():
        from leanloop.training.job import train_as_hydra_job

        recipe = project.recipe()
    train_as_hydra_job(cfg, arguments, recipe)


def _run_tool(verb: str, arguments: Arguments, project: Project, runs: list[str]) -> None:
    _refuse(arguments, _IN_TRAINING, f"on {verb}. Leave it out")
    if verb == "compare":  # it takes lists of values, and each of its trials has a guard
        project.announce()
        with StopRequests().listening():
            import_module("leanloop.cli.verbs.compare").main(arguments.words, project.package)
        return
    cfg = _load(arguments)
    if runs:
        with importing():
            from leanloop.cli.verbs.report import report_on_named
        report_on_named(runs, cfg)
        return
    project.announce()
    with importing():
        import_module(f"leanloop.cli.verbs.{verb}")
        recipe = project.recipe()
    run_guarded(verb, cfg, recipe)


def _load(arguments: Arguments) -> Config:
    """Before the slow imports, so that a typo fails at once and torch sees `hydra.job.env_set`."""
    cfg = config_from(arguments)
    with explaining_settings(), resolving(composed := cfg.origin.composed):
        os.environ.update(as_dict(composed.hydra.job.env_set))
    return cfg


def _refuse(arguments: Arguments, prefixes: tuple[str, ...], where: str) -> None:
    for key in arguments.keys:
        if key.replace("/", ".").startswith(_NEVER):
            raise UserError(f"{key} has no effect in leanloop. Leave it out.")
        if key.replace("/", ".").startswith(prefixes):
            raise UserError(f"{key} has no effect {where}.")
