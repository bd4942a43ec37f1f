"""Draws how far each variant of a comparison is from the recommended one, with intervals."""

from collections.abc import Iterator
from typing import Any

from matplotlib.ticker import MaxNLocator

from keras_models.tasks.registry import METRICS
from pipelines.reports.charts.canvas import new_axes, short
from pipelines.reports.document.model import Picture
from pipelines.reports.text.comparison import differences_from_base
from pipelines.reports.text.figures import PROTOCOLS, capital, full_title


def paired_differences(comparison: dict[str, Any]) -> Iterator[Picture]:
    metric, title = METRICS[comparison["metric"]], capital(full_title(comparison["metric"]))
    scale, unit = (100, "points") if metric.unit == "%" else (1, "difference")
    for protocol in comparison["protocols"]:
        base, gaps = differences_from_base(comparison, protocol)
        if not gaps:
            continue
        axes = new_axes(f"Differences: {protocol}", 1.2 + 0.3 * len(gaps))
        axes.axvline(0, color="grey", linestyle=":", lw=1)
        for row, gap in enumerate(gaps.values()):
            if gap["interval"]:
                axes.hlines(row, *(scale * end for end in gap["interval"]), color="C0")
            axes.plot(
                scale * gap["mean"], row, "o", color="C0", mfc="C0" if gap["clear"] else "white"
            )
        axes.set_yticks(range(len(gaps)), short(gaps))
        axes.set_ylim(len(gaps) - 0.5, -0.5)
        axes.set_xlabel(f"{unit} ({'right' if metric.higher_is_better else 'left'} is better)")
        axes.xaxis.set_major_locator(MaxNLocator(5))
        yield Picture(
            axes.figure,
            f"{title} {PROTOCOLS[protocol]}, minus that of {base}, with 95% intervals. A dot is "
            "filled if its interval excludes zero.",
        )
