"""Rename the package, the command and every mention of them: make rename NAME=myproject"""

import keyword
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("src", "configs", "docs", "examples", "scripts", "tests", ".ci", ".github")
TEXT = (".py", ".md", ".yaml", ".yml", ".toml", ".jinja", ".sh")


def rename(new: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    old = project["name"]
    if not re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", new) or keyword.iskeyword(new):
        sys.exit("Give a name of lower-case letters, digits and underscores: NAME=myproject")
    taken = {re.split(r"[^a-z_0-9]", requirement)[0] for requirement in project["dependencies"]}
    taken |= {
        path.stem for folder in ("", "scripts", "tests") for path in (ROOT / folder).iterdir()
    }
    if new in {old, *taken, *sys.stdlib_module_names}:
        sys.exit(f"{new} is already the name of a module. Choose another NAME.")

    files = [*ROOT.iterdir(), *(file for folder in FOLDERS for file in (ROOT / folder).rglob("*"))]
    for file in files:
        if file.is_file() and (file.suffix in TEXT or file.name == "Makefile"):
            text = file.read_text("utf-8")
            if (renamed := re.sub(rf"\b{old}\b", new, text)) != text:
                file.write_text(renamed, "utf-8")
    (ROOT / "src" / old).rename(ROOT / "src" / new)
    print(f"Renamed {old} to {new}. Next: make format smoke-test, which installs the new command.")
    print(f"pip uninstall {old} removes the old one.")


if __name__ == "__main__":
    rename(sys.argv[1] if len(sys.argv) > 1 else "")
