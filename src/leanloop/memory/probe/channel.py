"""The files through which a probe and its monitors talk."""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_long
from os import F_LOCK, F_TLOCK, O_WRONLY, lockf
from time import time
from typing import Any, NamedTuple

from . import NEWS, TERMS
from .system import append, closing, libc, open_file, read_small

folders: list[str] = []  # one for each monitor that this process reports to


class Terms(NamedTuple):
    room: int = 0  # below the limit
    workers_rise: int = 0  # the largest that some worker has been looked at with


def tell(**news: Any) -> None:
    line = ascii(news | {"pid": libc.getpid(), "seen": time()}).encode() + b"\n"
    for folder in list(folders):
        append(f"{folder}/{NEWS}", line)


def terms() -> Terms:
    found = (read_small(f"{folder}/{TERMS}").split() for folder in list(folders))
    return min((Terms(*map(int, words)) for words in found if words), default=Terms())


@contextmanager
def turn(must_wait: bool) -> Iterator[bool]:
    """Whether this process may take a snapshot. Only one at a time does, since each takes memory."""
    with closing(open_file(f"{folders[0]}/{TERMS}", O_WRONLY)) as descriptor:
        if must_wait:
            lockf(descriptor, F_LOCK, 0)  # which lets the program go on meanwhile
        yield not libc.lockf(descriptor, F_TLOCK, c_long(0))
