"""Telling a sample that is broken for good from one that cannot be reached just now."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, UnidentifiedImageError

from leanloop.data.source import Unreadable
from leanloop.system.errors import Failure, explain_system_error, first_line, wants_traceback

# By exact type, since the errors of sockets, urllib and requests are all kinds of OSError.
_LASTING = (FileNotFoundError, UnidentifiedImageError)
_NETWORK_PACKAGES = ("http", "httpx", "urllib3", "aiohttp", "botocore")
_NETWORK_WORDS = re.compile(
    r"connect|timed? ?out|network|\bhttp|server |socket|unreachable|unavailable|temporar", re.I
)


@contextmanager
def blaming_sample(name: str) -> Iterator[None]:
    """A missing or broken file is `Unreadable`. Any other fault of I/O stops the run."""
    try:
        yield
    except (OSError, Image.DecompressionBombError) as error:
        stop_if_out_of_reach(name, error)
        raise Unreadable(name, first_line(error)) from None


def stop_if_out_of_reach(name: str, error: BaseException) -> None:
    if fault := next(filter(_may_pass, _with_causes(error)), None):
        if wants_traceback():
            raise fault from None
        raise explain_system_error(fault) or Failure(
            f"Cannot load {name} ({type(fault).__name__}: {first_line(fault)}). The sample may be "
            "sound, so it is not skipped. Try again once it can be reached."
        ) from None


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """fsspec, for one, reports a server that it cannot reach as a missing file."""
    while error:
        yield error
        error = error.__context__


def _may_pass(error: BaseException) -> bool:
    if type(error) is OSError and not error.errno:  # as decoders raise it, but some clients too
        return bool(_NETWORK_WORDS.search(str(error)))
    if isinstance(error, OSError):
        return type(error) not in _LASTING
    return type(error).__module__.partition(".")[0] in _NETWORK_PACKAGES
