"""Features on disk by image file, which runs, folds and ranks share, also at the same time."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from leanloop.data import storage
from leanloop.system.console import log

WAIT_SECONDS = 60  # for another run's write


class FeatureCache:
    """A run does without it if it cannot be read or written."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._database: sqlite3.Connection | None = None
        with self._giving_up_on_errors():
            self._database = sqlite3.connect(path, WAIT_SECONDS)
            self._database.execute(
                "CREATE TABLE IF NOT EXISTS features (file BLOB PRIMARY KEY, vector BLOB)"
            )

    def get(self, key: bytes) -> bytes | None:
        with self._giving_up_on_errors():
            if self._database and key:
                query = "SELECT vector FROM features WHERE file = ?"
                return next((row[0] for row in self._database.execute(query, [key])), None)
        return None

    def add(self, vectors: dict[bytes, bytes]) -> None:
        with self._giving_up_on_errors():
            if self._database:
                with self._database:
                    query = "INSERT OR REPLACE INTO features VALUES (?, ?)"
                    self._database.executemany(query, vectors.items())

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    @contextmanager
    def _giving_up_on_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            log.warning(f"The features are not cached in {self._path} ({error}).")
            self.close()
            if error.sqlite_errorname in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
                with suppress(OSError):  # so that the next run starts a new one
                    self._path.unlink()


def key_of(path: str) -> bytes:
    """It changes with the file's size and time. It is empty for a file that is gone."""
    with suppress(OSError):
        return hashlib.sha256(ascii((path, *storage.status(path))).encode()).digest()[:16]
    return b""
