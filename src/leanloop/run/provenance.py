"""Where a run came from: its command line and its git commit."""

import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from leanloop.system.console import for_shell
from leanloop.system.masking import masked_command


def command_line() -> str:
    return for_shell(*masked_command(sys.orig_argv))


def git_state() -> dict[str, Any] | None:
    """Of the working folder's repository, or else of this code's. Untracked files do not count."""
    status = ["git", "--no-optional-locks", "status", "--porcelain=2", "--branch", "-uno"]
    for folder in (Path.cwd(), Path(__file__).parent):
        with suppress(OSError, subprocess.SubprocessError):
            done = subprocess.run(status, cwd=folder, capture_output=True, timeout=10)
            if commit := re.match(rb"# branch\.oid ([0-9a-f]+)", done.stdout):
                is_dirty = any(not line.startswith(b"#") for line in done.stdout.splitlines())
                return {"commit": commit[1].decode(), "dirty": is_dirty}
    return None
