"""Copy-on-read, seen in the workers' page tables. Reading the objects there would copy them."""

import mmap
import sys
from collections.abc import Iterator
from typing import Any

from . import objects
from .census import Census
from .naming import as_written, name_of
from .system import closing, libc, open_file, read, read_small

LEAST_BYTES = 2**21
ITEMS, DEEPEST = 128, 8  # sampled from each container, and followed so far down
MOST_CONTAINERS = 8
_IS_EXCLUSIVE = 1 << 56  # in an entry of /proc/PID/pagemap: no other process maps the page

Pages = list[tuple[int, float]]  # each with the bytes that it stands for
Survey = list[tuple[dict[str, Any], Pages]]  # by a container's name


def survey(census: Census) -> Survey:
    """On which pages the contents of each large container lie."""
    large = [node for node in census.samples() if node.weight() >= LEAST_BYTES]
    found, inspector = [], objects.Inspector()
    for node in sorted(large, key=lambda each: -each.weight())[:MOST_CONTAINERS]:
        items, count = objects.sample_of(node.value, ITEMS), objects.item_count(node.value)
        if objects.is_a(node.value, dict):
            items = [key if objects.is_atom(value) else value for key, value in items]
        sizes = dict(
            each for item in items for each in _descend(item, count / len(items), inspector)
        )
        if sum(sizes.values()) >= LEAST_BYTES:
            pages = [(address // mmap.PAGESIZE, size) for address, size in sizes.items()]
            found.append((name_of(node, as_written(node))._asdict(), pages))
    return found


def _descend(value: Any, count: float, inspector: objects.Inspector) -> Iterator[tuple[int, float]]:
    """One path down an item, on which each object stands for all of its siblings."""
    for _ in range(DEEPEST):
        contents = inspector.contents(value)
        # Reading an array or a long string writes only to its header.
        yield id(value), count * min(contents.sizes.get("bytes", 0), 512)
        parts = [part for _, part in contents.children if type(part) is not objects.Storage]
        if not (parts := [part for part in parts if sys.getrefcount(part) < objects.COMMON]):
            return
        count *= len(parts) * (contents.scale or 1)
        value = parts[int(objects.scattered(id(value)) * len(parts))]


def most_copied(containers: Survey) -> dict[str, Any] | None:
    """The container that this process's children have copied most of, with the sizes."""
    children = read_small(f"/proc/self/task/{libc.getpid()}/children").split()
    likely: list[dict[str, Any]] = []
    for name, pages in containers:
        whole = sum(size for _, size in pages)
        copies = [_copied(int(pid), pages) for pid in children]
        if (most := max(copies, default=0)) > whole / 5:
            sizes = [size for size in copies if size > most / 3]
            likely.append(name | {"size": sum(sizes), "workers": len(sizes), "whole": whole})
    # Containers that were built in one loop share their pages, so a Dataset's comes first.
    likely = [each for each in likely if each["size"] >= max(n["size"] for n in likely) / 3]
    return max(likely, key=lambda each: ("dataset" in each["traits"], each["size"]), default=None)


def _copied(pid: int, pages: Pages) -> float:
    with closing(open_file(f"/proc/{pid}/pagemap")) as table:
        entries = [int.from_bytes(read(table, 8, 8 * page), sys.byteorder) for page, _ in pages]
    return sum(
        size for (_, size), entry in zip(pages, entries, strict=True) if entry & _IS_EXCLUSIVE
    )
