"""The charts that any method has."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from pipelines.data.dataset import Dataset
from pipelines.reports.charts.canvas import add_legend, heat_map, new_axes, short
from pipelines.reports.document import Picture
from pipelines.reports.finished_run import FinishedRun
from pipelines.reports.label_mixes import label_skew, mixes, spread, strata_title

Groups = dict[str, list[FinishedRun]]  # each method's runs
_COSTS = {"rounds": (), "traffic": ("bytes_down", "bytes_up"), "time in rounds": ("seconds",)}
_MAX_CLIENTS, _MAX_DOTS = 200, 500


def learning_curves(groups: Groups) -> Iterator[Picture]:
    metric = next(iter(groups.values()))[0].summary["metric"]

    def having(column: str) -> Groups:
        return {n: own for n, own in groups.items() if own[0].history[-1].get(column) is not None}

    columns = (f"validation_{metric}", "global_test_accuracy")
    column = max(columns, key=lambda one: len(having(one)))
    column = column if having(column) else "loss"
    shown, title = having(column), column.replace("_", " ").capitalize()
    bands = " Bands span the runs." * any(len(own) > 1 for own in shown.values())
    absent = [name for name in groups if name not in shown]
    note = f" Not scored by round: {', '.join(absent)}." * bool(absent)
    for cost, parts in _COSTS.items() if shown else ():
        axes, lines = new_axes(f"{title} against {cost}"), []
        for at, runs in enumerate(groups.values()):
            if runs in shown.values():
                lines.append(_curve(axes, runs, column, parts, at))
        axes.grid(alpha=0.3)
        if column != "loss":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=not parts))
        if parts:
            axes.xaxis.set_major_formatter(EngFormatter("B" if cost == "traffic" else "s"))
        add_legend(axes, list(shown), lines)
        yield Picture(axes.figure, f"{title} against {cost}.{bands}{note}")


def _curve(axes: Any, runs: list[FinishedRun], column: str, parts: tuple[str, ...], at: int) -> Any:
    """Over the rounds that every run scored."""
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
    for protocol in ("unseen_clients", "own_test"):
        each = {name: _accuracies(runs, protocol) for name, runs in groups.items()}
        if not any(each.values()):
            continue
        axes = new_axes(f"Accuracy by client: {protocol}", 1.2 + 0.4 * len(each))
        for at, own in enumerate(each.values()):
            if own:
                random = np.random.default_rng(0)
                dots = random.permutation(own)[:_MAX_DOTS]
                heights = at + random.uniform(-0.25, 0.25, len(dots))
                axes.scatter(dots, heights, 12, color=f"C{at % 10}", alpha=0.5, lw=0)
                axes.vlines(np.median(own), at - 0.35, at + 0.35, color="black")
        axes.set_yticks(range(len(each)), short(each))
        axes.set_ylim(len(each) - 0.5, -0.5)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.xaxis.set_major_locator(MaxNLocator(5))
        yield Picture(axes.figure, "A dot is one client in one run, and the bar is the median.")


def _accuracies(runs: list[FinishedRun], protocol: str) -> list[float]:
    found = (one.summary["protocols"].get(protocol, {}) for one in runs)
    return [value for own in found for value in own.get("accuracy_by_client", {}).values()]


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
