"""The processes that have started this one and wait for it. A container counts them too."""

import os
from contextlib import suppress
from functools import cache

import psutil

from .measure import read_process

MARK = "LEANLOOP_LAUNCHED"  # set for a sweep's jobs and a comparison's trials
_MARKS = (MARK, "TORCHELASTIC_RUN_ID")


@cache
def launchers_bytes() -> int:
    """A launcher marks its children's environment, so it is the first ancestor without the mark."""
    held = 0
    with suppress(psutil.Error):
        process, environment = psutil.Process(), dict(os.environ)
        while any(mark in environment for mark in _MARKS) and (parent := process.parent()):
            held += read_process(parent.pid)[0].held
            process, environment = parent, parent.environ()
    return held
