"""Copy-on-read, seen in a worker's page table. Reading the objects would itself copy them."""

import mmap
import os
from dataclasses import dataclass

from . import objects
from .census import Census
from .naming import Name, name_of

LEAST_ITEMS, LEAST_BYTES = 10_000, 2**21
PAGES = 128  # sampled from each container
MOST_CONTAINERS = 16
_IS_EXCLUSIVE = 1 << 56  # in an entry of /proc/PID/pagemap: no other process maps the page


@dataclass
class Surveyed:
    name: Name
    size: int
    pages: list[int]

    def copied_bytes(self) -> int:
        """In this process, which was forked after the survey."""
        descriptor = os.open("/proc/self/pagemap", os.O_RDONLY)
        try:
            entries = [os.pread(descriptor, 8, 8 * page) for page in self.pages]
        finally:
            os.close(descriptor)
        copied = sum(bool(int.from_bytes(entry, "little") & _IS_EXCLUSIVE) for entry in entries)
        return self.size * copied // len(entries)


def survey(census: Census) -> list[Surveyed]:
    """Before a fork: on which pages the items of each long container lie."""
    long = [node for node in census.samples() if node.scale * objects.SAMPLE >= LEAST_ITEMS]
    found = []
    for node in sorted(long, key=lambda each: -each.weight())[:MOST_CONTAINERS]:
        # Other items than a census takes, since a census in the worker copies their pages.
        items = objects.sample_of(node.value, PAGES, seed=1)
        if objects.is_a(node.value, dict):
            items = [key if objects.is_atom(value) else value for key, value in items]
        size = _size_of_objects(items) * _count(node.value) // len(items)
        if size >= LEAST_BYTES:
            found.append(
                Surveyed(name_of(node, node), size, [id(x) // mmap.PAGESIZE for x in items])
            )
    return found


def _count(container: object) -> int:
    return objects.length(container) or int(container.size)  # type: ignore[attr-defined]


def _size_of_objects(items: list[object]) -> int:
    """Without the memory of arrays and tensors, which reading does not write to."""
    inspector, seen, size = objects.Inspector(), set[int](), 0
    for _ in range(3):
        new = {id(each): each for each in items if id(each) not in seen}
        seen |= new.keys()
        parts = [inspector.contents(each) for each in new.values()]
        size += sum(int(min(part.sizes.get("bytes", 0), 512)) for part in parts)
        items = [c for part in parts for _, c in part.children if type(c) is not objects.Storage]
    return size
