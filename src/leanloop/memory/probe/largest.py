"""The variables that hold the most, each under the name that says best where the memory is."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from .census import Census, Node
from .naming import Name, as_written, name_of

MOST_VARIABLES, LEAST_BYTES = 8, 2**19
HOST, DEVICE = ("bytes", "shared"), ("device",)


def largest(census: Census, measures: tuple[str, ...]) -> dict[int, dict[str, Any]]:
    """By their keys, the largest first."""

    def size(node: Node) -> float:
        return sum(map(node.total, measures))

    def narrowed(node: Node) -> Iterator[Node]:
        """`self.outputs` says more than `self`, but `model` more than each of its layers."""
        main_parts = [each for each in parts[id(node)] if size(each) >= size(node) / 5]
        if sum(map(size, main_parts)) < 0.8 * size(node):
            yield node
        else:
            yield from (inner for each in main_parts for inner in narrowed(each))

    parts: dict[int | None, list[Node]] = defaultdict(list)
    for node in census.parts():
        if size(node) >= LEAST_BYTES:
            parts[id(node.parent) if node.parent else None].append(node)
    innermost = sorted((each for root in parts[None] for each in narrowed(root)), key=size)
    chosen = {id(node): node for node in map(as_written, innermost[-2 * MOST_VARIABLES :])}
    nodes = sorted(chosen.values(), key=size, reverse=True)[:MOST_VARIABLES]
    return {node.key: entry(name_of(node, node), size(node)) for node in nodes}


def entry(name: Name, size: float) -> dict[str, Any]:
    return {
        "expression": name.culprit,
        "bytes": int(size),
        "what": name.what,
        "location": name.location,
    }
