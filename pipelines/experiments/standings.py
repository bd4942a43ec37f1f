"""A comparison's tables: the variants ranked under each protocol, and their figures by client."""

import collections
import itertools
import statistics
from typing import Any

from keras_models.tasks.metrics import METRICS, worst_tenth
from pipelines.evaluation import scores
from pipelines.experiments.results import Results, scores_of
from pipelines.options.registry import POOLED

Row = dict[str, Any]
_COSTS = ("rounds", "bytes_down", "bytes_up", "seconds")


def standings(results: Results, *, same_clients: bool = True) -> dict[str, Any]:
    """Without `same_clients`, an id means another client in each repeat, so only the first repeat
    gives figures by client."""
    found = {}
    for protocol in ("unseen_clients", "own_test", "global_test"):
        if not (names := results.scored(protocol)):
            continue
        rows = [_row(results, name, protocol, same_clients) for name in names]
        differences = [
            {"ahead": ahead, "behind": behind, **results.difference(ahead, behind, protocol)}
            for ahead, behind in itertools.combinations(names, 2)
        ]
        found[protocol] = {
            "methods": rows,
            "differences": differences,
            "winner": _winner(rows, differences),
        }
    return found


def _row(results: Results, name: str, protocol: str, same_clients: bool) -> Row:
    runs, figures = results.runs(name), [own for own in results.figures(name, protocol) if own]
    if all(len(own) == 1 for own in figures):  # as where each repeat leaves one client out
        ids = {client for own in figures for client in own}
        figures = [{client: scores.mean([own.get(client) for own in figures]) for client in ids}]
    worst = [worst_tenth(own.values(), results.metric) for own in figures if None not in own]
    each = [scores_of(run, protocol) for run in (runs if same_clients else runs[:1])]
    return {
        "name": name,
        "method": runs[0]["method"],
        **results.level(name, protocol),
        "worst_tenth": scores.mean(worst),
        **{cost: statistics.fmean(run[cost] for run in runs) for cost in _COSTS},
        "clients": _by_client(each),
    }


def _by_client(each: list[scores.Scores]) -> dict[str, Row]:
    """Averages each client's figures, counts and interval ends over the runs that scored it."""
    runs_of = collections.defaultdict(list)
    for found in each:
        for client, own in found.get("clients", {}).items():
            runs_of[client].append(own)

    def merged(runs: list[Row]) -> Row:
        flags = [own["flagged"] for own in runs if "flagged" in own]
        keys = [
            key for key in (*METRICS, "examples", "rarest_class", "intervals") if key in runs[0]
        ]
        return {
            **{key: scores.mean([own.get(key) for own in runs]) for key in keys},
            **({"flagged": flags[0]} if 2 * len(flags) >= len(runs) else {}),
            "runs": len(runs),
        }

    return {client: merged(runs) for client, runs in runs_of.items()}


def _winner(rows: list[Row], differences: list[Row]) -> str | None:
    """Returns the first variant that pools no rows, if it is clearly ahead of every other."""
    names = [row["name"] for row in rows if row["method"] != POOLED]
    leads = [d["clear"] for d in differences if [d["ahead"]] == names[:1] and d["behind"] in names]
    return names[0] if leads and all(leads) else None
