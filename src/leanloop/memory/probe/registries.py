"""Libraries hold too much to walk, so only those of their containers that get longer are walked."""

from collections.abc import Callable, Iterator

from .roots import Root, library_containers, library_modules

Lengths = dict[str, dict[str, int]]  # of containers when they were first seen, by module and name


def search(first: Lengths, is_spent: Callable[[], bool]) -> tuple[Lengths, set[str]]:
    """The modules that are seen for the first time, and those in which something has grown."""
    new: Lengths = {}
    growing = set()
    for module in library_modules():
        if is_spent():
            break
        if module not in first:
            new[module] = {root.name: count for root, count in library_containers(module)}
        elif any(grown_in(module, first)):
            growing.add(module)
    return new, growing


def grown_in(module: str, first: Lengths) -> Iterator[Root]:
    lengths = first[module]
    return (root for root, count in library_containers(module) if count > lengths.get(root.name, 0))
