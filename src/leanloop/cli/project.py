"""The project that a command is for: its recipe and its configs."""

import os
import sys
import tomllib
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, cast

from leanloop.system.errors import UserError

if TYPE_CHECKING:
    from leanloop.training.recipe import Recipe

VARIABLE = "LEANLOOP_PROJECT"  # for the jobs of a sweep, whose working folder may be anywhere


@dataclass(frozen=True)
class Project:
    package: str  # the recipe's
    folder: Path | None = None  # None for the recipe that comes with leanloop

    @property
    def config_path(self) -> str | None:
        has_configs = self.folder and (self.folder / "configs").is_dir()
        return str(self.folder / "configs") if self.folder and has_configs else None

    def recipe(self) -> "Recipe":
        """This imports torch, so a command calls it only once the settings are known to be sound."""
        return cast("Recipe", import_module(self.package))

    def pass_on(self) -> None:
        """Have the processes that this one starts find the same project."""
        if self.folder:
            paths = [str(self.folder / "src"), os.environ.get("PYTHONPATH")]
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
            os.environ[VARIABLE] = str(self.folder)


def find_project(default: str, start: str | os.PathLike[str] | None = None) -> Project:
    """The nearest pyproject.toml may name a recipe, under [tool.leanloop]."""
    here = Path(start or os.environ.get(VARIABLE) or ".").resolve()
    files = (folder / "pyproject.toml" for folder in (here, *here.parents))
    file = next(filter(os.path.isfile, files), None)
    text = file.read_text("utf-8-sig", "replace") if file else ""
    if not file or "[tool.leanloop]" not in text:
        return Project(default)
    try:
        package = str(tomllib.loads(text)["tool"]["leanloop"]["recipe"])
    except (tomllib.TOMLDecodeError, KeyError) as error:
        raise UserError(
            f'{file} cannot be read ({error}). [tool.leanloop] needs recipe = "PACKAGE".'
        ) from None
    if (source := str(file.parent / "src")) not in sys.path:  # so that it need not be installed
        sys.path.insert(0, source)
    return Project(package, file.parent)
