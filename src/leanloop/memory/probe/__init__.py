"""The probe: what runs inside each watched process, to name the lines and variables behind memory.

Its `thread.py` reads the process's size and stack. When `highs.py` or `growth.py` asks for it, the
process is forked by `snapshot.py`. The copy then takes a `look.py` at its own objects, through a
`census.py` of what `roots.py` leads to. `trends.py` compares the looks.

It needs Linux, and imports only the standard library, so that it runs in any environment.
"""

from typing import Any

CLONE_CALLS = {"x86_64": 56, "aarch64": 220, "riscv64": 220, "ppc64le": 120}  # their numbers
# The files in the folder that a monitor shares with its probes
NEWS, TERMS, STACK, GPU_SNAPSHOT = "news", "terms", "stack", "gpu_snapshot.pickle"
CALLED_FROM = "called from"  # ends the description of a library's local variable


def own_bytes(variables: list[dict[str, Any]]) -> int:
    return sum(each["bytes"] for each in variables if not each["what"].endswith(CALLED_FROM))
