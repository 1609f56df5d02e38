"""What every kind of storage says of its files, and how it tries again."""

import errno
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from leanloop.system.errors import Failure, first_line

T = TypeVar("T")
MAX_FILE_BYTES = 2**30
RETRY_SECONDS = (0.1, 0.5, 2.0, 5.0)


class Entries(NamedTuple):
    folders: list[str]
    files: list[str]
    identity: object  # the same for every link to the folder


class Status(NamedTuple):
    size: int
    stamp: int  # which changes when the file does


def too_large() -> OSError:
    return OSError(errno.EFBIG, f"over the limit of {MAX_FILE_BYTES >> 30} GiB; shrink it")


def retrying(action: Callable[[], T], may_pass: Callable[[Exception], bool], failure: str) -> T:
    """`failure` is the message if the errors do not pass, with {} for the last of them."""
    for pause in (*RETRY_SECONDS, None):
        try:
            return action()
        except Exception as error:
            if isinstance(error, Failure | MemoryError) or not may_pass(error):
                raise
            if pause is None:
                reason = f"{type(error).__name__}: {first_line(error)}"
                raise Failure(reason.join(failure.rsplit("{}", 1))) from None
            time.sleep(pause)
    raise AssertionError
