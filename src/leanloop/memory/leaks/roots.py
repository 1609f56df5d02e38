"""Where a walk starts: the variables of live frames and of modules."""

import linecache
import re
import site
import sys
import sysconfig
import types
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

from . import objects, threads

_PATHS = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts"))
_LIBRARIES = (*_PATHS, *site.getsitepackages(), site.getusersitepackages(), "<frozen")
_OPTIMIZED = 1  # the flag of a function's code, whose variables are not kept in a dict
_CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
# A name from the user's code is preferred to one from a library's, unless it is this much longer.
LIBRARY_COST = 4


class Root(NamedTuple):
    name: str
    value: Any
    file: str
    line: int  # from which to look for the name
    scope: str  # the function's name, or "" in a module
    cost: int = 0


@cache
def is_users(file: str) -> bool:
    return bool(file) and not file.startswith((*_LIBRARIES, threads.MONITOR))


def file_of(module: str) -> str:
    return _file_in(_variables(sys.modules.get(module)))


def own_roots() -> Iterator[Root]:
    """The user's modules and classes, and the variables of every running function."""
    for name in sorted(_known_modules().users, key=lambda name: name != "__main__"):
        variables = _variables(sys.modules.get(name))
        prefix = "" if name in ("__main__", "__mp_main__") else f"{name}."
        yield from _module_roots(name, variables, _file_in(variables), prefix)
    yield from frame_roots()


def frame_roots(leave_out: Collection[int] = ()) -> Iterator[Root]:
    """`leave_out` has the addresses of frames."""
    for frame in threads.frames():
        code = frame.f_code
        if code.co_flags & _OPTIMIZED and id(frame) not in leave_out:
            place = code.co_filename, code.co_firstlineno, code.co_name
            for name, value in threads.variables_of(frame).items():
                yield Root(name, value, *place, 0 if is_users(place[0]) else LIBRARY_COST)


def library_containers(module: str) -> Iterator[tuple[Root, int]]:
    """Each registry and cache of a library's module, with its length."""
    file = _file_in(variables := _variables(sys.modules.get(module)))
    if not (is_users(file) or file.startswith(threads.MONITOR)):
        for root in _module_roots(module, variables, file, f"{module}.", with_functions=False):
            if count := objects.length(root.value):
                yield root._replace(cost=LIBRARY_COST), count


def library_modules() -> Iterator[str]:
    """The packages that the user imports come first, and small ones before large ones."""
    sources = (linecache.getlines(file_of(name)) for name in list(_known_modules().users))
    imports = (line for lines in sources for line in lines if "import " in line)
    imported, packages = set(re.findall(r"\w+", "".join(imports))), _known_modules().packages
    for package in sorted(packages, key=lambda name: (name not in imported, len(packages[name]))):
        yield from list(packages[package])


def running_code() -> tuple[list[tuple[str, int]], tuple[str, ...]]:
    """The user's running functions with their lines, innermost last, and the names of all."""
    codes = [(frame.f_code, frame.f_lineno) for frame in threads.frames()]
    users = [(code.co_name, line) for code, line in codes if is_users(code.co_filename)]
    return users, tuple({code.co_name for code, _ in codes})


def module_dicts() -> set[int]:
    return _known_modules().dicts


@dataclass
class _Modules:
    count: int = 0
    users: dict[str, None] = field(default_factory=dict)  # the names of the user's own
    packages: dict[str, dict[str, None]] = field(default_factory=dict)  # the others' names
    dicts: set[int] = field(default_factory=set)  # the addresses of all their variables


_MODULES = _Modules()


def _known_modules() -> _Modules:
    """Only the newest are read. After a fork, touching them all would copy 30 MiB of pages."""
    count = len(sys.modules)
    # A module moves to the end once it is imported, so a few more than the new ones are read.
    newest = list(islice(reversed(sys.modules.items()), max(0, count - _MODULES.count) + 50))
    for name, module in newest:
        variables = _variables(module)
        _MODULES.dicts |= {id(variables)} if variables else set()
        if is_users(_file_in(variables)) or name == "__main__":
            _MODULES.users[name] = None
        else:
            _MODULES.packages.setdefault(name.partition(".")[0], {})[name] = None
    _MODULES.count = count
    return _MODULES


def _variables(module: Any) -> dict[str, Any]:
    """A lazy module would import itself on `vars()`."""
    is_module = objects.is_a(module, types.ModuleType)
    return vars(types.ModuleType)["__dict__"].__get__(module) if is_module else {}


def _file_in(variables: dict[str, Any]) -> str:
    file = variables.get("__file__")
    return file if type(file) is str else ""


def _module_roots(
    module: str, variables: dict[str, Any], file: str, prefix: str, with_functions: bool = True
) -> Iterator[Root]:
    def is_wanted(name: Any, value: Any) -> bool:
        is_code = not with_functions and objects.is_a(value, _CODE)
        return type(name) is str and not is_code and not name.endswith("__")

    for name, value in list(variables.items()):
        if not objects.is_a(value, type):
            if is_wanted(name, value):
                yield Root(prefix + name, value, file, 1, "")
        elif objects.class_module(value) == variables.get("__name__", module):
            for key, member in list(objects.class_attributes(value).items()):
                if is_wanted(key, member) or (with_functions and type(member) is _CODE[0]):
                    yield Root(f"{prefix}{name}.{key}", member, file, 1, "")
