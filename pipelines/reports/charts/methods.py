"""The charts that only some methods have. Each is drawn if the run recorded what it shows."""

from collections.abc import Iterator

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter

from pipelines.reports.charts.general import FinishedRun, add_legend, heat_map, new_axes, short
from pipelines.reports.document.model import Picture

_MAX_CLIENTS, _MAX_NAMES, _WINDOWS = 200, 30, 25


def method_charts(run: FinishedRun) -> Iterator[Picture]:
    for chart in (_routing, _load, _lambdas, _features, _line, _gate_weights):
        yield from chart(run)


def _routing(run: FinishedRun) -> Iterator[Picture]:
    if rows := run.summary.get("rows_by_expert"):
        names = sorted([*rows][:_MAX_CLIENTS], key=lambda name: int(np.argmax(rows[name])))
        experts = [*map(str, range(len(rows[names[0]])))]
        title = f"Routing: {run.summary['protocol']}"
        axes = heat_map(title, [rows[name] for name in names], names, experts)
        axes.set(xlabel="expert", ylabel="client")
        yield Picture(axes.figure, "Percent of each client's rows that went to each expert.")


def _load(run: FinishedRun) -> Iterator[Picture]:
    if not any(load := run.summary.get("expert_load", ())):
        return
    rows = run.history[1:]
    counts = np.array([[row[f"load_{expert}"] for expert in range(len(load))] for row in rows])
    windows = np.array_split(np.arange(len(rows)), min(_WINDOWS, len(rows)))
    sums = np.array([counts[window].sum(axis=0) for window in windows])
    shares = sums / np.maximum(sums.sum(axis=1, keepdims=True), 1)
    axes, edges = new_axes("Expert load"), [0, *(window[-1] + 1 for window in windows)]
    areas = axes.stackplot(edges, np.vstack([shares, shares[-1]]).T, step="post")
    axes.set(xlabel="round", xlim=(0, len(rows)), ylim=(0, 1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if len(load) <= 10:
        add_legend(axes, [*map(str, range(len(load)))], areas, 5)
    yield Picture(
        axes.figure, "Each expert's share of the ordinary clients' choices. Anchors are left out."
    )


def _lambdas(run: FinishedRun) -> Iterator[Picture]:
    members, rows = run.manifest["predictor"].get("members"), run.history[1:]
    names = [*members] if isinstance(members, dict) else []  # an ensemble only counts its members
    if not (rows and names and f"lambda_{names[0]}_{names[0]}" in rows[0]):
        return
    means = [[np.mean([row[f"lambda_{s}_{t}"] for row in rows]) for t in names] for s in names]
    axes = heat_map("λ: who learns from whom", means, names, names)
    axes.set(xlabel="teacher", ylabel="student")
    yield Picture(axes.figure, "Each teacher's percent of each student's λ, averaged over rounds.")


def _features(run: FinishedRun) -> Iterator[Picture]:
    classes = run.manifest["classes"]
    for name, features in run.summary.get("diagnostics", {}).get("features", {}).items():
        points = np.array(features["points"])
        y = np.array(features["labels"] or [0] * len(points))
        axes, labels = new_axes(f"Features of {short([name])[0]}"), np.unique(y)
        dots = [axes.scatter(*points[y == label].T, 8, lw=0) for label in labels]
        axes.set_axis_off()
        if features["labels"] and len(labels) <= 10:
            add_legend(axes, [classes[label] for label in labels], dots, 3)
        coloured = ", coloured by label" if features["labels"] else ""
        yield Picture(axes.figure, f"t-SNE of {len(y)} test rows{coloured}.")


def _line(run: FinishedRun) -> Iterator[Picture]:
    if "line" not in (diagnostics := run.summary.get("diagnostics", {})):
        return
    line, axes = diagnostics["line"], new_axes("Loss along a line")
    axes.plot(line["positions"], line["losses"], marker=".")
    axes.set_xticks([0, 0.5, 1], short([line["clients"][0], "their mean", line["clients"][1]]))
    yield Picture(
        axes.figure,
        "The loss between two clients' models, on the training rows of both. A dip means that "
        "they average well. "
        f"The Hessian's top eigenvalue is {diagnostics['top_eigenvalue']['value']:.3g}.",
    )


def _gate_weights(run: FinishedRun) -> Iterator[Picture]:
    if not (weights := run.summary.get("shared_weight_by_client")):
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
    yield Picture(
        axes.figure, "Each client's mean weight on its test rows. Its private expert has the rest."
    )
