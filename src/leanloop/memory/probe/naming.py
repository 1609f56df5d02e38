"""A variable as its author would write it, with what it is and where it is. Never a value."""

import re
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import CALLED_FROM, objects, roots
from .census import Node
from .sources import is_users, lines_of, location


class Name(NamedTuple):
    culprit: str
    location: str | None
    what: str  # such as "a list of 900 tensors; class Photos"
    traits: list[str]  # the classes around it and inside it, which decide the advice


def name_of(variable: Node, node: Node) -> Name:
    lineage, inside = variable.lineage(), list(_inside(node))
    path, place, owner = _path(lineage)
    traits = [objects.class_name(type(each.value)) for each in (*lineage[:-1], *inside)]
    traits += [each.trait for each in inside if each.trait]
    traits += ["hook" for each in lineage if each.label and "_hooks" in _attribute(each)]
    traits += ["dataset" for each in lineage[:-1] if _is_dataset(each.value)]
    traits += ["mapping"] * objects.is_a(node.value, dict)
    what, where, root = _describe(node) + owner, _locate(*place), variable.root
    if root.caller and not is_users(place[0]):
        what, where = f"{what}; in {root.scope}() at {where}, {CALLED_FROM}", root.caller
    return Name(path, where, what, list(dict.fromkeys(traits)))


def as_written(node: Node) -> Node:
    """The holder of a list's item, or of a part that adds nothing to the holder's name."""
    while node.parent:
        added = _path(node.lineage())[0].removeprefix(_path(node.parent.lineage())[0])
        if not re.fullmatch(r"(\[[\d.]+\])?", added):
            break
        node = node.parent
    return node


def class_location(file: str, name: str) -> str | None:
    return _locate(file, f"class {name}", "")


def plural(value: Any) -> str:
    return f"{_noun(value)}s"


def _path(lineage: list[Node]) -> tuple[str, tuple[str, Any, str], str]:
    """It stops at a library's private attribute, and starts anew where the user's code does."""
    root = lineage[0].root
    path, owner = root.name, ""
    place: tuple[str, Any, str] = root.file, root.line, root.name.rpartition(".")[2]
    is_inside = False  # a library's object
    for number, node in enumerate(lineage[1:], 1):
        holder, before = lineage[number - 1].value, _attribute(lineage[number - 1])
        kind, name = node.label or ("", "")
        file = roots.file_of(objects.class_module(type(holder)))
        if kind == "closure" and is_users((code := holder.__code__).co_filename):
            path, place, is_inside = name, (code.co_filename, -code.co_firstlineno, name), False
        elif (
            (frame := objects.suspended_frame(holder))
            and kind == "local"
            and is_users((code := frame.f_code).co_filename)
        ):
            path, place, is_inside = name, (code.co_filename, code.co_firstlineno, name), False
        elif kind == "attribute" and name in objects.MODULE_DICTS:
            continue
        elif kind == "attribute" and _is_own_attribute(holder, name, file):
            class_name = objects.class_name(type(holder))
            path, is_inside = f"{'self' if is_inside else path}.{name}", False
            place, owner = (file, f"class {class_name}", f"self.{name}"), f"; class {class_name}"
        elif is_inside or kind in ("", "closure", "local") or _attribute(node).startswith("_"):
            is_inside = True
        elif kind == "attribute" or (before in objects.MODULE_DICTS and str.isidentifier(name)):
            path += f".{name}"
        elif before in objects.MODULE_DICTS and str.isdecimal(name):  # of an nn.Sequential
            path += f"[{name}]"
        else:
            path += f"[{_key(holder, name, {place[0], root.file})}]"
    return path, place, owner


def _attribute(node: Node) -> str:
    kind, name = node.label or ("", "")
    return name if kind == "attribute" and type(name) is str else ""


def _is_own_attribute(holder: Any, name: Any, file: str) -> bool:
    """A user's subclass of a library's class has the library's private attributes too."""
    is_own = is_users(file) or objects.class_module(type(holder)) == "__main__"
    is_private = type(name) is not str or (name.startswith("_") and name not in _source(file))
    return is_own and not is_private


def _key(container: Any, key: Any, files: set[str]) -> str:
    """A key is shown only if the code spells it out, since any other is the user's data."""
    if not objects.is_a(container, dict):
        return str(key)
    is_word = type(key) is str and re.fullmatch(r"[\w/. @-]{1,40}", key)
    is_code = is_word and any(
        re.search(rf"""['"(, ]{re.escape(key)}['"=]""", _source(f)) for f in files
    )
    return f'"{key}"' if is_code else "..."


def _source(file: str) -> str:
    return "".join(lines_of(file))


def _locate(file: str, start: int | str, name: str) -> str | None:
    """The line that binds `name`, from a line or a text on. A negative line searches backward."""
    lines = list(enumerate(lines_of(file), 1))
    if isinstance(start, str):
        start = next((n for n, line in lines if re.match(rf"\s*{start}\b", line)), 1)
    if not name:
        return location(file, start) if lines else None
    name = re.escape(name)
    binds = re.compile(rf"(?<![\w.]){name}\b(\s*,\s*[\w.]+)*\s*(:[^=]+)?=(?!=)|def {name}\b")
    candidates = lines[:-start][::-1] if start < 0 else lines[start - 1 :]
    number = next((n for n, line in candidates if binds.search(line)), abs(start))
    return location(file, number) if lines else None


def _inside(node: Node | None) -> Iterator[Node]:
    """It, its heaviest part, that one's heaviest part, and so on."""
    for _ in range(8):
        if node:
            yield node
            node = node.heaviest


def _describe(node: Node) -> str:
    value, count = node.value, objects.length(node.value)
    if objects.is_cache(value):
        return f"a functools cache of {count:,} results"
    noun = _noun(value)
    text = f"{'an' if noun[0] in 'aeiouAEIOU' else 'a'} {noun}"
    if not count:
        return text + " with its graph" * any(each.trait == "graph" for each in _inside(node))
    item = objects.sample_of(value, 2)[-1]
    item = item[1] if objects.is_a(value, dict) else item
    return f"{text} of {count:,} {_noun(item) if item is not None else 'item'}{'s' * (count > 1)}"


def _noun(value: Any) -> str:
    name = objects.class_name(type(value))
    return {"Tensor": "tensor", "ndarray": "array", "str": "string", "bytes": "byte string"}.get(
        name, name
    )


def _is_dataset(value: Any) -> bool:
    methods = (objects.class_attributes(kind) for kind in objects.ancestors(type(value)))
    is_module = objects.is_a(value, getattr(sys.modules.get("torch.nn"), "Module", ()))
    return not is_module and any(
        type(each.get(name)) is types.FunctionType
        for each in methods
        for name in ("__getitem__", "load")
    )
