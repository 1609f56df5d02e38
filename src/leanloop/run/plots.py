"""The plots and picture sheets that the tools share. No window is ever opened."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from leanloop.system.console import plain

COLOURS = ("#3b6ea8", "#e08a2e", "#4a9c6d", "#8c64a8")
PALETTE = (*COLOURS, "#c8453c", "#35b0c2", "#8a5a3c", "#e07bb8", "#a8a520", "#1c2128")
_GREY = "#c4c9cf"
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


class Line(NamedTuple):
    """What has one colour and one entry in the legend."""

    label: str
    curves: Sequence[Mapping[str, Any]]  # for each of its runs, the x and y of each panel's title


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


@styled
def overlay(lines: Sequence[Line], titles: Sequence[str], x_label: str) -> bytes:
    """A panel for each title. Nobody can tell more colours apart, so the later lines are grey."""
    colours = [*PALETTE, *[_GREY] * len(lines)][: len(lines)]
    named = [n for n, line in enumerate(lines[: len(PALETTE)]) if any(line.curves)]
    rows = -(-len(titles) // 3)
    drawing = figure(10, 2.7 * rows + 0.1 * len(named) + 0.2)
    for number, title in enumerate(titles, 1):
        axes = drawing.add_subplot(rows, -(-len(titles) // rows), number)
        axes.set(title=short(title.replace("_", " "), 40), xlabel=x_label)
        # The first line is drawn last, and so on top.
        for line, colour in reversed(list(zip(lines, colours, strict=True))):
            for x, y in (run[title] for run in line.curves if title in run):
                style = "-" if len(x) > 1 else "o"  # a line through one point is invisible
                width = 0.6 if colour == _GREY else 1.3
                axes.plot(x, y, style, color=colour, linewidth=width, markersize=3)
        # Otherwise one run that diverged would flatten the rest.
        if "loss" in title and 0 < 50 * axes.dataLim.ymin < axes.dataLim.ymax:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")  # the default is mathtext, which is off
        elif "MiB" in title or "per_second" in title:  # without zero, noise looks like a difference
            axes.set_ylim(0, 1.1 * axes.dataLim.ymax or None)
    handles = [Line2D([], [], color=colours[n]) for n in named]
    labels = [" " + short(lines[n].label, 70) for n in named]  # a leading _ would hide a label
    drawing.legend(handles, labels, loc="outside lower center", ncols=2)
    return png(drawing)
