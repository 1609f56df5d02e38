"""How a project is recognised, and how its config.yaml takes the place of leanloop's own."""

import os
import tomllib
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.default_element import ResultDefault

from leanloop.system.errors import UserError

# A project's values win over its default choices from these. The other groups hold presets.
_PARTS = ("data", "model", "task", "optimizer", "schedule", "logger")


def recipe_named_in(folder: Path) -> str | None:
    """The package under [tool.leanloop] in the folder's pyproject.toml, if it is a project's."""
    file = folder / "pyproject.toml"
    text = file.read_text("utf-8-sig", "replace") if os.access(file, os.R_OK) else ""
    if "leanloop" not in text:  # so that a fault in a stranger's file stops nothing
        return None
    try:
        table = tomllib.loads(text).get("tool", {}).get("leanloop")
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{file} cannot be read: {error}. Correct that.") from None
    if table is None:
        return None
    name = table.get("recipe") if isinstance(table, dict) else None
    if not (isinstance(name, str) and all(map(str.isidentifier, name.split(".")))):
        raise UserError(f'[tool.leanloop] in {file} names no package. Write recipe = "PACKAGE".')
    return name


def config_loader(search_path: ConfigSearchPath, config_path: str | None) -> ConfigLoaderImpl:
    is_project = config_path and recipe_named_in(Path(config_path).parent)
    return _ProjectLoader(search_path) if is_project else ConfigLoaderImpl(search_path)


class _ProjectLoader(ConfigLoaderImpl):
    """Under `defaults: [leanloop, _self_]`, Hydra would merge every group before `_self_`.

    The project's `num_workers` would then undo `experiment=low_memory`. So the presets, and the
    choices that a preset or the command line makes, are merged after it.
    """

    def _parse_overrides_and_create_caching_repo(
        self, config_name: str | None, overrides: list[str]
    ) -> Any:
        parsed, repo = super()._parse_overrides_and_create_caching_repo(config_name, overrides)
        self._name, self._overrides = config_name, parsed
        return parsed, repo

    def _compose_config_from_defaults_list(self, defaults: list[ResultDefault], repo: Any) -> Any:
        parents = {entry.config_path: entry.parent for entry in defaults}
        if project := parents.get("leanloop"):
            listed = create_defaults_list(repo, self._name, self._overrides, True, True)
            choices = listed.overrides.override_metadata.items()
            chosen = {group for group, by in choices if by.containing_config_path != project}

            def is_late(path: str | None) -> bool:
                if path and parents.get(path) == "leanloop":
                    group = path.partition("/")[0]
                    return group in chosen or group not in _PARTS
                return path in parents and is_late(parents[path])  # it goes with its includer

            late = [entry for entry in defaults if is_late(entry.config_path)]
            others = [entry for entry in defaults if entry not in late]
            end = 1 + [entry.config_path for entry in others].index(project)
            defaults = [*others[:end], *late, *others[end:]]
        return super()._compose_config_from_defaults_list(defaults, repo)
