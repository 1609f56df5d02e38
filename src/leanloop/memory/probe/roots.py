"""Where a walk starts: the variables of running functions and of modules."""

import gc
import re
import sys
import types
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from . import objects
from .sources import MONITOR, is_leanloops, is_users, lines_of, location

_OPTIMIZED = 1  # the flag of a function's code, whose variables are not kept in a dict
_RESUMABLE = 0x20 | 0x80 | 0x200  # those of generators and coroutines
MOST_GENERATORS = 16  # each makes the search through all objects slower
# A name from the user's code is preferred to one from a library's, unless it is this much longer.
LIBRARY_COST = 4


class Root(NamedTuple):
    name: str
    value: Any
    file: str
    line: int  # from which to look for the name
    scope: str  # the function's name, or "" in a module
    cost: int = 0
    caller: str | None = None  # for a library's function, the user's line that has called it
    is_resumable: bool = False  # whether it lives on while its function does not run


def own_roots() -> Iterator[Root]:
    """The user's modules and classes, and the variables of every running function."""
    for name in sorted(MODULES.update().users, key=lambda name: name != "__main__"):
        variables = _variables(sys.modules.get(name))
        prefix = "" if name in ("__main__", "__mp_main__") else f"{name}."
        yield from _module_roots(name, variables, prefix, object)
    for innermost in reversed(sys._current_frames().values()):
        yield from _frame_roots(reversed(list(_outward(innermost))))


def loop_roots() -> Iterator[Root]:
    """The generators and Datasets of running `for` statements, to which no variable may lead."""
    torch = _variables(sys.modules.get("torch.utils.data.dataloader"))
    loaders = [torch.get(f"_{each}DataLoaderIter") for each in ("MultiProcessing", "SingleProcess")]
    functions = (root.value for root in own_roots() if type(root.value) is types.FunctionType)
    makers = [each for each in functions if each.__code__.co_flags & _RESUMABLE][:MOST_GENERATORS]
    gc.unfreeze()
    for each in gc.get_referrers(*filter(None, loaders), *makers):  # which copies no page
        if type(each) is types.GeneratorType and each.gi_frame:
            yield from _frame_roots([each.gi_frame])
        elif any(type(each) is kind for kind in loaders):
            yield Root("dataset", vars(each).get("_dataset"), "", 1, "", LIBRARY_COST)


def error_roots(error: BaseException) -> Iterator[Root]:
    """The variables of the functions that an exception has ended."""
    frames, entry = [], error.__traceback__
    while entry:
        frames.append(entry.tb_frame)
        entry = entry.tb_next
    return _frame_roots(frames)


def library_containers(module: str) -> Iterator[tuple[Root, int]]:
    """Each registry and cache of a library's module, with its length."""
    file = _file_in(variables := _variables(sys.modules.get(module)))
    if not (is_users(file) or file.startswith(MONITOR)):
        cache = getattr(sys.modules.get("functools"), "_lru_cache_wrapper", list)
        for root in _module_roots(module, variables, f"{module}.", (*objects.CONTAINERS, cache)):
            if count := objects.length(root.value):
                yield root._replace(cost=LIBRARY_COST), count


def library_modules() -> Iterator[str]:
    """The packages that the user imports come first, and small ones before large ones."""
    sources = (lines_of(file_of(name)) for name in MODULES.update().users)
    imports = (line for lines in sources for line in lines if "import " in line)
    imported, packages = set(re.findall(r"\w+", "".join(imports))), MODULES.packages
    for package in sorted(packages, key=lambda name: (name not in imported, len(packages[name]))):
        yield from packages[package]


def file_of(module: str) -> str:
    return _file_in(_variables(sys.modules.get(module)))


class Modules:
    """The probe keeps this up to date. A snapshot that read every module would copy 30 MiB."""

    def __init__(self) -> None:
        self.users: dict[str, None] = {}  # the names of the user's own
        self.packages: dict[str, dict[str, None]] = {}  # the others' names
        self.dicts: set[int] = set()  # the addresses of all their variables
        self._count = 0

    def update(self) -> "Modules":
        if (count := len(sys.modules)) == self._count:
            return self
        # A module moves to the end once it is imported, so a few more than the new ones are read.
        newest = list(islice(reversed(sys.modules.items()), max(0, count - self._count) + 50))
        for name, module in newest:
            variables = _variables(module)
            if variables:
                self.dicts.add(id(variables))
            file = _file_in(variables)
            if (is_users(file) and not is_leanloops(file)) or name == "__main__":
                self.users[name] = None
            else:
                self.packages.setdefault(name.partition(".")[0], {})[name] = None
        self._count = count
        return self


MODULES = Modules()


def _outward(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _frame_roots(outermost_first: Iterable[types.FrameType]) -> Iterator[Root]:
    """The outermost get the first claim to an object, since they last longest."""
    caller = None
    for frame in outermost_first:
        code, file = frame.f_code, frame.f_code.co_filename
        if is_users(file) and not is_leanloops(file):
            caller = location(file, frame.f_lineno)
        if code.co_flags & _OPTIMIZED and not file.startswith(MONITOR):
            origin = (0, None) if is_users(file) else (LIBRARY_COST, caller)
            about = (
                file,
                code.co_firstlineno,
                code.co_name,
                *origin,
                bool(code.co_flags & _RESUMABLE),
            )
            for name, value in dict(frame.f_locals).items():
                yield Root(name, value, *about)


def _variables(module: Any) -> dict[str, Any]:
    """A lazy module would import itself on `vars()`."""
    is_module = objects.is_a(module, types.ModuleType)
    return vars(types.ModuleType)["__dict__"].__get__(module) if is_module else {}


def _file_in(variables: dict[str, Any]) -> str:
    file = variables.get("__file__")
    return file if type(file) is str else ""


def _module_roots(
    module: str, variables: dict[str, Any], prefix: str, kinds: Any
) -> Iterator[Root]:
    """The variables of these kinds, in a module and in its classes."""
    file, own_name = _file_in(variables), variables.get("__name__", module)
    for name, value in list(variables.items()):
        members = [(name, value)]
        if issubclass(type(value), type):
            is_own = objects.class_module(value) == own_name
            members = list(objects.class_attributes(value).items()) if is_own else []
        for key, member in members:
            if issubclass(type(member), kinds) and type(key) is str:
                is_function = type(member) is types.FunctionType
                if is_function or not key.endswith("__"):
                    path = key if member is value else f"{name}.{key}"
                    yield Root(prefix + path, member, file, 1, "")
