"""The flags that print something and stop: --help, --cfg, --info and shell completion."""

import argparse
import os
import re
from collections.abc import Sequence

import yaml
from omegaconf import OmegaConf

from leanloop.cli.project import Project
from leanloop.config.composing import CONFIG_DIR, Arguments, hydra_parser, lenient_argparse, quoted
from leanloop.config.explaining import explaining_settings
from leanloop.config.overrides import load_config, to_yaml
from leanloop.system.errors import UserError


def is_asked(options: argparse.Namespace) -> bool:
    flags = ("help", "hydra_help", "cfg", "info", "shell_completion")
    return any(getattr(options, flag) for flag in flags)


def show(
    options: argparse.Namespace,
    arguments: Arguments,
    usage: str,
    verbs: Sequence[str],
    project: Project,
) -> None:
    hydra, name = arguments.hydra(), arguments.name
    with explaining_settings(), lenient_argparse():
        if options.help:
            groups = hydra.format_config_groups(lambda group: not group.startswith("hydra"))
            settings = (CONFIG_DIR / "config.yaml").read_text("utf-8").split("\n\n")
            own = (paragraph for paragraph in settings if "hydra" not in paragraph)
            print(usage, "Choose from a group with GROUP=CHOICE:", groups, sep="\n")
            print(*own, sep="\n\n")
            if project.config_path:
                print(f"\n# {project.config_path} may change these defaults. See --cfg job.")
        elif options.hydra_help:
            hydra.hydra_help(name, hydra_parser(), options)
        elif options.shell_completion:
            _complete(arguments, verbs)
        elif options.info:
            hydra.show_info(options.info, name, arguments.quoted())
        elif options.cfg == "job":
            _show_settings(arguments, options.package, options.resolve)
        else:
            folder = load_config(*arguments.words).origin.composed.hydra.run.dir
            overrides = [*arguments.quoted(), f"hydra.run.dir={quoted(folder)}"]
            if options.resolve:  # Hydra knows these only once a job runs
                overrides.append("++hydra.runtime.output_dir=${hydra.run.dir}")
            hydra.show_cfg(name, overrides, options.cfg, options.package, options.resolve)


def _show_settings(arguments: Arguments, package: str | None, resolve: bool) -> None:
    """As a run would store them: checked, and on top of the run that it resumes."""
    text = to_yaml(load_config(*arguments.words), resolve)
    if package not in (None, "_global_"):
        value = yaml.safe_load(text)
        for key in package.split("."):
            if not isinstance(value, dict) or key not in value:
                raise UserError(f"There is no {package} to show. Leave out --package to see all.")
            value = value[key]
        is_group = isinstance(value, dict)
        text = f"# @package {package}\n{OmegaConf.to_yaml(value)}" if is_group else f"{value}\n"
    print(text, end="")


def _complete(arguments: Arguments, verbs: Sequence[str]) -> None:
    line = os.environ.get("COMP_LINE", "")
    if "query" in arguments.keys and not re.match(r"\s*\S*python", line):
        program, _, rest = line.lstrip().partition(" ")
        verb, space, rest = rest.lstrip().partition(" ")
        if not space:
            return print(*(each for each in verbs if each.startswith(verb)), sep="\n")
        os.environ["COMP_LINE"] = f"{program} {rest}"  # Hydra would take the verb for an override
    try:
        return arguments.hydra().shell_completion(arguments.name, arguments.overrides)
    except ValueError:
        raise UserError("Use --shell-completion install=bash, or zsh or fish.") from None
