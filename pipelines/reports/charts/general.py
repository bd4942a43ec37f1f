"""The charts that any method has."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from keras_models.tasks.metrics import METRICS, counted_clients
from pipelines.data.dataset import Dataset
from pipelines.reports.charts.canvas import add_legend, heat_map, new_axes, short
from pipelines.reports.document import Picture
from pipelines.reports.finished_run import FinishedRun
from pipelines.reports.label_mixes import label_skew, mixes, spread, strata_title
from pipelines.reports.text.figures import PROTOCOLS, capital, full_title, metric_of

Groups = dict[str, list[FinishedRun]]  # each method's runs
_COSTS = {"rounds": (), "traffic": ("bytes_down", "bytes_up"), "time in rounds": ("seconds",)}
_MAX_CLIENTS, _MAX_DOTS, _MAX_BARS = 200, 500, 30
_BY_OUTPUT = {
    "recall_by_class": "Recall by class",
    "f1_by_label": "F1 by label",
    "auc_by_label": "AUC by label",
    "r2_by_target": "R² by target",
}


def learning_curves(groups: Groups) -> Iterator[Picture]:
    metric = next(iter(groups.values()))[0].summary["metric"]

    def having(column: str) -> Groups:
        return {n: own for n, own in groups.items() if own[0].history[-1].get(column) is not None}

    columns = {f"{rows}_{metric}": METRICS[metric] for rows in ("validation", "global_test")}
    column = max(columns, key=lambda one: len(having(one)))
    column = column if having(column) else "loss"
    shown, title = having(column), column.replace("_", " ").capitalize()
    title = re.sub(r"\b(rmse|mae|auc|f1|r2)\b", lambda found: found[0].upper(), title)
    bands = " Bands span the runs." * any(len(own) > 1 for own in shown.values())
    absent = [name for name in groups if name not in shown]
    note = f" Not scored by round: {', '.join(absent)}." * bool(absent)
    for cost, parts in _COSTS.items() if shown else ():
        axes, lines = new_axes(f"{title} against {cost}"), []
        for at, runs in enumerate(groups.values()):
            if runs in shown.values():
                lines.append(_curve(axes, runs, column, parts, at))
        axes.grid(alpha=0.3)
        if column in columns and columns[column].unit == "%":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=not parts))
        if parts:
            axes.xaxis.set_major_formatter(EngFormatter("B" if cost == "traffic" else "s"))
        add_legend(axes, list(shown), lines)
        yield Picture(axes.figure, f"{title} against {cost}.{bands}{note}")


def _curve(axes: Any, runs: list[FinishedRun], column: str, parts: tuple[str, ...], at: int) -> Any:
    """Draws the mean and the range of the runs, over the rounds that all of them scored."""
    scored = ({row["round"] for row in one.history if row.get(column) is not None} for one in runs)
    rounds = sorted(set.intersection(*scored))
    scores = np.array([[one.history[number][column] for number in rounds] for one in runs])
    spent = [
        np.cumsum([sum(row.get(part) or 0 for part in parts) for row in one.history])[rounds]
        for one in runs
    ]
    x, colour = np.mean(spent, axis=0) if parts else rounds, f"C{at % 10}"
    axes.fill_between(x, scores.min(axis=0), scores.max(axis=0), color=colour, alpha=0.2, lw=0)
    style = {"linestyle": "-" if at < 10 else "--", "marker": "." * (len(rounds) < 12)}
    return axes.plot(x, scores.mean(axis=0), color=colour, **style)[0]


def client_spread(groups: Groups) -> Iterator[Picture]:
    main = metric_of(next(iter(groups.values()))[0].summary)
    title = capital(full_title(main))
    for protocol in ("unseen_clients", "own_test"):
        each = {name: _client_scores(runs, protocol, main) for name, runs in groups.items()}
        if not any(each.values()):
            continue
        axes = new_axes(f"{title} by client: {protocol}", 1.2 + 0.4 * len(each))
        for at, own in enumerate(each.values()):
            if own:
                random = np.random.default_rng(0)
                dots = random.permutation(own)[:_MAX_DOTS]
                heights = at + random.uniform(-0.25, 0.25, len(dots))
                axes.scatter(dots, heights, 12, color=f"C{at % 10}", alpha=0.5, lw=0)
                axes.vlines(np.median(own), at - 0.35, at + 0.35, color="black")
        axes.set_yticks(range(len(each)), short(each))
        axes.set_ylim(len(each) - 0.5, -0.5)
        if METRICS[main].unit == "%":
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.xaxis.set_major_locator(MaxNLocator(5))
        yield Picture(
            axes.figure,
            f"{title} {PROTOCOLS[protocol]}. A dot is one client in one run, and the bar is "
            "the median.",
        )


def _client_scores(runs: list[FinishedRun], protocol: str, metric: str) -> list[float]:
    found = (one.summary["protocols"].get(protocol, {}) for one in runs)
    each = (
        counted_clients(own.get("clients", {}), metric) or own.get(f"{metric}_by_client", {})
        for own in found
    )
    return [score for own in each for score in own.values() if score is not None]


def label_map(dataset: Dataset) -> Picture:
    shown = spread(dataset.clients, _MAX_CLIENTS)
    names = [client["id"] for client in shown]
    axes = heat_map("Labels by client", mixes(shown), names, dataset.strata)
    axes.set(xlabel=strata_title(dataset.task), ylabel="client")
    return Picture(
        axes.figure,
        f"Percent of each client's examples, for {len(shown):,} of {len(dataset.clients):,} "
        f"clients. The label skew is {label_skew(dataset.clients):.2f}.",
    )


def scores_by_output(finished: FinishedRun) -> Iterator[Picture]:
    """Draws each label's or target's score, and each class's where there is no confusion matrix."""
    protocol = finished.summary["protocol"]
    found = finished.summary["protocols"][protocol]
    many = len(finished.run.manifest["classes"]) > _MAX_BARS
    for key, title in _BY_OUTPUT.items():
        known = {name: score for name, score in found.get(key, {}).items() if score is not None}
        if not known or (key == "recall_by_class" and not many):
            continue
        axes = new_axes(f"{title}: {protocol}", 3.2 if many else 1.2 + 0.19 * len(known))
        if many:
            axes.hist([*known.values()], bins=40)
            axes.set_ylabel("count")
        else:
            axes.barh(range(len(known)), [*known.values()], tick_label=short(known))
            axes.invert_yaxis()
        if key != "r2_by_target":
            axes.set_xlim(0, 1)
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        yield Picture(axes.figure, f"{title}, for the {len(known):,} that have a score.")


def confusion(finished: FinishedRun) -> Iterator[Picture]:
    protocol, classes = finished.summary["protocol"], finished.run.manifest["classes"]
    found = finished.summary["protocols"][protocol]
    each = [*found.get("prototypes", {"": found}).values()]
    if "confusion" not in each[0]:  # as in a private run, or with very many classes
        return
    counts = sum(np.array(own["confusion"]) for own in each)
    axes = heat_map(f"Confusion: {protocol}", counts, classes, classes)
    axes.set(xlabel="predicted", ylabel="true")
    yield Picture(axes.figure, "Percent of each true label's rows.")
