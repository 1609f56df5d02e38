"""`leanloop watch` puts this folder on PYTHONPATH, so each Python runs this file first."""

import os
import sys


def _start() -> None:
    settings = os.environ.get("LEANLOOP_WATCH", "").split(os.pathsep)
    # Another environment may lack the probe's imports. It is then watched from outside only.
    if settings[:2] != [sys.prefix, str(sys.hexversion)]:
        return
    source, folder, reader = settings[2:]
    sys.path.insert(0, source)
    try:
        from leanloop.memory.leaks import probe

        probe.attach(folder, int(reader))
    except ImportError:
        pass
    finally:
        del sys.path[0]


def _run_the_hidden_one() -> None:
    """This file must not take the place of a sitecustomize that the environment has."""
    here, me = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [path for path in sys.path if path != here]
    try:
        __import__(__name__)
    except ImportError:
        sys.modules[__name__] = me


_start()
_run_the_hidden_one()
