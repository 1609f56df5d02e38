"""Install this clone, unless it is installed as it now stands.

python scripts/install.py        what training needs
python scripts/install.py dev    also the extras, and the tools for testing and linting
"""

import hashlib
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main(words: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"{sys.executable} is older than Python 3.11. Run make with PYTHON=another.")
    if words not in ([], ["dev"]):
        sys.exit(__doc__)
    is_dev = bool(words)
    state = hashlib.sha256(sys.prefix.encode() + (ROOT / "pyproject.toml").read_bytes())
    # In a virtual environment the stamp goes away with what it vouches for.
    home = Path(sys.prefix) if Path(sys.prefix).is_relative_to(ROOT) else ROOT / "build"
    has_all = home / f".installed-{state.hexdigest()[:16]}"
    stamp = has_all if is_dev else has_all.with_suffix(".training")
    if not (stamp.exists() or has_all.exists()):
        print(f"Installing into {sys.prefix}", flush=True)
        pip = [sys.executable, "-m", "pip", "install", "-e", f"{ROOT}{'[dev]' * is_dev}"]
        # Most modules are never imported, and Python compiles the others when they first are.
        if not sys.dont_write_bytecode:
            pip.append("--no-compile")
        if status := subprocess.call(pip):
            return status
        home.mkdir(exist_ok=True)
        stamp.touch()
    print(f"Using {sys.executable}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
