"""The ways a command ends early. Each prints as a short message and sets the exit status."""

import errno
import os
import re
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from leanloop.memory import gpu
from leanloop.memory.bounds import is_failed_allocation
from leanloop.memory.terms import term

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("purelib", "stdlib")),
    *(os.path.dirname(os.path.dirname(__file__)), "<"),
)


class Stop(BaseException):
    """Caught by the command line. `status` goes into summary.json."""

    exit_code = 1
    status = "failed"


class Failure(Stop, Exception):
    """Something outside the settings went wrong, and the message says what."""


class UserError(Failure, ValueError):
    """A bad setting or input. The message names the cause and the fix."""

    exit_code = 2


class OutOfMemory(Failure):
    exit_code = 3
    status = "out_of_memory"

    def __init__(self, message: str, part: str | None = None) -> None:
        """`part` is what took the memory, which decides the advice: see `fit/remedies.py`."""
        super().__init__(message)
        self.part = part


class Aborted(Stop):
    """Carries an `OutOfMemory` into the main thread, past any `except Exception` on its way."""

    exit_code = OutOfMemory.exit_code


class TooManyFiles(Failure):
    def __str__(self) -> str:
        return (
            f"Too many open files. Raise ulimit -n, or lower {term('num_workers')} or the prefetch."
        )


class Diverged(Failure):
    status = "diverged"


class AlreadyFinished(Stop):
    """The run has nothing left to do, so the rest of the recipe is skipped."""


class RankLost(Failure):
    """Another rank has left. The cause is in that rank's output."""


class Interrupted(Stop):
    """Not an `Exception`: a signal can raise it inside a library that swallows those."""

    exit_code = 75
    status = "interrupted"


@contextmanager
def needing_extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(f"This needs the {name} extra ({error}): pip install {name}") from None


def raise_if_out_of_memory(error: BaseException) -> None:
    """For a broad `except`, which must not take a lack of memory for a fault in the input."""
    if isinstance(error, MemoryError):
        raise error
    if is_failed_allocation(error):
        raise MemoryError(first_line(error)) from error


@contextmanager
def ignoring_errors() -> Iterator[None]:
    """`suppress(Exception)`, except for a lack of memory."""
    try:
        yield
    except Exception as error:
        raise_if_out_of_memory(error)


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


def users_line(error: BaseException) -> str:
    """Such as " at my.py:12": the innermost line of the user's own code that it has passed."""
    for frame, line in reversed([*traceback.walk_tb(error.__traceback__)]):
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f" at {frame.f_code.co_filename}:{line}"
    return ""


def wants_traceback() -> bool:
    """Hydra's switch for seeing the whole of an error."""
    return os.environ.get("HYDRA_FULL_ERROR") == "1"


def device_shortage(when: str = "") -> OutOfMemory:
    what = f"The GPU ran out of memory{when}."
    if (holders := gpu.holders()) is None:  # no setting of ours would help
        return OutOfMemory(
            f"{what} Other processes hold so much that CUDA cannot start. nvidia-smi lists them, "
            f"and {term('the device')} may name another GPU."
        )
    return OutOfMemory(f"{what} {holders}".strip(), "device")


def explain_system_error(error: BaseException) -> Failure | None:
    """A short message for a full disk or GPU, and the like. None for what may be a bug."""
    if gpu.is_shortage(error):
        return device_shortage()
    operation, is_refused, _ = str(error).partition(" does not have a deterministic implementation")
    if is_refused and isinstance(error, RuntimeError):
        return UserError(f"{operation} has no repeatable kernel. Use trainer.deterministic=false.")
    number = error.errno if isinstance(error, OSError) else None
    if number in (errno.ENOSPC, errno.EDQUOT):
        return Failure(f"Cannot write: {os.strerror(number)}. Free some space, or change run_dir.")
    # torch reports the shortage in words, or as a message that arrived without its file.
    in_words = isinstance(error, RuntimeError) and re.search("many open files|ancdata", str(error))
    if number in (errno.EMFILE, errno.ENFILE) or in_words:
        return TooManyFiles()
    return explain_system_error(cause) if (cause := error.__context__) else None


class Outdated(Failure):
    """How a job's process tells its sweep that the folder holds a run on other data."""

    exit_code = 4
