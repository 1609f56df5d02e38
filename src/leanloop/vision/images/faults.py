"""Why a valid file is not decoded. `Picture` adds the file's name."""

MAX_PIXELS = 2**28  # 268 megapixels


class Unsupported(ValueError):
    pass


class Ambiguous(ValueError):
    """A setting must say how to read it. Skipping it as broken would hide that."""


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        limit = f"{MAX_PIXELS // 10**6} megapixels"
        raise Unsupported(f"{width}x{height} is over the limit of {limit}; shrink it")
