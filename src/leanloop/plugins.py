"""Finding the code that a setting names, as in `package.module.function`."""

import os
import sys
from importlib import import_module
from typing import Any

from leanloop.errors import UserError


def locate(setting: str, name: str, built_in: str) -> Any:
    """`built_in` lists the setting's other choices, for the error message."""
    if os.getcwd() not in sys.path:  # an installed command does not look here by itself
        sys.path.append(os.getcwd())
    module, _, attribute = name.rpartition(".")
    try:
        return getattr(import_module(module or name), attribute)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"{setting}={name} cannot be imported ({error}). "
            f"Use {built_in} or a path such as package.module.function."
        ) from None
