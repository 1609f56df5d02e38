"""`leanloop watch` puts this folder on PYTHONPATH, so each Python runs this file first.

It may be any Python, with any packages. Afterwards it has no more modules than it had before.
"""

import os
import sys


def _start_the_probe() -> None:
    source, _, folder = os.environ.get("LEANLOOP_WATCH", "").partition(os.pathsep)
    if not folder or sys.version_info < (3, 11):
        return
    path, modules = sys.path[:], dict(sys.modules)
    standard = os.path.dirname(os.__file__)
    sys.path[:] = [standard, *(each for each in path if each.endswith("lib-dynload")), source]
    try:
        from leanloop.memory.probe import watched

        watched.start(folder, hidden=[m for name, m in sys.modules.items() if name not in modules])
    except (ImportError, OSError):  # as in a Python that was built without ctypes
        pass
    finally:
        sys.path[:] = path
        # The program's own glob.py, say, would otherwise lose to the one that is imported already.
        for name in sys.modules.keys() - modules.keys():
            del sys.modules[name]


_start_the_probe()
# The environment's own sitecustomize runs next. If there is none, Python ignores the ImportError.
sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
del sys.modules[__name__]
__import__(__name__)
