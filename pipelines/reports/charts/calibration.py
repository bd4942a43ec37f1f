"""Reliability diagrams and ROC curves, from the counts that the clients have summed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.ticker import PercentFormatter

from keras_models.tasks import histogram
from pipelines.reports.charts.canvas import add_legend, new_axes
from pipelines.reports.charts.general import Groups
from pipelines.reports.document import Picture
from pipelines.reports.text.figures import PROTOCOLS


def curves(groups: Groups) -> Iterator[Picture]:
    classes = next(iter(groups.values()))[0].run.manifest["classes"]
    for protocol, rows in PROTOCOLS.items():
        counts = {}
        for name, runs in groups.items():
            found = (one.summary["protocols"].get(protocol, {}) for one in runs)
            if each := [own["calibration"]["histogram"] for own in found if "calibration" in own]:
                counts[name] = np.sum(each, axis=0)
        if not counts:
            continue
        binary = len(classes) == 2
        points = {name: histogram.reliability(own) for name, own in counts.items()}
        axes = _draw(f"Reliability: {protocol}", points, [*groups], marker=".")
        axes.set_xlabel(f"probability of the {'second' if binary else 'chosen'} class")
        axes.set_ylabel("share that has that class")
        of = f" The second class is {classes[1]}." if binary else ""
        yield Picture(
            axes.figure,
            f"Reliability {rows}, in groups of about a tenth of them. Points on the diagonal mean "
            f"that the probabilities hold.{of}",
        )
        if binary and all(own.sum(axis=1).all() for own in counts.values()):
            points = {name: histogram.roc(own) for name, own in counts.items()}
            axes = _draw(f"ROC: {protocol}", points, [*groups])
            axes.set(xlabel="false positive rate", ylabel="true positive rate")
            yield Picture(
                axes.figure,
                f"ROC {rows}, for the class {classes[1]}. It pools all rows, so its area is not "
                "the mean of the clients' AUC.",
            )


def _draw(title: str, points: dict[str, np.ndarray], order: list[str], **style: Any) -> Any:
    """`order` gives each variant the colour that it has in the other charts."""
    axes = new_axes(title, 3.6)
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":", lw=1)
    lines = [
        axes.plot(*own, color=f"C{order.index(name) % 10}", **style)[0]
        for name, own in points.items()
    ]
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    add_legend(axes, [*points], lines)
    return axes
