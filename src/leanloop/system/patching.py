"""Changing another library's global for the length of a block."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# For each patched global: its own value, and then those of the blocks that are open.
_values: dict[tuple[int, str], list[list[Any]]] = {}
_lock = threading.RLock()


@contextmanager
def patched(owner: object, name: str, value: Any) -> Iterator[None]:
    """Blocks on several threads may end in any order, and the last restores the global."""
    key, entry = (id(owner), name), [value]
    with _lock:
        _values.setdefault(key, [[getattr(owner, name, None)]]).append(entry)
        setattr(owner, name, value)
    try:
        yield
    finally:
        with _lock:
            _values[key] = left = [each for each in _values[key] if each is not entry]
            setattr(owner, name, left[-1][0])
            if len(left) == 1:
                del _values[key]


if hasattr(os, "register_at_fork"):  # or a child could inherit the lock from a thread that it lacks
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
