"""The plots and picture sheets that the tools share. No window is ever opened."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from leanloop.system.console import plain

COLOURS = ("#3b6ea8", "#e08a2e", "#4a9c6d", "#8c64a8")
_STYLE: Any = {
    "text.parse_math": False,  # a class may be called $x$
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
# A decorator, so that a notebook which calls leanloop keeps its own style.
styled = matplotlib.rc_context(_STYLE)
SHEET_COLUMNS = 8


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


@styled
def sheet(tiles: Sequence[tuple[Any, str]]) -> bytes:
    """A grid of (uint8 picture, caption)."""
    rows = max(1, -(-len(tiles) // SHEET_COLUMNS))
    drawing = figure(1.35 * SHEET_COLUMNS, 1.65 * rows)
    for number, (pixels, caption) in enumerate(tiles, 1):
        axes = drawing.add_subplot(rows, SHEET_COLUMNS, number)
        axes.imshow(pixels, cmap="gray", vmin=0, vmax=255)
        axes.set_title(caption, fontsize=7)
        axes.set_axis_off()
    return png(drawing)
