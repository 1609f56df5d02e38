"""leanloop VERB [KEY=VALUE ...]

train      train a model; the same as python train.py
evaluate   score checkpoint=RUN, class by class
predict    label the images at data.root=PATH with checkpoint=RUN
export     write checkpoint=RUN as safetensors and ONNX
check      read every image under data.root and report what is wrong
plan       predict a training run's peak memory without doing it
compare    run KEY=a,b side by side, each in a fresh process
report     rebuild report.html for run_dir=RUN

VERB --help        list every setting as well
--cfg job          print the settings and stop
--multirun         train once for each combination of KEY=a,b
--config-dir DIR   also look for config groups in DIR
"""

import argparse
import os
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from leanloop import __version__
from leanloop.config import Config
from leanloop.console import log, log_to_terminal
from leanloop.errors import Failure, OutOfMemory, Stop, UserError, explain_system_error
from leanloop.memory.allocator import prefer_huge_pages
from leanloop.memory.budget import Room
from leanloop.memory.sizes import MIB
from leanloop.memory.tree import read_tree
from leanloop.overrides import CONFIG_DIR, announce_demo_settings, load_config, quoted, to_yaml
from leanloop.signals import StopRequests, exit_on_signals
from leanloop.sweep import sweep

REPORT_BYTES = 64 * MIB  # matplotlib and its pictures
VERBS = ("train", "evaluate", "predict", "export", "check", "plan", "compare", "report")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    exit_on_signals()
    log_to_terminal()
    prefer_huge_pages()
    try:
        return _dispatch(_parser().parse_intermixed_args(arguments))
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


def _dispatch(options: argparse.Namespace) -> int:
    overrides: list[str] = options.overrides
    if options.config_dir:
        overrides.insert(0, f"hydra.searchpath=[{quoted(os.path.abspath(options.config_dir))}]")
    if options.verb is None:
        print(__doc__, end="")
    elif options.help:
        paragraphs = (CONFIG_DIR / "config.yaml").read_text("utf-8").split("\n\n")
        print(__doc__.rstrip(), *(p for p in paragraphs if "hydra" not in p), sep="\n\n")
    elif options.cfg:
        print(to_yaml(load_config(*overrides)), end="")
    elif options.verb == "train":
        return sweep(overrides) if options.multirun else _train(overrides)
    elif options.multirun:
        raise UserError("--multirun goes with train. Run the other verbs one at a time.")
    elif not find_spec("leanloop.tools"):
        raise Failure(f"{options.verb} lives in tools/, which this copy does not have.")
    else:
        if options.verb != "compare":  # which takes lists of values
            load_config(*overrides)  # a bad setting fails before the slow imports
        tool = import_module(f"leanloop.tools.{options.verb}")
        with StopRequests().listening():
            tool.main(overrides)
    return 0


def _train(overrides: list[str]) -> int:
    cfg = load_config(*overrides)
    announce_demo_settings(cfg, overrides)
    from leanloop.recipe.loop import train
    from leanloop.run.lifetime import open_session

    with open_session(cfg, afterwards=partial(_write_report, cfg)) as run:
        if find_spec("leanloop.fit"):
            import_module("leanloop.fit.training").train_fitted(run, train)
        else:
            train(run)
    return 0


def _write_report(cfg: Config, run_dir: Path) -> None:
    if not (cfg.trainer.report and find_spec("leanloop.tools")):
        return
    try:
        # A process that is past its limit already is evidently not killed for that.
        if 0 <= Room.now(cfg.memory.limit, read_tree().held).left(0) < REPORT_BYTES:
            raise UserError("too little memory is left. leanloop report writes it.")
        import_module("leanloop.tools.report").write_report(run_dir)
    except (OSError, UserError) as problem:  # this must not change the run's exit status
        log.warning(f"No report was written: {problem}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "leanloop", usage="%(prog)s VERB [KEY=VALUE ...]", add_help=False
    )
    parser.add_argument("verb", nargs="?", choices=VERBS)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("--cfg", "-c", choices=["job"])
    parser.add_argument("--resolve", action="store_true")  # Hydra's flag; --cfg always resolves
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd")
    return parser
