"""Libraries hold too much to walk, so only those of their containers that get longer are walked."""

import mmap
import sys
from collections.abc import Iterator

from .roots import Root, library_containers, library_modules

MOST_COPIED_BYTES = 8 * 2**20


class GrowingRegistries:
    def __init__(self) -> None:
        self._first: dict[str, dict[str, int]] = {}  # each module's lengths when it was first read
        self._growing: set[str] = set()

    def search(self) -> None:
        """Beside forked workers, reading copies pages. It then stops, and the next goes on."""
        enough = _page_faults() + MOST_COPIED_BYTES // mmap.PAGESIZE
        for module in library_modules():
            if module not in self._first:
                self._first[module] = {root.name: n for root, n in library_containers(module)}
            elif any(self._grown_in(module)):
                self._growing.add(module)
            if _page_faults() > enough:
                break

    def roots(self) -> Iterator[Root]:
        return (root for module in self._growing for root in self._grown_in(module))

    def _grown_in(self, module: str) -> Iterator[Root]:
        first = self._first[module]
        return (root for root, n in library_containers(module) if n > first.get(root.name, 0))


def _page_faults() -> int:
    if sys.platform != "linux":  # where workers are spawned
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
