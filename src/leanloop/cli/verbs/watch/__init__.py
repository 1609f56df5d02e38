"""leanloop watch [KEY=VALUE ...] -- COMMAND ...

Runs any command, and says which line and which variables took its memory. The settings are:

run_dir=FOLDER               where to write; by default a new folder under outputs/
memory.limit=8GiB            by default, all that is free
memory.enforce=true          send SIGTERM before the limit is passed, and exit with 3
memory.fail_on_growth=true   exit with 3 if something grows
memory.probe=false           measure from outside only, which names nothing
trainer.report=false         write no report.html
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
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from leanloop import __version__
from leanloop.cli.verbs.watch.enforcing import Enforcer
from leanloop.cli.verbs.watch.signals import pass_on_signals
from leanloop.memory.diagnosis import CAN_PROBE
from leanloop.memory.highest import listed
from leanloop.memory.monitor import MemoryMonitor
from leanloop.memory.probe import GPU_SNAPSHOT
from leanloop.memory.sizes import checked_limit
from leanloop.memory.terms import using_terms
from leanloop.run.evidence import PeakFile, keep_gpu_snapshot
from leanloop.run.live_report import LiveReport
from leanloop.run.run_dir import choose_run_dir
from leanloop.store.files import write_json
from leanloop.store.outputs import new_log, own_names, refuse_foreign
from leanloop.system.console import for_shell, log
from leanloop.system.errors import Failure, OutOfMemory, UserError
from leanloop.system.masking import masked_command

DEFAULTS: dict[str, Any] = {
    "run_dir": "",
    "memory.limit": "auto",
    "memory.enforce": False,
    "memory.fail_on_growth": False,
    "memory.probe": True,
    "trainer.report": True,
}
STARTUP = Path(__file__).with_name("startup")


class Job(NamedTuple):
    process: "subprocess.Popen[bytes]"
    settings: dict[str, Any]
    folder: Path
    news: str  # the folder that its probes write to, if it has any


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
        temporary = tempfile.TemporaryDirectory(prefix="leanloop-", ignore_cleanup_errors=True)
        with temporary as news, using_terms({"probe": "memory.probe"}):
            news = news if settings["memory.probe"] and CAN_PROBE else ""
            return _watch(command, Job(_start(command, news), settings, folder, news))
    except Failure as error:
        log.error(error)
        return error.exit_code


def _parse(words: list[str]) -> tuple[dict[str, Any], list[str]]:
    if "--" not in words[:-1]:
        raise UserError("Name the command after two dashes: leanloop watch -- python train.py")
    dashes = words.index("--")
    settings = DEFAULTS | dict(word.partition("=")[::2] for word in words[:dashes])
    if unknown := settings.keys() - DEFAULTS:
        raise UserError(f"watch has no setting {min(unknown)}. It takes {', '.join(DEFAULTS)}.")
    for key in (key for key, default in DEFAULTS.items() if isinstance(default, bool)):
        if (word := str(settings[key]).lower()) not in ("true", "false"):
            raise UserError(f"{key} is true or false.")
        settings[key] = word == "true"
    try:
        checked_limit(settings["memory.limit"])
    except ValueError as error:
        raise UserError(f"memory.limit: {error}.") from None
    return settings, words[dashes + 1 :]


def _start(command: list[str], news: str) -> "subprocess.Popen[bytes]":
    source, paths = Path(__file__).parents[4], [STARTUP, os.environ.get("PYTHONPATH")]
    probe = {
        "LEANLOOP_WATCH": f"{source}{os.pathsep}{news}",
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
    }
    try:
        return subprocess.Popen(command, env=os.environ | (probe if news else {}), close_fds=False)
    except OSError as error:
        raise UserError(f"Cannot run {command[0]}: {error.strerror}. Check the command.") from None


def _watch(command: list[str], job: Job) -> int:
    began, folder, wants_report = time.monotonic(), job.folder, job.settings["trainer.report"]
    pass_on_signals(job.process)
    (folder / "summary.json").unlink(missing_ok=True)
    if wants_report:  # while the command imports on one core, so that its end need not wait
        preload = threading.Timer(0.5, import_module, ["leanloop.run.report"])
        preload.daemon = True
        preload.start()
    with new_log(folder / "memory.jsonl"):
        (folder / "memory.jsonl").touch()
        measured = _follow(job)
    summary = {
        "format_version": 2,
        **_outcome(job.process.wait()),
        **measured,
        "seconds": time.monotonic() - began,
        "command": for_shell(*masked_command(command)),
        "versions": {"leanloop": __version__},
    }
    try:
        write_json(folder / "summary.json", summary)
        if wants_report:
            from leanloop.run.report import write_report

            write_report(folder)
    except (OSError, UserError) as problem:  # this must not change the command's exit status
        log.warning(f"Cannot write to {folder}: {problem}")
    gc.freeze()  # or the exit would first collect all of matplotlib
    has_grown = any(each["kind"].endswith("_growth") for each in summary["findings"])
    if has_grown and job.settings["memory.fail_on_growth"] and not summary["exit_status"]:
        log.error("Memory grew, so memory.fail_on_growth fails the command.")
        return OutOfMemory.exit_code
    return OutOfMemory.exit_code if "status" in measured else int(summary["exit_status"])


def _outcome(code: int) -> dict[str, Any]:
    if code >= 0:
        return {"status": "failed" if code else "finished", "exit_status": code}
    message = f"The command was ended by signal {-code} ({signal.strsignal(-code)})."
    return {"status": "killed", "exit_status": 128 - code, "message": message}  # as a shell has it


def _follow(job: Job) -> dict[str, Any]:
    """Log rows until the command ends, and return what the summary says of its memory."""
    process, settings = job.process, job.settings
    try:
        monitor = MemoryMonitor(
            job.folder / "memory.jsonl",
            limit=settings["memory.limit"],
            pid=process.pid,
            probe=settings["memory.probe"],
        )
        enforcer = Enforcer(monitor, process.pid)
    except psutil.Error:  # it has ended already
        return {"peak_bytes": 0, "peak": None, "findings": []}
    monitor.diagnosis.folder, began = job.news, time.monotonic()
    if settings["memory.enforce"]:
        monitor.on_tick = enforcer.tick
    else:  # nothing depends on the readings, so they can be rarer than the trainer's
        monitor.sampler.whole_share, monitor.sampler.tick_seconds = 0.003, 0.3
    with _with_helpers(monitor, job):
        # `Popen.wait` with a timeout would wake twenty times a second.
        (waiting := threading.Thread(target=process.wait, daemon=True)).start()
        while waiting.is_alive():
            with suppress(psutil.Error, OSError):
                monitor.mark("watch", may_estimate=True)
            waiting.join(min(10, max(0.25, (time.monotonic() - began) / 30)))
        enforcer.end_the_rest()
    peak, found = monitor.peak, monitor.findings
    measured = {"peak_bytes": peak["bytes"], "peak": peak, "findings": found}
    if enforcer.message:
        measured |= {"status": OutOfMemory.status, "message": enforcer.message}
    elif (holders := monitor.diagnosis.device_holders()) is not None:
        measured |= {"message": _of_a_full_gpu(holders, job), "device_holders": holders}
        log.error(measured["message"])
    is_calm = not (found or process.returncode)
    log.info(peak["message"] + " No steady growth was seen." * is_calm)
    log.info(f"The log is in {job.folder}")
    return measured


def _with_helpers(monitor: MemoryMonitor, job: Job) -> ExitStack:
    """The monitor runs until the stack is closed."""
    stack = ExitStack()
    helpers: list[Any] = [PeakFile(job.folder, monitor)]
    if job.settings["trainer.report"]:
        helpers.append(LiveReport(job.folder, monitor))
    if job.news:
        from leanloop.cli.verbs.watch.busy_line import BusyLine  # which needs Linux

        helpers.append(BusyLine(monitor, job.news))
    for helper in helpers:
        monitor.listeners.append(helper.tick)
        stack.callback(helper.close)
    stack.enter_context(monitor)
    return stack


def _of_a_full_gpu(holders: list[dict[str, Any]], job: Job) -> str:
    sentences = ["The GPU ran out of memory."]
    if holders:
        sentences.append(f"The largest variables there: {listed(holders)}.")
    with suppress(OSError):
        sentences.append(keep_gpu_snapshot(job.folder, Path(job.news, GPU_SNAPSHOT).read_bytes()))
    return " ".join(sentences).strip()
