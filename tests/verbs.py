"""`command` and `train` as in running.py, but in this process, for tests of what a verb computes."""

import io
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from running import EXACT, Result, settings

import leanloop
from leanloop import recipe
from leanloop.cli.verbs import run_guarded
from leanloop.config.schema import TERMS
from leanloop.data.seeding import keeping_threads_and_generators
from leanloop.memory.terms import using_terms
from leanloop.system.console import showing_log
from leanloop.system.errors import Interrupted, Stop


def command(verb, folder, *overrides, status=0):
    output = io.StringIO()
    with redirect_stdout(output), redirect_stderr(output), showing_log(), using_terms(TERMS):
        try:
            ended = _run(verb, [*overrides, f"run_dir={folder}"])
        except Stop as stop:
            print(stop)
            ended = stop.exit_code
    assert ended == status, output.getvalue()
    return Result(Path(folder), output.getvalue())


def train(root, folder, *overrides, **options):
    return command("train", folder, *settings(root, "loader.num_workers=0", *overrides), **options)


def _run(verb, words):
    if verb == "train":
        is_paused = leanloop.train(leanloop.load_config(*words)).summary["status"] == "interrupted"
        return Interrupted.exit_code if is_paused else 0
    first = [*EXACT, "loader.num_workers=0"] if verb in ("evaluate", "predict") else []
    with keeping_threads_and_generators():
        run_guarded(verb, leanloop.load_config(*first, *words), recipe)
    return 0
