"""What a comparison recommends. Every choice here reads validation figures alone."""

import shlex
import statistics
from pathlib import Path
from typing import Any

from keras_models.tasks.metrics import METRICS
from pipelines.experiments.results import VALIDATION, Results, Summary
from pipelines.options.registry import ALONE, POOLED, load_method
from pipelines.reports.text.figures import full_title, gap
from pipelines.runs.run import Run

_TIE_IN_ERRORS = 2


def is_personal(method: str) -> bool:
    """Tells whether each client has a model of its own, so that a new client has none."""
    return load_method(method).protocol == "own_test"


def verdict(results: Results, use: str, folder: Path) -> tuple[str, dict[str, Any]]:
    """Returns the name of the variant to ship, and the rest of the verdict."""
    method = {name: results.first(name)["method"] for name in results.summaries}
    eligible = [name for name in method if method[name] != POOLED] or [*method]
    shared = [name for name in eligible if not is_personal(method[name])]
    if use == "new_clients":
        eligible, use = (shared, use) if shared else (eligible, "trained_clients")
    name, reason = _choose(results, eligible, folder)
    first = results.first(name)
    wanted = ["unseen_clients"] * (use == "new_clients") + ["own_test", "global_test"]
    protocol = next((one for one in wanted if name in results.scored(one)), None)
    words = ["fedweave", "export", str(folder / first["run"]), "--out", str(folder / "model")]
    if personal := is_personal(method[name]):
        words.append(
            f"--client={next(iter(Run(folder / first['run']).manifest['predictor']['clients']))}"
        )
    return name, {
        "use": use,
        "protocol": protocol,
        "reason": reason,
        "run": first["run"],
        "export": shlex.join(words),
        "model_by_client": personal,
        "not_validated": [
            n for n in eligible if n not in (rivals(results, eligible) or [eligible])[0]
        ],
        "federated_or_alone": _federated_or_alone(results, name),
    }


def rivals(results: Results, names: list[str]) -> list[list[str]]:
    """Groups the variants that were validated on the same rows, each group with its best first.
    Personal models can't be validated on held-out clients."""
    groups: dict[bool, list[str]] = {False: [], True: []}
    for name in results.scored(VALIDATION):
        first = results.first(name)
        if name in names:
            groups[
                not first[VALIDATION].get("clients", {}).keys().isdisjoint(_trained(first))
            ].append(name)
    return [group for group in groups.values() if group]


def _trained(run: Summary) -> dict[str, Any]:
    return run["protocols"].get("own_test", {}).get("clients", {})


def _choose(results: Results, names: list[str], folder: Path) -> tuple[str, str]:
    def simplest(among: list[str]) -> str:
        return min(among, key=lambda name: _complexity(results.runs(name), folder))

    if len(names) == 1:
        return names[0], "It is the only method compared that serves this use."
    if not (groups := rivals(results, names)):
        return simplest(names), "It is the simplest, and no validation rows could rank the methods."
    (leader, *others), metric = groups[0], METRICS[results.metric]
    if not others:
        return leader, "It is the only method compared that has validation rows of this kind."
    title = full_title(results.metric)
    gaps = {name: results.difference(leader, name, VALIDATION) for name in others}
    tied = [n for n, own in gaps.items() if abs(own["mean"]) <= _TIE_IN_ERRORS * own["error"]]
    chosen = simplest([leader, *tied])
    if chosen != leader:
        return chosen, (
            "It is the simplest and cheapest of the methods that validation data can't tell from "
            f"the best, {leader}, whose {title} there is better by {gap(gaps[chosen], metric)}."
        )
    if tied:
        return leader, (
            f"It has the best {title} on validation data, and none of the methods close to "
            f"it ({', '.join(tied)}) is simpler or cheaper."
        )
    return leader, (
        f"It has the best {title} on validation data, ahead of the next, {others[0]}, by "
        f"{gap(gaps[others[0]], metric)}."
    )


def _complexity(runs: list[Summary], folder: Path) -> tuple[Any, ...]:
    """Orders variants: no federation, then FedAvg, then the rest; each by its models' size, and
    then by its traffic and its steps."""
    first = runs[0]
    size = float(f"{Run(folder / first['run']).start_file.stat().st_size:.1e}")
    traffic = statistics.fmean(run["bytes_down"] + run["bytes_up"] for run in runs)
    steps = statistics.fmean(run["local_steps"] for run in runs)
    plain = first["method"] in (ALONE, "fedavg")
    return first["method"] != ALONE, not plain, first["adapt"], size, traffic, steps


def _federated_or_alone(results: Results, recommended: str) -> dict[str, Any] | None:
    """Sets a federated variant against each client alone, on the clients' own test shares. Each
    side is the recommended variant, or else its best on validation data."""
    sides: dict[bool, list[str]] = {False: [], True: []}
    tested = results.scored("own_test")
    for name in results.summaries:
        if name in tested and (method := results.first(name)["method"]) != POOLED:
            sides[method == ALONE].append(name)
    if not all(sides.values()):
        return None
    federated, alone = (
        recommended if recommended in side else (rivals(results, side) or [side])[0][0]
        for side in sides.values()
    )
    found = results.difference(federated, alone, "own_test")
    better = "federated" if METRICS[results.metric].sign * found["mean"] > 0 else "alone"
    return {
        "federated": federated,
        "alone": alone,
        **found,
        "better": better if found["clear"] else None,
    }
