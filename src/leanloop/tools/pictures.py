"""The plots and picture sheets that the tools share. No window is ever opened."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from leanloop.console import plain

COLOURS = ("#3b6ea8", "#e08a2e", "#4a9c6d", "#8c64a8")
_STYLE: Any = {
    "text.parse_math": False,  # a class may be called $x$
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
matplotlib.rcParams.update(_STYLE)


def figure(width: float, height: float) -> Figure:
    return Figure((width, height), dpi=110, layout="constrained")


def png(drawing: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the report's tables show such names
        drawing.savefig(buffer, format="png", metadata={"Software": None})
    return buffer.getvalue()


def short(name: str, length: int = 22) -> str:
    name = plain(name)
    return name if len(name) <= length else "…" + name[1 - length :]


def sheet(tiles: Sequence[tuple[Any, str]], columns: int = 8) -> bytes:
    """A grid of (uint8 picture, caption)."""
    rows = max(1, -(-len(tiles) // columns))
    drawing = figure(1.35 * columns, 1.65 * rows)
    for number, (pixels, caption) in enumerate(tiles, 1):
        axes = drawing.add_subplot(rows, columns, number)
        axes.imshow(pixels, cmap="gray", vmin=0, vmax=255)
        axes.set_title(caption, fontsize=7)
        axes.set_axis_off()
    return png(drawing)
