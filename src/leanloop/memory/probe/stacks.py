"""Which lines are running, seen without touching a frame."""

import codecs
import re
import sys
from faulthandler import dump_traceback
from typing import NamedTuple

from .sources import MONITOR, is_leanloops, is_users, location
from .system import closing, memory_file, page_faults, read_all

MOST_THREADS = 100  # that faulthandler shows, and the main one comes last
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_THREAD = re.compile(r"hread 0x([0-9a-f]+)")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Place(NamedTuple):
    function: str
    location: str


Stacks = dict[int, list[Frame]]  # by thread, the main one first; the innermost frames first


def read_stacks() -> Stacks:
    """`sys._current_frames()` could keep the variables of a function that has returned alive."""
    with closing(memory_file()) as descriptor:
        dump_traceback(descriptor, all_threads=True)
        text = read_all(descriptor).decode("ascii", "replace")
    _, *parts = _THREAD.split(text)
    threads = zip(parts[::2], parts[1::2], strict=True)
    return {int(thread, 16): frames_in(part) for thread, part in reversed(list(threads))}


def frames_in(dump: str) -> list[Frame]:
    found = (
        Frame(_text(file), int(line), _text(name)) for file, line, name in _FRAME.findall(dump)
    )
    return [frame for frame in found if not frame.file.startswith(MONITOR)]


def _text(escaped: str) -> str:
    return codecs.unicode_escape_decode(escaped.encode())[0] if "\\" in escaped else escaped


def place_in(frames: list[Frame]) -> Place | None:
    """The innermost line of the user's own, or else of a library's."""
    own = [frame for frame in frames if is_users(frame.file) and not is_leanloops(frame.file)]
    in_files = [frame for frame in own if not frame.file.startswith("<")]  # and not generated
    if not (frames := in_files or own or frames):
        return None
    # A comprehension or a lambda has a frame, but no name that anyone would know.
    names = (f.function for f in frames if f.function == "<module>" or f.function[0] != "<")
    return Place(next(names, "<module>"), location(frames[0].file, frames[0].line))


class Threads:
    """Tells which of the user's threads is the one that takes memory."""

    def __init__(self) -> None:
        self._faults: dict[int, int] = {}
        self._last_own: Place | None = None  # which stands for what Python does as it exits

    def busiest_place(self, stacks: Stacks) -> Place | None:
        own = [thread for thread, frames in stacks.items() if any(is_users(f.file) for f in frames)]
        if len(own) > 1:
            before, self._faults = self._faults, {thread: _faults_of(thread) for thread in own}
            own.sort(key=lambda thread: before.get(thread, 0) - self._faults[thread])
        if not own and len(stacks) >= MOST_THREADS:
            return None
        if not own:
            return self._last_own or place_in(next(iter(stacks.values())))
        self._last_own = place_in(stacks[own[0]])
        return self._last_own


def _faults_of(ident: int) -> int:
    thread = getattr(sys.modules.get("threading"), "_active", {}).get(ident)
    return page_faults(f"self/task/{thread.native_id}") if thread else 0
