"""Passing the signals that `watch` gets on to its command."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from leanloop.system.signals import STOP_SIGNALS


def pass_on_signals(job: "subprocess.Popen[bytes]") -> None:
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
