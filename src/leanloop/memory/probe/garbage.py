"""Reference cycles that no variable leads to, and that the collector has not freed.

They are found as the collector finds them, by counting references. Running the collector itself
would run their finalizers, which may delete the program's files.
"""

import gc
import sys
import types
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from . import objects, roots
from .naming import Name, class_location, plural
from .sources import is_users, location

NEWEST = 60_000  # of each generation's objects are examined
SAMPLE = 100  # of each class's objects are weighed
BYTES_A_BLOCK = 100  # listing all objects copies about so much for each that Python has allocated
MOST_BLOCKS = 4_000_000


def can_afford(size: int) -> bool:
    return sys.getallocatedblocks() < min(MOST_BLOCKS, size / BYTES_A_BLOCK)


def find(
    is_spent: Callable[[], bool], is_collector_on: bool
) -> tuple[dict[str, float], Name] | None:
    """Its sizes by measure, and whose it is."""
    by_class: dict[int, list[Any]] = defaultdict(list)
    for each in _unreachable():
        by_class[id(type(each))].append(each)
    sizes, by_noun = Counter[str](), Counter[str]()
    inspector, seen = objects.Inspector(), set[int]()
    for members in by_class.values():
        sample = objects.sample_of(members, SAMPLE)
        for each in sample:
            for holder, own in _weigh(each, inspector, seen):
                scaled = {measure: n * len(members) / len(sample) for measure, n in own.items()}
                sizes.update(scaled)
                by_noun[plural(holder)] += int(sum(scaled.values()))
        if is_spent():
            return None
    if not by_class:
        return None
    culprit, place = _owner(by_class)
    what = f"cyclic garbage, mostly {max(by_noun, key=by_noun.__getitem__)}"
    return dict(sizes), Name(culprit, place, what, ["garbage" if is_collector_on else "gc off"])


def _unreachable() -> list[Any]:
    """Any reference from outside the examined objects keeps one alive, so none is named wrongly."""
    examined = gc.get_objects(0)[-NEWEST:]  # first, or this list would be among them
    examined += gc.get_objects(1)[-NEWEST:] + gc.get_objects(2)[-NEWEST:]
    examined.append([])  # whose count shows how many references are this function's own
    inside = Counter(map(id, gc.get_referents(*examined)))
    counts = list(map(sys.getrefcount, examined))
    ours = counts[-1]
    undecided = dict(zip(map(id, examined), examined, strict=True))
    alive = [each for each, n in zip(examined, counts, strict=True) if n > ours + inside[id(each)]]
    while alive:
        reached = [undecided.pop(id(each)) for each in alive if id(each) in undecided]
        alive = gc.get_referents(*reached)
    return list(undecided.values())


def _weigh(value: Any, inspector: objects.Inspector, seen: set[int]) -> list[tuple[Any, Any]]:
    """With the parts that the collector does not list, such as arrays and a tensor's storage."""
    found: list[tuple[Any, dict[str, float]]] = []
    waiting = [(value, value, 1.0)]
    while waiting and len(found) < 50:
        each, holder, count = waiting.pop()
        address = each.address if type(each) is objects.Storage else id(each)
        if address in seen:
            continue
        seen.add(address)
        contents = inspector.contents(each)
        found.append((holder, {key: size * count for key, size in contents.sizes.items()}))
        count *= contents.scale or 1
        for _, child in contents.children:
            if type(child) is objects.Storage:
                waiting.append((child, holder, count))
            elif not gc.is_tracked(child) and sys.getrefcount(child) < objects.COMMON:
                waiting.append((child, child, count))
    return found


def _owner(by_class: dict[int, list[Any]]) -> tuple[str, str | None]:
    """The commonest of the user's functions and classes in the cycles, or else of a library's."""
    owners = Counter[tuple[bool, str, Any]]()
    for members in by_class.values():
        kind = type(members[0])
        if kind in (types.FunctionType, types.FrameType):
            for each in members:
                code = each.__code__ if kind is types.FunctionType else each.f_code
                owners[is_users(code.co_filename), code.co_qualname, code] += 1
        elif (module := objects.class_module(kind)) not in ("builtins", "torch", "numpy"):
            is_own = module == "__main__" or is_users(roots.file_of(module))
            owners[is_own, objects.class_name(kind), module] += len(members)
    if not owners:
        return plural(max(by_class.values(), key=len)[0]), None
    most = max(owners.values())
    _, name, origin = max(owners, key=lambda key: (key[0] and owners[key] > most / 50, owners[key]))
    if type(origin) is str:
        return name, class_location(roots.file_of(origin), name)
    return name, location(origin.co_filename, origin.co_firstlineno)
