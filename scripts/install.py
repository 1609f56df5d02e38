"""Install this clone with its development extras, unless it is installed as it now stands."""

import hashlib
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"{sys.executable} is older than Python 3.11. Run make with PYTHON=another.")
    state = hashlib.sha256(sys.prefix.encode() + (ROOT / "pyproject.toml").read_bytes())
    # In a virtual environment the stamp goes away with what it vouches for.
    home = Path(sys.prefix) if Path(sys.prefix).is_relative_to(ROOT) else ROOT / "build"
    stamp = home / f".installed-{state.hexdigest()[:16]}"
    if not stamp.exists():
        print(f"Installing into {sys.prefix}", flush=True)
        pip = [sys.executable, "-m", "pip", "install", "-e", f"{ROOT}[dev]"]
        if status := subprocess.call(pip):
            return status
        home.mkdir(exist_ok=True)
        stamp.touch()
    print(f"Using {sys.executable}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
