"""A comparison's figures: means with 95% intervals, paired differences, and whether any wins."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

from scipy.special import stdtrit

from keras_models.tasks.metrics import METRICS, main_metric, task_kind
from pipelines.evaluation.scores import worst_tenth
from pipelines.options.registry import CEILING

Summary = dict[str, Any]


def estimate(values: Sequence[float]) -> dict[str, Any]:
    """Returns the mean and Student's 95% interval for it. One value gives no interval."""
    mean = statistics.fmean(values)
    if len(values) < 2:
        return {"mean": mean, "interval": None}
    half = float(stdtrit(len(values) - 1, 0.975)) * statistics.stdev(values) / len(values) ** 0.5
    return {"mean": mean, "interval": [mean - half, mean + half]}


def standings(
    summaries: dict[str, list[list[Summary]]], metric: str, *, by_client: bool = False
) -> dict[str, Any]:
    """Ranks the variants under each protocol that two share, given each one's runs by repeat.

    With `by_client`, a repeat has one unseen client.
    """
    found, sign = {}, METRICS[metric].sign
    for protocol in ("unseen_clients", "own_test", "global_test"):
        own = {
            name: repeats
            for name, repeats in summaries.items()
            if all(protocol in run["protocols"] for runs in repeats for run in runs)
        }
        if len(own) < min(2, len(summaries)):
            continue
        values = {name: _by_repeat(repeats, protocol, metric) for name, repeats in own.items()}
        # A client with one class has no AUC, whatever the method.
        scored = [None not in repeat for repeat in zip(*values.values(), strict=True)]
        if not any(scored):
            continue
        values = {name: [*itertools.compress(each, scored)] for name, each in values.items()}
        rows = [_row(name, own[name], values[name], protocol) for name in own]
        if by_client and protocol == "unseen_clients":
            for row in rows:
                main = main_metric(task_kind(own[row["name"]][0][0]))
                row["worst_tenth"] = worst_tenth(_by_repeat(own[row["name"]], protocol, main), main)
        rows.sort(key=lambda row: -sign * row["mean"])
        differences = [_difference(*pair, sign) for pair in itertools.combinations(rows, 2)]
        found[protocol] = {
            "methods": rows,
            "differences": differences,
            "winner": _winner(rows, differences),
        }
    return found


def _by_repeat(repeats: list[list[Summary]], protocol: str, figure: str) -> list[Any]:
    each = [[run["protocols"][protocol].get(figure) for run in runs] for runs in repeats]
    return [None if None in own else statistics.fmean(own) for own in each]


def _row(name: str, repeats: list[list[Summary]], values: list[float], protocol: str) -> Summary:
    runs, worst = [*itertools.chain(*repeats)], _by_repeat(repeats, protocol, "worst_tenth")
    return {
        "name": name,
        "method": runs[0]["method"],
        **estimate(values),
        "values": values,
        "worst_tenth": None if None in worst else statistics.fmean(worst),
        **{
            cost: statistics.fmean(run[cost] for run in runs)
            for cost in ("rounds", "bytes_down", "bytes_up", "seconds")
        },
    }


def _difference(ahead: Summary, behind: Summary, sign: int) -> dict[str, Any]:
    """Returns the first's score less the second's, which is negative where lower is better."""
    found = estimate([a - b for a, b in zip(ahead["values"], behind["values"], strict=True)])
    clear = bool(found["interval"] and min(sign * end for end in found["interval"]) > 0)
    return {"ahead": ahead["name"], "behind": behind["name"], **found, "clear": clear}


def _winner(rows: list[Summary], differences: list[dict[str, Any]]) -> str | None:
    """Returns the first federated variant, if it is clearly ahead of every other."""
    names = [row["name"] for row in rows if row["method"] != CEILING]
    leads = [d["clear"] for d in differences if [d["ahead"]] == names[:1] and d["behind"] in names]
    return names[0] if leads and all(leads) else None
