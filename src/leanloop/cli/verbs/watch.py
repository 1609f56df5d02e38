"""leanloop watch [KEY=VALUE ...] -- COMMAND ...

Runs any command, logs its memory, and names the variable that grows. The settings are:

run_dir=FOLDER         where to write; by default a new folder under outputs/
memory.limit=8GiB      the limit in the findings' forecasts; it is not enforced
trainer.report=false   write no report.html
"""

import gc
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

from leanloop import __version__
from leanloop.memory.sizes import checked_limit, format_size
from leanloop.run.run_dir import choose_run_dir
from leanloop.store.files import write_json
from leanloop.store.outputs import new_log, own_names, refuse_foreign
from leanloop.system.console import for_shell, log
from leanloop.system.errors import Failure, UserError
from leanloop.system.masking import masked_command
from leanloop.system.signals import STOP_SIGNALS

DEFAULTS = {"run_dir": "", "memory.limit": "auto", "trainer.report": "true"}
STARTUP = Path(__file__).with_name("watch_startup")


def main(words: Sequence[str]) -> int:
    """Hydra is not used here, since the command should not wait for it to load."""
    if words and words[0] in ("--help", "-h"):
        print(__doc__, end="")
        return 0
    # The command owns standard output.
    log.handlers, log.propagate = [logging.StreamHandler(sys.stderr)], False
    log.handlers[0].setFormatter(logging.Formatter("leanloop: %(message)s"))
    log.setLevel(logging.INFO)
    try:
        settings, command = _parse(list(words))
        folder = choose_run_dir(os.path.expanduser(settings["run_dir"]), "watch").absolute()
        refuse_foreign(folder, "memory.jsonl", "summary.json")
        if "metrics.jsonl" in own_names(folder):
            raise UserError(f"{folder} holds a training run. Choose another run_dir.")
        with tempfile.TemporaryDirectory(prefix="leanloop-", ignore_cleanup_errors=True) as reports:
            return _watch(command, settings, folder, reports)
    except Failure as error:
        log.error(error)
        return error.exit_code


def _parse(words: list[str]) -> tuple[dict[str, str], list[str]]:
    if "--" not in words[:-1]:
        raise UserError("Name the command after two dashes: leanloop watch -- python train.py")
    dashes = words.index("--")
    settings = DEFAULTS | dict(word.partition("=")[::2] for word in words[:dashes])
    if unknown := settings.keys() - DEFAULTS:
        raise UserError(f"watch has no setting {min(unknown)}. It takes {', '.join(DEFAULTS)}.")
    if settings["trainer.report"].lower() not in ("true", "false"):
        raise UserError("trainer.report is true or false.")
    try:
        checked_limit(settings["memory.limit"])
    except ValueError as error:
        raise UserError(f"memory.limit: {error}.") from None
    return settings, words[dashes + 1 :]


def _watch(command: list[str], settings: dict[str, str], folder: Path, reports: str) -> int:
    began, wants_report = time.monotonic(), settings["trainer.report"].lower() == "true"
    job = _start(command, reports)
    _pass_on_signals(job)
    (folder / "summary.json").unlink(missing_ok=True)
    if wants_report:  # while the command imports on one core, so that its end need not wait
        preload = threading.Timer(0.5, import_module, ["leanloop.run.report"])
        preload.daemon = True
        preload.start()
    with new_log(folder / "memory.jsonl"):
        (folder / "memory.jsonl").touch()
        measured = _follow(job, settings["memory.limit"], folder, reports)
    code = job.wait()
    status = 128 - code if code < 0 else code  # as a shell reports a signal
    summary = {
        "format_version": 2,
        "status": "killed" if code < 0 else "failed" if code else "finished",
        "exit_status": status,
        **measured,
        "seconds": time.monotonic() - began,
        "command": for_shell(*masked_command(command)),
        "versions": {"leanloop": __version__},
    }
    if code < 0:
        summary["message"] = f"The command was ended by signal {-code} ({signal.strsignal(-code)})."
    try:
        write_json(folder / "summary.json", summary)
        if wants_report:
            from leanloop.run.report import write_report

            write_report(folder)
    except (OSError, UserError) as problem:  # this must not change the command's exit status
        log.warning(f"Cannot write to {folder}: {problem}")
    gc.freeze()  # or the exit would first collect all of matplotlib
    return status


def _start(command: list[str], reports: str) -> "subprocess.Popen[bytes]":
    source, paths = Path(__file__).parents[3], [STARTUP, os.environ.get("PYTHONPATH")]
    probe = (sys.prefix, sys.hexversion, source, reports, os.getpid())
    environment = os.environ | {
        "LEANLOOP_WATCH": os.pathsep.join(map(str, probe)),
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
    }
    try:
        return subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise UserError(f"Cannot run {command[0]}: {error.strerror}. Check the command.") from None


def _follow(job: "subprocess.Popen[bytes]", limit: str, folder: Path, reports: str) -> Any:
    """Log rows until the command ends, and return what the summary says of its memory."""
    from leanloop.memory.monitor import MemoryMonitor

    try:
        monitor = MemoryMonitor(folder / "memory.jsonl", limit=limit, pid=job.pid)
    except psutil.Error:  # it has ended already
        return {"peak_bytes": 0, "findings": []}
    if monitor.diagnosis:
        monitor.diagnosis.folder = reports
    # No guard depends on these readings, so they can be rarer than the trainer's.
    monitor.sampler.whole_share, monitor.sampler.tick_seconds = 0.005, 0.5
    began = time.monotonic()
    with monitor:
        while job.poll() is None:
            with suppress(psutil.Error, OSError):
                monitor.mark("watch", may_estimate=True)
            with suppress(subprocess.TimeoutExpired):  # a long run gets a row every ten seconds
                job.wait(min(10, max(0.25, (time.monotonic() - began) / 100)))
    found = monitor.findings
    verdict = "" if found else " No steady growth was seen."
    log.info(f"The peak was {format_size(monitor.peak_bytes)}.{verdict} The log is in {folder}")
    return {"peak_bytes": monitor.peak_bytes, "findings": found}


def _pass_on_signals(job: "subprocess.Popen[bytes]") -> None:
    """A terminal or a scheduler signals the whole group, and the command must not get it twice.

    An idle witness in the same group tells the two cases apart, by whether it dies.
    """
    if sys.platform == "win32":  # where the console's Ctrl-C reaches the command by itself
        signal.signal(signal.SIGINT, lambda number, frame: None)
        return

    def new_witness() -> "subprocess.Popen[bytes]":
        return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)

    witnesses = [new_witness()]

    def pass_on(number: int, frame: object) -> None:
        time.sleep(0.05)
        if was_for_the_group := witnesses[0].poll() is not None:
            witnesses[0] = new_witness()
        with suppress(ProcessLookupError):  # `timeout`, for one, moves to a group of its own
            if not was_for_the_group or os.getpgid(job.pid) != os.getpgrp():
                job.send_signal(number)

    for number in (*STOP_SIGNALS, signal.SIGQUIT):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, pass_on)
