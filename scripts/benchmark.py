"""Measure leanloop against its peers and its promises: make benchmark ARGS="loader --data photos"

Run it with nothing else going on. docs/benchmarks.md explains each figure.
"""

import argparse
import tempfile
from importlib import import_module
from pathlib import Path

import jobs  # noqa: F401  (puts this clone's src/ first)
from benchmarks.harness import Options, describe_hardware, fresh

DEFAULT = ("model", "inference", "loader")
SECTIONS = (*DEFAULT, "compiled", "recompute", "index", "monitor", "diagnosis", "predict")
SECTIONS += ("archives", "plan", "device_plan", "leaks", "cores", "accuracy", "frozen")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}, or all")
    parser.add_argument("--data", type=Path, help="any image folder; generated photos otherwise")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    sections = SECTIONS if arguments.sections == ["all"] else arguments.sections or DEFAULT
    if unknown := set(sections) - set(SECTIONS):
        parser.error(f"there is no section {', '.join(unknown)}")
    print(fresh(describe_hardware))
    for section in sections:
        print(f"\n== {section}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            options = Options(arguments.data, arguments.rounds, Path(scratch))
            import_module(f"benchmarks.{section}").run(options)


if __name__ == "__main__":
    main()
