"""The charts of one method's own workings. Each is drawn if the run has what it shows."""

from collections.abc import Iterator

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter

from pipelines.reports.charts.canvas import add_legend, heat_map, new_axes, short
from pipelines.reports.document import Picture
from pipelines.reports.finished_run import FinishedRun

_MAX_CLIENTS, _MAX_NAMES, _WINDOWS = 200, 30, 25


def own_charts(finished: FinishedRun) -> Iterator[Picture]:
    for chart in (_routing, _load, _lambdas, _features, _line, _gate_weights):
        yield from chart(finished)


def _routing(finished: FinishedRun) -> Iterator[Picture]:
    if rows := finished.summary.get("rows_by_expert"):
        names = sorted([*rows][:_MAX_CLIENTS], key=lambda name: int(np.argmax(rows[name])))
        experts = [*map(str, range(len(rows[names[0]])))]
        axes = heat_map("Who is routed where", [rows[name] for name in names], names, experts)
        axes.set(xlabel="expert", ylabel="client")
        yield Picture(
            axes.figure, f"Percent of each client's rows: {finished.summary['protocol']}."
        )


def _load(finished: FinishedRun) -> Iterator[Picture]:
    if not any(load := finished.summary.get("expert_load", ())):
        return
    rows = finished.history[1:]
    counts = np.array([[row[f"load_{expert}"] for expert in range(len(load))] for row in rows])
    windows = np.array_split(np.arange(len(rows)), min(_WINDOWS, len(rows)))
    sums = np.array([counts[own].sum(axis=0) for own in windows])
    shares = sums / np.maximum(sums.sum(axis=1, keepdims=True), 1)
    axes, edges = new_axes("Expert load"), [0, *(own[-1] + 1 for own in windows)]
    areas = axes.stackplot(edges, np.vstack([shares, shares[-1]]).T, step="post")
    axes.set(xlabel="round", xlim=(0, len(rows)), ylim=(0, 1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if len(load) <= 10:
        add_legend(axes, [*map(str, range(len(load)))], areas, 5)
    yield Picture(axes.figure, "Each expert's share of the ordinary clients' choices.")


def _lambdas(finished: FinishedRun) -> Iterator[Picture]:
    members, rows = finished.run.manifest["predictor"].get("members"), finished.history[1:]
    names = [*members] if isinstance(members, dict) else []  # an ensemble only counts its members
    if not (rows and names and f"lambda_{names[0]}_{names[0]}" in rows[0]):
        return
    means = [[np.mean([row[f"lambda_{s}_{t}"] for row in rows]) for t in names] for s in names]
    axes = heat_map("λ: who learns from whom", means, names, names)
    axes.set(xlabel="teacher", ylabel="student")
    yield Picture(axes.figure, "Percent of each student's λ, as the mean over rounds.")


def _features(finished: FinishedRun) -> Iterator[Picture]:
    classes = finished.run.manifest["classes"]
    for name, found in finished.summary.get("diagnostics", {}).get("features", {}).items():
        points, y = (
            np.array(found["points"]),
            np.array(found["labels"] or [0] * len(found["points"])),
        )
        axes, labels = new_axes(f"Features of {short([name])[0]}"), np.unique(y)
        dots = [axes.scatter(*points[y == label].T, 8, lw=0) for label in labels]
        axes.set_axis_off()
        if found["labels"] and len(labels) <= 10:
            add_legend(axes, [classes[label] for label in labels], dots, 3)
        coloured = ", coloured by label" if found["labels"] else ""
        yield Picture(axes.figure, f"t-SNE of {len(y)} test rows{coloured}.")


def _line(finished: FinishedRun) -> Iterator[Picture]:
    if "line" not in (found := finished.summary.get("diagnostics", {})):
        return
    line, axes = found["line"], new_axes("Loss along a line")
    axes.plot(line["positions"], line["losses"], marker=".")
    axes.set_xticks([0, 0.5, 1], short([line["clients"][0], "their mean", line["clients"][1]]))
    yield Picture(
        axes.figure,
        "From one client's model to another's, on the training rows of both. A dip means that "
        "they average well. "
        f"The Hessian's top eigenvalue is {found['top_eigenvalue']['value']:.3g}.",
    )


def _gate_weights(finished: FinishedRun) -> Iterator[Picture]:
    if not (weights := finished.summary.get("shared_weight_by_client")):
        return
    named, title = len(weights) <= _MAX_NAMES, "Weight on the shared expert"
    axes = new_axes(title, 1.2 + 0.19 * len(weights) if named else 3.2)
    if named:
        names = sorted(weights, key=weights.get)
        axes.barh(range(len(names)), [weights[name] for name in names], tick_label=short(names))
    else:
        axes.hist([*weights.values()], bins=40, range=(0, 1))
        axes.set_ylabel("clients")
    axes.set_xlim(0, 1)
    yield Picture(axes.figure, "Each client's mean over its test share. The rest is on its own.")
