"""Finding the code that a setting names, and building a `_target_` with it."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from hydra._internal.utils import _locate
from hydra.errors import HydraException
from hydra.utils import instantiate

from leanloop.config.schema import GIVEN, Target
from leanloop.memory.bounds import despite_the_bound, failed_allocation
from leanloop.system.errors import Failure, UserError, first_line, users_line, wants_traceback
from leanloop.system.nested import literal, with_texts


def search_working_folder() -> None:
    if os.getcwd() not in sys.path:  # an installed command does not look here by itself
        sys.path.append(os.getcwd())


def locate(setting: str, name: str, built_in: str = "") -> Any:
    """What `package.module.name` names. `built_in` lists the setting's other choices."""
    if name == GIVEN:
        part = "model" if setting.startswith("model") else "datasets"
        raise UserError(f"This run got its {part} from Python. Pass {part}=... again.")
    search_working_folder()
    try:
        return _locate(name)
    except (ImportError, ValueError) as error:
        if isinstance(error.__cause__, Failure):
            raise error.__cause__ from None
        if wants_traceback():
            raise
        raise UserError(
            f"{setting}={name} cannot be imported ({first_line(error.__cause__ or error)}). "
            f"Use {built_in and f'{built_in} or '}a path such as package.module.function."
        ) from None


def locate_target(setting: str, spec: Target) -> Any:
    if not isinstance(name := spec.get("_target_"), str):
        raise UserError(f"{setting} needs a _target_, such as package.module.Class.")
    return locate(f"{setting}._target_", name)


def build(
    setting: str,
    spec: Target,
    *arguments: Any,
    default_kwargs: Mapping[str, Any] | None = None,
    optional_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Call a `_target_` with its own arguments, and with the `default_kwargs` that it has a name for.

    One that takes any keyword is first tried with `optional_kwargs` as well.
    """
    takes = parameters(locate_target(setting, spec))
    added = {k: v for k, v in (default_kwargs or {}).items() if k in takes and k not in spec}
    is_open = any(each.kind is each.VAR_KEYWORD for each in takes.values())
    with blaming(setting, f"{spec['_target_']} cannot be built"):
        # The settings are resolved already, and `_partial_` would leave us with no object.
        make: Callable[..., Any] = instantiate(
            with_texts(spec, literal), _partial_=True, _convert_="all"
        )
        if is_open and optional_kwargs:
            with suppress(TypeError, ValueError):
                return make(*arguments, **{**optional_kwargs, **added})
        return despite_the_bound(lambda: make(*arguments, **added))


def parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # a built-in need not tell
        return {}


@contextmanager
def blaming(setting: str, what: str) -> Iterator[None]:
    """An error in the code that a setting names, as one line with its place in that code."""
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, HydraException) and cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, Failure) or failed_allocation(cause) or wants_traceback():
            raise cause from cause.__cause__
        raise UserError(
            f"{what} ({type(cause).__name__}{users_line(cause)}: {first_line(cause)}). "
            f"Check the {setting} settings. HYDRA_FULL_ERROR=1 shows the traceback."
        ) from None
