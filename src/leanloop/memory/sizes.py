"""Sizes as people write and read them."""

from functools import lru_cache

MIB = 2**20
GIB = 2**30


@lru_cache
def parse_size(size: str | int) -> int:
    # Imported here, since `leanloop watch` loads this file into each script that it runs.
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        return int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        raise ValueError(f"{size!r} is not a size such as 8GiB or 500MB") from None


def checked_limit(limit: str | int) -> str | int:
    """A bare 8 would be eight bytes."""
    if limit != "auto" and parse_size(limit) < MIB:
        raise ValueError("give a unit, as in 8GiB")
    return limit


def format_size(size: float) -> str:
    if abs(size) >= 10 * GIB:
        return f"{size / GIB:,.1f} GiB"
    if abs(size) >= MIB:
        return f"{size / MIB:,.{int(abs(size) < 10 * MIB)}f} MiB"
    return f"{size / 1024:.0f} KiB"
