"""`leanloop new NAME`: a project that starts as a copy of leanloop's own recipe."""

import argparse
import json
import keyword
import os
import re
import shutil
import sys
from collections.abc import Sequence
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from leanloop.system.console import for_shell, plain
from leanloop.system.errors import UserError

_LIBRARY = Path(__file__).resolve().parents[1]
_SKELETON = Path(__file__).with_name("skeleton")
# The project's own top-level names, and what it may come to import or install.
_TAKEN = (
    *("train", "configs", "scripts", "src", "tests", "outputs", "leanloop", "pytest"),
    *("accelerate", "datasets", "hydra_core", "lightning", "mlflow", "onnx", "optuna", "pillow"),
    *("pyarrow", "pyyaml", "submitit", "tensorboard", "timm", "transformers", "wandb"),
)
_GIVE_ONE = "Give its folder, wheel or git URL, as in --leanloop git+https://HOST/leanloop@COMMIT."


def main(words: Sequence[str], recipe: str) -> int:
    """`recipe` is the package to copy."""
    parser = argparse.ArgumentParser("leanloop new", description="Write a project of your own.")
    parser.add_argument(
        "folder", metavar="NAME", help="a new or empty folder; it names the package"
    )
    parser.add_argument(
        "--leanloop",
        metavar="ADDRESS",
        help="the folder, wheel or git+URL of the leanloop to depend on; by default, this one's",
    )
    options = parser.parse_args(words)
    folder = Path(os.path.abspath(os.path.expanduser(options.folder)))
    try:
        package = package_name(folder.name)
        address = given_address(options.leanloop) if options.leanloop else own_address(_LIBRARY)
        address = without_credentials(address)
        write_all(folder, project_files(package, address, recipe))
    except UserError as error:
        print(plain(str(error)), file=sys.stderr)
        return error.exit_code
    print(f"The project depends on leanloop @ {address}")
    print(f"Its training step is in src/{package}/loop.py. To try it:\n")
    print(f"    cd {plain(for_shell(str(folder)))}\n    make train")
    return 0


def package_name(folder_name: str) -> str:
    name = re.sub(r"[-_. ]+", "_", folder_name).lower()
    if not re.fullmatch(r"[a-z](\w*[a-z0-9])?", name, re.ASCII):
        raise UserError(
            f"{folder_name!r} cannot name a package. Start with a letter, and use a to z, digits "
            "and hyphens, as in my-project."
        )
    if keyword.iskeyword(name):
        raise UserError(f"{name} is a Python keyword. Choose another name, such as my-{name}.")
    # `python -m` searches the working folder, where the project's own empty folder may be.
    installed = [path for path in sys.path if os.path.abspath(path) != os.getcwd()]
    if name in (*_TAKEN, *sys.stdlib_module_names) or PathFinder.find_spec(name, installed):
        raise UserError(
            f"A package called {name} would hide another of that name. Choose another name, such "
            f"as my-{name}."
        )
    return name


def own_address(library: Path) -> str:
    """Where pip can get the leanloop in `library`. On an index, the bare name is not ours."""
    if library.parent.name == "src" and (library.parents[1] / "pyproject.toml").is_file():
        return library.parents[1].as_uri()  # a clone, whether it is installed as editable or not
    # Only the record beside this code counts. Another leanloop may be installed elsewhere.
    for installed in metadata.distributions(name="leanloop", path=[str(library.parent)]):
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
        if address := origin.get("url"):
            if vcs := origin.get("vcs_info"):
                address = f"{vcs['vcs']}+{address}@{vcs['commit_id']}"
            if subdirectory := origin.get("subdirectory"):
                address += f"#subdirectory={subdirectory}"
            return str(address)
    raise UserError(f"It is not recorded where this leanloop came from. {_GIVE_ONE}")


def given_address(text: str) -> str:
    if re.fullmatch(r"[a-z][a-z0-9+]*://\S+", text):
        return text
    path = Path(text).expanduser().resolve()
    if path.is_file() or (path / "pyproject.toml").is_file():
        return path.as_uri()
    raise UserError(f"--leanloop names no leanloop. {_GIVE_ONE}")


def without_credentials(address: str) -> str:
    """A token may pose as a user's name or a query. Only ssh needs a name, and it is no secret."""
    scheme, _, rest = address.partition("://")
    authority, slash, path = rest.partition("/")
    login, at, host = authority.rpartition("@")
    user = login.partition(":")[0] + at if scheme.endswith("ssh") else ""
    # A repository's revision follows the query, and must stay.
    query = r"\?[^#@]*" if "+" in scheme else r"\?[^#]*"
    return f"{scheme}://{user}{host}{slash}" + re.sub(query, "", path)


def project_files(package: str, address: str, recipe: str) -> dict[Path, str]:
    files = {}
    for file in _SKELETON.rglob("*.template"):  # the suffix hides them from the linters
        text = file.read_text("utf-8").replace("{{package}}", package)
        text = text.replace("{{requirement}}", json.dumps(f"leanloop @ {address}"))
        name = file.stem.replace("dot-", ".")  # copying tools often leave hidden files out
        files[file.relative_to(_SKELETON).with_name(name)] = text
    spec = find_spec(recipe)  # importing it would load torch
    assert spec and spec.origin
    source = Path(spec.origin).parent
    for file in source.rglob("*.py"):
        files[Path("src", package, file.relative_to(source))] = file.read_text("utf-8")
    return files


def write_all(folder: Path, files: dict[Path, str]) -> None:
    """All of the files or none."""
    missing = [each for each in (folder, *folder.parents) if not os.path.lexists(each)]
    try:
        if not missing and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} exists and is not an empty folder. Choose another name.")
        try:
            for name, text in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(text, "utf-8", newline="\n")
        except BaseException:
            for made in missing[-1:] or {folder / name.parts[0] for name in files}:
                _remove(made)
            raise
    except OSError as error:
        raise UserError(f"{folder} cannot be written ({error}). Choose another folder.") from None


def _remove(path: Path) -> None:
    if os.path.isfile(path):
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)
