"""What the charts share: a size that can be read on a phone, legends and heat maps."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pipelines.reports.document.terminal import printable

# Math is off because users' names may hold a $. A fixed salt makes the SVG reproducible.
STYLE = {
    "text.parse_math": False,
    "svg.hashsalt": "fedweave",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "legend.frameon": False,
}
_MAX_NAMES, _MAX_CELLS = 30, 144


def new_axes(title: str, height: float = 3.2) -> Any:
    figure = Figure(figsize=(4.2, height), layout="constrained")
    figure.suptitle(title, x=0.02, ha="left")
    return figure.subplots()


def add_legend(axes: Any, names: Sequence[str], handles: Sequence[Any], columns: int = 2) -> None:
    """Puts a legend below the chart, which grows to make room."""
    figure = axes.figure
    figure.legend(handles, short(names), loc="outside lower center", ncols=columns)
    figure.set_figheight(figure.get_figheight() + 0.2 * -(-len(names) // columns))


def short(names: Iterable[Any]) -> list[str]:
    """Cuts names to one short line."""
    whole = (printable(str(name)).replace("\n", " ") for name in names)
    return [name if len(name) <= 24 else f"{name[:23]}…" for name in whole]


def heat_map(title: str, counts: Any, rows: Sequence[str], columns: Sequence[str]) -> Any:
    """Draws each count as a share of its row's sum, and returns the axes."""
    counts = np.asarray(counts, float)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1e-12)
    axes = new_axes(title, min(1.8 + 0.19 * len(rows), 5.5) if len(rows) <= _MAX_NAMES else 4.2)
    image = axes.imshow(shares, cmap="Blues", vmin=0, aspect="auto", interpolation="none")
    if shares.size <= _MAX_CELLS and len(columns) <= 12:
        for (row, column), share in np.ndenumerate(shares):
            colour = "white" if share > 0.6 * shares.max() else "black"
            text = f"{100 * share:.0f}" * bool(share >= 0.005)
            axes.text(column, row, text, ha="center", va="center", color=colour, size=7)
    else:
        axes.figure.colorbar(image, format="{x:.0%}")
    if len(rows) <= _MAX_NAMES:
        axes.set_yticks(range(len(rows)), short(rows), size=8)
    if len(columns) <= _MAX_NAMES:
        slanted = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        long = sum(map(len, columns)) > 30
        axes.set_xticks(range(len(columns)), short(columns), size=8, **slanted if long else {})
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return axes
