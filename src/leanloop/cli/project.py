"""The project that a command is for: its recipe and its configs."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, cast

from leanloop.config.project import recipe_named_in
from leanloop.system.console import log
from leanloop.system.errors import UserError

if TYPE_CHECKING:
    from leanloop.training.recipe import Recipe

VARIABLE = "LEANLOOP_PROJECT"  # names the folder for a process that works somewhere else
_LIBRARY = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Project:
    package: str  # the recipe's
    folder: Path | None = None  # None for the recipe that comes with leanloop

    @property
    def config_path(self) -> str | None:
        if self.folder and (self.folder / "configs").is_dir():
            return str(self.folder / "configs")
        return None

    def recipe(self) -> "Recipe":
        """This imports torch, so a command calls it only once the settings are known to be sound."""
        if self.folder:
            self._check_origin(self.folder)
        return cast("Recipe", import_module(self.package))

    def announce(self) -> None:
        if self.folder:
            log.info(f"Project: {self.package}, in {self.folder}")

    @contextmanager
    def passed_on(self) -> Iterator[None]:
        """Have a sweep's jobs and a comparison's trials use this project, wherever they start."""
        before = {name: os.environ.get(name) for name in (VARIABLE, "PYTHONPATH")}
        os.environ[VARIABLE] = str(self.folder or _LIBRARY)
        if self.folder:
            paths = [str(self.folder / "src"), before["PYTHONPATH"]]
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        try:
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value

    def _check_origin(self, folder: Path) -> None:
        name = self.package.partition(".")[0]
        spec, own = find_spec(name), folder / "src" / name / "__init__.py"
        if not spec:
            raise UserError(
                f"There is no package {name} in {folder / 'src'}. Correct `recipe` under "
                "[tool.leanloop] in pyproject.toml."
            )
        if own.exists() and not (
            spec.origin and os.path.realpath(spec.origin) == os.path.realpath(own)
        ):
            raise UserError(
                f"This process has imported another {name}, from {spec.origin}. Start a new "
                "process, or rename the project's package."
            )


def find_project(default: str, folder: str | os.PathLike[str] | None = None) -> Project:
    """Without a `folder`, the nearest pyproject.toml decides. `default` is leanloop's own recipe."""
    if named := folder or os.environ.get(VARIABLE):
        root = Path(named).resolve()
        if _LIBRARY in (root, root / "src" / "leanloop"):
            return Project(default)
    else:
        here = Path.cwd()
        root = next(
            (f for f in (here, *here.parents) if os.path.isfile(f / "pyproject.toml")), here
        )
    if package := recipe_named_in(root):
        if sys.path[:1] != [source := str(root / "src")]:  # so that it need not be installed
            sys.path.insert(0, source)
        return Project(package, root)
    if named:  # leanloop's own recipe would train too, but without the project's edits
        raise UserError(
            f'{root} is no project. Its pyproject.toml needs recipe = "PACKAGE" under '
            "[tool.leanloop]."
        )
    return Project(default)
