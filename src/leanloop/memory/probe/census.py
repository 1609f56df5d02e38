"""A sampled walk over the objects of this process, and how much each variable holds."""

import math
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from typing import Any

from . import objects, roots
from .objects import Label, Storage
from .roots import Root

MOST_OBJECTS = 30_000
_AT_ONCE = -(10**6)  # a cost
LARGE_ATOM = 4096  # a smaller string or number just counts toward whatever holds it


class Node:
    """An object, under the first and so the shortest path that has reached it."""

    __slots__ = (
        *("branch", "count", "heaviest", "label", "old", "own", "parent", "root", "scale"),
        *("shared_from", "sizes", "trait", "value"),
    )

    def __init__(self, value: Any, root: Root, parent: "Node | None", label: Label) -> None:
        self.value, self.root, self.parent, self.label = value, root, parent, label
        self.scale: float = 0  # if its children are a sample, how many items each stands for
        # The sampled items that it is part of, outermost first, each with its scale.
        self.branch: tuple[tuple[int, float], ...] = ()
        if parent:
            self.branch = (
                (*parent.branch, (id(self), parent.scale)) if parent.scale else parent.branch
            )
        # How many of those it belongs to alone, if the walk has also come to it from elsewhere.
        self.shared_from: int | None = None
        self.count: float = 1  # how many objects it stands for
        self.sizes: dict[str, float] = {}  # of all those and all below them, once the walk is done
        self.own: float = 0  # the weight of this one object
        self.old: float = 0  # how much of its whole weight an earlier walk had seen
        self.heaviest: Node | None = None
        self.trait = ""

    @property
    def address(self) -> int:
        return self.value.address if type(self.value) is Storage else id(self.value)

    @property
    def key(self) -> int:
        """The same in the next walk, even if the variable is bound to a new object by then."""
        if not self.parent:
            return hash((self.root.name, self.root.file, self.root.scope))
        kind, name = self.label or ("inner", None)
        return hash((id(self.parent.value), kind, name if objects.is_atom(name) else id(name)))

    @property
    def is_attribute(self) -> bool:
        return bool(self.label and self.label[0] == "attribute")

    def total(self, measure: str) -> float:
        return self.sizes.get(measure, 0)

    def weight(self) -> float:
        return sum(self.sizes.values())

    def lineage(self) -> list["Node"]:
        """From the root down to this one."""
        nodes = [self]
        while parent := nodes[-1].parent:
            nodes.append(parent)
        return nodes[::-1]


class Census:
    """It keeps its objects alive and writes to their pages, so it belongs in a snapshot."""

    def __init__(self, starts: Iterable[Root], favoured: Container[int] = ()) -> None:
        """What is inside the variables with the `favoured` keys is walked before all else."""
        self._favoured = favoured
        self.is_late = False  # whether it was cut short
        self._nodes: list[Node] = []
        self._aliases: list[tuple[Node, Node]] = []  # a second name, and the node of its object
        self._seen: dict[int, Node | None] = dict.fromkeys(roots.MODULES.update().dicts)
        self._waiting: dict[int, deque[Node]] = defaultdict(deque)
        for root in starts:
            if not objects.holds_nothing(root.value):
                self._waiting[root.cost].append(Node(root.value, root, None, None))

    def take(self, is_spent: Callable[[], bool]) -> None:
        inspector = objects.Inspector()
        while self._waiting and len(self._nodes) < MOST_OBJECTS and not is_spent():
            queue = self._waiting[cost := min(self._waiting)]
            node = queue.popleft()
            if not queue:
                del self._waiting[cost]
            if self._is_new(node):
                with suppress(TypeError, ValueError, AttributeError, LookupError, RuntimeError):
                    self._open(node, inspector.contents(node.value), cost)
        self.is_late = is_spent()
        for node in self._nodes:
            _scale_up(node)
        for node in reversed(self._nodes):
            _add_to_parent(node)

    def variables(self) -> Iterator[tuple[Node, Node]]:
        """Each name that is not inside a sample, with the node that has its sizes."""
        for name, node in (*((node, node) for node in self._nodes), *self._aliases):
            if not name.branch and (name.label or not name.parent):
                yield name, node

    def parts(self) -> Iterator[Node]:
        """Each object that is not inside a sample, under its first name."""
        return (node for node in self._nodes if not node.branch)

    def samples(self) -> Iterator[Node]:
        """The long containers."""
        return (node for node in self._nodes if node.scale and not node.branch)

    def large_objects(self) -> set[tuple[int, float]]:
        """Their addresses and sizes, by which a later walk knows them again."""
        return {(node.address, node.own) for node in self._nodes if node.own >= LARGE_ATOM}

    def count_as_old(self, large_objects: set[tuple[int, float]]) -> None:
        for node in reversed(self._nodes):
            if node.own >= LARGE_ATOM and (node.address, node.own) in large_objects:
                node.old += node.own * node.count
            if node.parent:
                node.parent.old += node.old

    def _is_new(self, node: Node) -> bool:
        if (address := node.address) not in self._seen:
            self._seen[address] = node
            self._nodes.append(node)
            return True
        if first := self._seen[address]:
            common = sum(a == b for a, b in zip(first.branch, node.branch, strict=False))
            if common < (len(first.branch) if first.shared_from is None else first.shared_from):
                first.shared_from = common
            if not node.branch:
                self._aliases.append((node, first))
        return False

    def _open(self, node: Node, contents: objects.Contents, cost: int) -> None:
        node.sizes, node.scale, node.trait = dict(contents.sizes), contents.scale, contents.trait
        atoms, cost = 0, _AT_ONCE if cost >= 0 and node.key in self._favoured else cost
        for label, child in contents.children:
            if objects.is_atom(child) and (size := sys.getsizeof(child)) < LARGE_ATOM:
                atoms += size if sys.getrefcount(child) < objects.COMMON else 0
            elif not objects.holds_nothing(child):
                self._waiting[cost + _cost_of(label)].append(Node(child, node.root, node, label))
        if atoms:
            node.sizes["bytes"] = node.sizes.get("bytes", 0) + atoms * (node.scale or 1)
        node.own = node.weight()


def _cost_of(label: Label) -> int:
    if label and label[0] == "attribute" and str(label[1]) in objects.MODULE_DICTS:
        return 0
    is_private = label and label[0] == "attribute" and str(label[1]).startswith("_")
    return 2 if is_private or not label else 1


def _scale_up(node: Node) -> None:
    if node.shared_from is not None:  # many items refer to it, but it is there only once
        node.count = math.prod(scale for _, scale in node.branch[: node.shared_from])
    elif node.parent:
        node.count = node.parent.count * (node.parent.scale or 1)
    if node.count != 1:
        node.sizes = {measure: size * node.count for measure, size in node.sizes.items()}


def _add_to_parent(node: Node) -> None:
    if parent := node.parent:
        for measure, size in node.sizes.items():
            parent.sizes[measure] = parent.sizes.get(measure, 0) + size
        if not parent.heaviest or node.weight() > parent.heaviest.weight():
            parent.heaviest = node
