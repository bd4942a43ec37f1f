"""The charts of `report.html`, drawn with Matplotlib in a size that suits a phone."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from keras_models.base.errors import InputError
from keras_models.tasks import histogram
from keras_models.tasks.registry import METRICS, averaging_of, counted_clients
from pipelines.reports.dataset import label_skew, mixes, spread
from pipelines.reports.documents import Picture, printable
from pipelines.reports.text.comparison import differences_from_base
from pipelines.reports.text.figures import PROTOCOLS, capital, full_title, metric_of
from pipelines.runs.run import Run
from tfx_artifacts.store import folders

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
# The x axes of learning curves, and the columns of a run's history that each sums.
_COSTS = {"rounds": (), "traffic": ("bytes_down", "bytes_up"), "training time": ("seconds",)}
_MAX_CLIENTS, _MAX_DOTS, _MAX_BARS = 200, 500, 30
_BY_OUTPUT = {
    "recall_by_class": "Recall by class",
    "f1_by_label": "F1 by label",
    "auc_by_label": "AUC by label",
    "r2_by_target": "R² by target",
    "dice_by_class": "Dice by class",
}
_WINDOWS = 25  # of rounds, in the chart of expert load


def new_axes(title: str, height: float = 3.2, panels: int = 1) -> Any:
    figure = Figure(figsize=(4.2, height), layout="constrained")
    figure.suptitle(printable(title), x=0.02, ha="left")
    return figure.subplots(1, panels)


def _add_legend(axes: Any, names: Sequence[str], handles: Sequence[Any], columns: int = 2) -> None:
    """Puts a legend below the chart, which grows to make room."""
    figure = axes.figure
    figure.legend(handles, _short(names), loc="outside lower center", ncols=columns)
    figure.set_figheight(figure.get_figheight() + 0.2 * -(-len(names) // columns))


def _short(names: Iterable[Any]) -> list[str]:
    """Cuts names to one short line."""
    whole = (printable(str(name)).replace("\n", " ") for name in names)
    return [name if len(name) <= 24 else f"{name[:23]}…" for name in whole]


def _heat_map(title: str, counts: Any, rows: Sequence[str], columns: Sequence[str]) -> Any:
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
        axes.set_yticks(range(len(rows)), _short(rows), size=8)
    if len(columns) <= _MAX_NAMES:
        slanted = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        long = sum(map(len, columns)) > 30
        axes.set_xticks(range(len(columns)), _short(columns), size=8, **slanted if long else {})
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return axes


class FinishedRun(Run):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        if not self.summary_file.exists():
            raise InputError(f"{path} has no summary yet. Resume it, or `fedweave evaluate` it.")
        self.summary = folders.read_result(self.summary_file)
        self.history = self.last_checkpoint().history

    def scores(self, protocol: str) -> dict[str, Any]:
        return self.summary["protocols"].get(protocol, {})


Groups = dict[str, list[FinishedRun]]  # each variant's runs. Its position gives it its colour


def _first_run(groups: Groups) -> FinishedRun:
    return next(iter(groups.values()))[0]


def learning_curves(groups: Groups) -> Iterator[Picture]:
    """Draws the score that most variants have by round, or else the loss, against each cost."""

    def variants_with(column: str) -> list[str]:
        return [name for name in groups if groups[name][0].history[-1].get(column) is not None]

    metric = _first_run(groups).summary["metric"]
    columns = f"validation_{metric}", f"global_test_{metric}"
    column = max(columns, key=lambda name: len(variants_with(name)))
    column = column if variants_with(column) else "loss"
    shown, title = variants_with(column), column.replace("_", " ").capitalize()
    title = re.sub(r"\b(rmse|mae|auc|f1|r2)\b", lambda match: match[0].upper(), title)
    note = " Bands span the runs." * any(len(groups[name]) > 1 for name in shown)
    if absent := [name for name in groups if name not in shown]:
        note += f" Not scored by round: {', '.join(absent)}."
    for cost, summed in _COSTS.items() if shown else ():
        axes = new_axes(f"{title} against {cost}")
        lines = [
            _curve(axes, groups[name], column, summed, [*groups].index(name)) for name in shown
        ]
        axes.grid(alpha=0.3)
        if column != "loss" and METRICS[metric].unit == "%":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=not summed))
        if summed:
            axes.xaxis.set_major_formatter(EngFormatter("B" if cost == "traffic" else "s"))
        _add_legend(axes, shown, lines)
        yield Picture(axes.figure, f"{title} against {cost}.{note}")


def _curve(
    axes: Any, runs: list[FinishedRun], column: str, summed: tuple[str, ...], position: int
) -> Any:
    """Draws the mean and the range of the runs, over the rounds that all of them scored."""
    scored = ({row["round"] for row in run.history if row.get(column) is not None} for run in runs)
    rounds = sorted(set.intersection(*scored))
    scores = np.array([[run.history[number][column] for number in rounds] for run in runs])
    costs = [
        np.cumsum([sum(row.get(name) or 0 for name in summed) for row in run.history])[rounds]
        for run in runs
    ]
    x, colour = np.mean(costs, axis=0) if summed else rounds, f"C{position % 10}"
    axes.fill_between(x, scores.min(axis=0), scores.max(axis=0), color=colour, alpha=0.2, lw=0)
    style = {"linestyle": "-" if position < 10 else "--", "marker": "." * (len(rounds) < 12)}
    return axes.plot(x, scores.mean(axis=0), color=colour, **style)[0]


def probability_curves(groups: Groups) -> Iterator[Picture]:
    """Draws reliability diagrams and ROC curves, from the histograms that the clients summed."""
    classes = _first_run(groups).manifest["classes"]
    binary, at_sites = len(classes) == 2, "run_id" in _first_run(groups).manifest
    blur = " Sites blur each row among five people, which smooths the curve." * at_sites

    def draw(title: str, points: dict[str, np.ndarray], **style: Any) -> Any:
        axes = new_axes(title, 3.6)
        axes.plot([0, 1], [0, 1], color="grey", linestyle=":", lw=1)
        lines = [
            axes.plot(*xy, color=f"C{[*groups].index(name) % 10}", **style)[0]
            for name, xy in points.items()
        ]
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        _add_legend(axes, [*points], lines)
        return axes

    for protocol, where in PROTOCOLS.items():
        counts = {}
        for name, runs in groups.items():
            if scored := [*filter(None, (run.scores(protocol).get("calibration") for run in runs))]:
                counts[name] = np.sum([calibration["histogram"] for calibration in scored], axis=0)
        if not counts:
            continue
        points = {name: histogram.reliability(bins) for name, bins in counts.items()}
        axes = draw(f"Reliability: {protocol}", points, marker=".")
        axes.set_xlabel(f"probability of the {'second' if binary else 'predicted'} class")
        axes.set_ylabel("share of rows that have that class")
        which = f" The second class is {classes[1]!r}." if binary else ""
        yield Picture(
            axes.figure,
            f"Reliability {where}. Each point stands for about a tenth of the rows. On the "
            f"diagonal, the predicted probabilities are right.{which}{blur}",
        )
        if binary and all(bins.sum(axis=1).all() for bins in counts.values()):
            points = {name: histogram.roc(bins) for name, bins in counts.items()}
            axes = draw(f"ROC: {protocol}", points)
            axes.set(xlabel="false positive rate", ylabel="true positive rate")
            yield Picture(
                axes.figure,
                f"ROC {where}, for the class {classes[1]!r}. It pools all rows, so its area is not "
                f"the mean of the clients' AUC.{blur}",
            )


def client_spread(groups: Groups) -> Iterator[Picture]:
    """Draws a dot for each client's score, in a row for each variant."""
    metric = metric_of(_first_run(groups).summary)
    title = capital(full_title(metric))
    for protocol in ("unseen_clients", "own_test"):
        by_variant = [_client_scores(runs, protocol, metric) for runs in groups.values()]
        if not any(by_variant):
            continue
        axes = new_axes(f"{title} by client: {protocol}", 1.2 + 0.4 * len(groups))
        for row, scores in enumerate(by_variant):
            if scores:
                random = np.random.default_rng(0)
                dots = random.permutation(scores)[:_MAX_DOTS]
                heights = row + random.uniform(-0.25, 0.25, len(dots))
                axes.scatter(dots, heights, 12, color=f"C{row % 10}", alpha=0.5, lw=0)
                axes.vlines(np.median(scores), row - 0.35, row + 0.35, color="black")
        axes.set_yticks(range(len(groups)), _short(groups))
        axes.set_ylim(len(groups) - 0.5, -0.5)
        if METRICS[metric].unit == "%":
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.xaxis.set_major_locator(MaxNLocator(5))
        yield Picture(
            axes.figure,
            f"{title} {PROTOCOLS[protocol]}. A dot is one client in one run, and the bar is "
            "the median.",
        )


def _client_scores(runs: list[FinishedRun], protocol: str, metric: str) -> list[float]:
    by_run = (
        counted_clients(scores.get("clients", {}), metric) or scores.get(f"{metric}_by_client", {})
        for scores in (run.scores(protocol) for run in runs)
    )
    return [score for by_client in by_run for score in by_client.values() if score is not None]


def label_map(groups: Groups) -> Iterator[Picture | str]:
    """Draws each client's mix of labels, unless the clients are real sites."""
    if not (dataset := _first_run(groups).dataset_if_there()):
        yield "The dataset has been moved, so the chart of the clients' labels is left out."
    elif not dataset.sites:
        shown = spread(dataset.clients, _MAX_CLIENTS)
        names = [client["id"] for client in shown]
        axes = _heat_map("Labels by client", mixes(shown), names, dataset.strata)
        axes.set(xlabel=dataset.task.strata_title, ylabel="client")
        yield Picture(
            axes.figure,
            f"Percent of each client's examples, for {len(shown):,} of {len(dataset.clients):,} "
            f"clients. The label skew is {label_skew(dataset.clients):.2f}, where 0 means that all "
            "clients have the same mix.",
        )


def _scores_by_output(run: FinishedRun) -> Iterator[Picture]:
    """Draws each label's or target's score, and each class's if there are many classes."""
    protocol, many = run.summary["protocol"], len(run.manifest["classes"]) > _MAX_BARS
    for key, title in _BY_OUTPUT.items():
        by_output = run.scores(protocol).get(key, {})
        scores = {name: score for name, score in by_output.items() if score is not None}
        if not scores or (key == "recall_by_class" and not many):
            continue
        axes = new_axes(f"{title}: {protocol}", 3.2 if many else 1.2 + 0.19 * len(scores))
        if many:
            axes.hist([*scores.values()], bins=40)
            axes.set_ylabel("count")
        else:
            axes.barh(range(len(scores)), [*scores.values()], tick_label=_short(scores))
            axes.invert_yaxis()
        if key != "r2_by_target":
            axes.set_xlim(0, 1)
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        yield Picture(
            axes.figure,
            f"{title} ({averaging_of(protocol)}), for the {len(scores):,} that have a score.",
        )


def _confusion(run: FinishedRun) -> Iterator[Picture]:
    """Draws the confusion matrix, summed over any prototypes."""
    protocol, classes = run.summary["protocol"], run.manifest["classes"]
    by_model = [*run.scores(protocol).get("prototypes", {}).values()] or [run.scores(protocol)]
    if "confusion" not in by_model[0]:  # as in a private run, or with very many classes
        return
    counts = sum(np.array(scores["confusion"]) for scores in by_model)
    if not np.any(counts):  # real sites have withheld every class
        return
    axes = _heat_map(f"Confusion: {protocol}", counts, classes, classes)
    axes.set(xlabel="predicted", ylabel="true")
    yield Picture(
        axes.figure,
        "For each true label, the percent of its rows that got each answer. All clients' rows are "
        "pooled, so the diagonal may differ from the mean recall over clients.",
    )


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
            fill = "C0" if gap["clear"] else "white"
            axes.plot(scale * gap["mean"], row, "o", color="C0", mfc=fill)
        axes.set_yticks(range(len(gaps)), _short(gaps))
        axes.set_ylim(len(gaps) - 0.5, -0.5)
        axes.set_xlabel(f"{unit} ({'right' if metric.higher_is_better else 'left'} is better)")
        axes.xaxis.set_major_locator(MaxNLocator(5))
        yield Picture(
            axes.figure,
            f"{title} {PROTOCOLS[protocol]}, minus that of {base}, with 95% intervals. A dot is "
            "filled if its interval excludes zero.",
        )


def _routing(run: FinishedRun) -> Iterator[Picture]:
    if rows := run.summary.get("rows_by_expert"):
        names = sorted([*rows][:_MAX_CLIENTS], key=lambda name: int(np.argmax(rows[name])))
        experts = [*map(str, range(len(rows[names[0]])))]
        title = f"Routing: {run.summary['protocol']}"
        axes = _heat_map(title, [rows[name] for name in names], names, experts)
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
        _add_legend(axes, [*map(str, range(len(load)))], areas, 5)
    yield Picture(
        axes.figure, "Each expert's share of the ordinary clients' choices. Anchors are left out."
    )


def _lambdas(run: FinishedRun) -> Iterator[Picture]:
    members, rows = run.manifest["predictor"].get("members"), run.history[1:]
    names = [*members] if isinstance(members, dict) else []  # an ensemble only counts its members
    if not (rows and names and f"lambda_{names[0]}_{names[0]}" in rows[0]):
        return
    means = [[np.mean([row[f"lambda_{s}_{t}"] for row in rows]) for t in names] for s in names]
    axes = _heat_map("λ: who learns from whom", means, names, names)
    axes.set(xlabel="teacher", ylabel="student")
    yield Picture(axes.figure, "Each teacher's percent of each student's λ, averaged over rounds.")


def _features(run: FinishedRun) -> Iterator[Picture]:
    classes = run.manifest["classes"]
    for name, features in run.summary.get("diagnostics", {}).get("features", {}).items():
        points = np.array(features["points"])
        y = np.array(features["labels"] or [0] * len(points))
        axes, labels = new_axes(f"Features of {_short([name])[0]}"), np.unique(y)
        dots = [axes.scatter(*points[y == label].T, 8, lw=0) for label in labels]
        axes.set_axis_off()
        if features["labels"] and len(labels) <= 10:
            _add_legend(axes, [classes[label] for label in labels], dots, 3)
        coloured = ", coloured by label" if features["labels"] else ""
        yield Picture(axes.figure, f"t-SNE of {len(y)} test rows{coloured}.")


def _line(run: FinishedRun) -> Iterator[Picture]:
    if "line" not in (diagnostics := run.summary.get("diagnostics", {})):
        return
    line, axes = diagnostics["line"], new_axes("Loss along a line")
    axes.plot(line["positions"], line["losses"], marker=".")
    axes.set_xticks([0, 0.5, 1], _short([line["clients"][0], "their mean", line["clients"][1]]))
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
        axes.barh(range(len(names)), [weights[name] for name in names], tick_label=_short(names))
    else:
        axes.hist([*weights.values()], bins=40, range=(0, 1))
        axes.set_ylabel("clients")
    axes.set_xlim(0, 1)
    yield Picture(
        axes.figure, "Each client's mean weight on its test rows. Its private expert has the rest."
    )


# Each of these draws only if the run recorded what it shows.
RUN_CHARTS = (
    _confusion,
    _scores_by_output,
    _routing,
    _load,
    _lambdas,
    _features,
    _line,
    _gate_weights,
)
