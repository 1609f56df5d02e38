"""train.log: what the terminal showed, without progress bars and secrets."""

import os
from contextlib import suppress
from pathlib import Path

from leanloop.system.masking import scrubbed


class Transcript:
    """It holds text back until `start`, so that a refused resume leaves the file as it was."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self._waiting: list[str] | None = None

    def keep_for(self, path: Path, header: str) -> bool:
        """False if the shell writes the file already, as after `>> train.log`."""
        with suppress(OSError), path.open("rb") as file:
            if any(os.path.sameopenfile(file.fileno(), out) for out in (1, 2)):
                return False
        self.path, self._waiting = path, [header]
        return True

    def start(self) -> None:
        waiting, self._waiting = self._waiting, None
        self.write("".join(waiting or ()))

    def stop(self) -> None:
        self.path = self._waiting = None

    def write(self, text: str) -> None:
        if not (self.path and text) or text.startswith(("\r", "\x1b[A")):  # a bar's redrawing
            return
        if self._waiting is not None:
            self._waiting.append(text)
            return
        # Opened each time, since ranks and forked workers all append to it.
        with suppress(OSError), self.path.open("ab", buffering=0) as file:
            file.write(scrubbed(text).encode(errors="backslashreplace"))


transcript = Transcript()
