"""Chooses the variant that a comparison recommends, from validation scores alone, and says whether
it beats a constant guess."""

import dataclasses
import shlex
import statistics
from pathlib import Path
from typing import Any

from keras_models.tasks.registry import METRICS
from pipelines.experiments.results import VALIDATION, Results, Summary, scored_ids, scores_of
from pipelines.options.registry import ALONE, POOLED, load_method
from pipelines.reports.text.figures import full_title, gap
from pipelines.runs.run import Run
from pipelines.sites.paths import RUNS

_SMALL_SHARE = 0.2  # a gap is small up to this share of the leader's distance from a perfect score


def is_personal(method: str) -> bool:
    """Tells whether each client has a model of its own, so that a new client has none."""
    return load_method(method).protocol == "own_test"


def verdict(results: Results, use: str, folder: Path) -> tuple[str, dict[str, Any]]:
    """Returns the name of the variant to ship, and the rest of the verdict."""
    results = dataclasses.replace(results, discounts_tiny=True)
    method = {name: results.first(name)["method"] for name in results.summaries}
    eligible = [name for name in method if method[name] != POOLED] or [*method]
    shared = [name for name in eligible if not is_personal(method[name])]
    if use == "new_clients":
        eligible, use = (shared, use) if shared else (eligible, "trained_clients")
    name, reason = _choose(results, eligible, folder)
    first = results.first(name)
    wanted = ["unseen_clients"] * (use == "new_clients") + ["own_test", "global_test"]
    protocol = next((protocol for protocol in wanted if name in results.ranked(protocol)), None)
    run, personal = Run(folder / first["run"]), is_personal(method[name])
    ranked = (rivals(results, eligible) or [eligible])[0]
    return name, {
        "use": use,
        "protocol": protocol,
        "reason": reason,
        "score": results.estimate(name, protocol) if protocol else None,
        "constant": _against_constant(results, name, eligible, protocol) if protocol else None,
        "run": first["run"],
        "export": _export_command(run, folder / "model", personal),
        "model_by_client": personal,
        "at_sites": personal and "run_id" in run.manifest,
        "not_validated": [other for other in eligible if other not in ranked],
        "federated_or_alone": _federated_or_alone(results, name),
    }


def _against_constant(
    results: Results, recommended: str, eligible: list[str], protocol: str
) -> dict[str, Any] | None:
    """Returns the recommended variant's lead over a constant guess, and who clearly beats that."""
    names = [name for name in results.ranked(protocol) if name in eligible]
    leads = {name: results.against_constant(name, protocol) for name in names}
    if not (own := leads[recommended]):
        return None
    return {**own, "beaten_by": [name for name, lead in leads.items() if lead and lead["clear"]]}


def _export_command(run: Run, out: Path, personal: bool) -> str:
    paths = [str(run.path), "--out", str(out)]
    if not personal:
        return shlex.join(["fedweave", "export", *paths])
    if "run_id" in run.manifest:  # only a client's own site has its model
        paths = [f"STATE/{RUNS}/{run.manifest['run_id']}", "--out", out.name]
    client = next(iter(run.manifest["predictor"]["clients"]))
    return shlex.join(["fedweave", "export", *paths, f"--client={client}"])


def rivals(results: Results, names: list[str]) -> list[list[str]]:
    """Groups the variants that were validated on the same rows, each group with its best first.

    The group that was validated on held-out clients, which personal models can't be, comes first.
    """
    groups: dict[bool, list[str]] = {False: [], True: []}
    for name in results.ranked(VALIDATION):
        if name in names:
            trained = {*scored_ids(scores_of(results.first(name), "own_test"))}
            validated = scored_ids(scores_of(results.first(name), VALIDATION))
            groups[any(client in trained for client in validated)].append(name)
    return [group for group in groups.values() if group]


def small_gap(results: Results, leader: str) -> float:
    """Returns how far behind `leader` a variant may be on validation data, and still be close."""
    metric = METRICS[results.metric]
    perfect = metric.perfect
    return _SMALL_SHARE * abs(results.estimate(leader, VALIDATION)["mean"] - perfect)


def _choose(results: Results, names: list[str], folder: Path) -> tuple[str, str]:
    """Returns the simplest variant that is as good as the best, and the reason for the choice."""

    def simplest(among: list[str]) -> str:
        return min(among, key=lambda name: _complexity(results.runs(name), folder))

    if len(names) == 1:
        return names[0], "It is the only method compared that serves this use."
    if not (groups := rivals(results, names)):
        return simplest(names), "It is the simplest, and no validation rows could rank the methods."
    (leader, *others), metric = groups[0], METRICS[results.metric]
    if not others:
        return leader, "No other method that serves this use was validated on the same rows."
    title = full_title(results.metric)
    gaps = {name: results.difference(leader, name, VALIDATION) for name in others}
    small = small_gap(results, leader)
    # A variant within one standard error ties with the leader. Within two, it ties only if the gap
    # is small, because two would give up too much where validation clients are few.
    tied = [
        name
        for name, behind in gaps.items()
        if abs(behind["mean"]) <= max(behind["error"], min(2 * behind["error"], small))
    ]
    chosen = simplest([leader, *tied])
    if chosen != leader:
        return chosen, (
            f"On validation data, {leader} leads it in {title} by {gap(gaps[chosen], metric)}, "
            "which may be noise. Of the methods that are so close, it is the simplest and cheapest."
        )
    if tied:
        return leader, (
            f"It has the best {title} on validation data, and none of the methods close to "
            f"it ({', '.join(tied)}) is simpler or cheaper."
        )
    return leader, (
        f"It has the best {title} on validation data, ahead of {others[0]} by "
        f"{gap(gaps[others[0]], metric)}."
    )


def _complexity(runs: list[Summary], folder: Path) -> tuple[Any, ...]:
    """Returns a key that sorts training alone before FedAvg, and that before other methods.

    Ties go to the variant without `--adapt`, and then to the least size, traffic and steps.
    """
    first = runs[0]
    size = float(f"{Run(folder / first['run']).start_file.stat().st_size:.1e}")
    traffic = statistics.fmean(run["bytes_down"] + run["bytes_up"] for run in runs)
    steps = statistics.fmean(run["local_steps"] for run in runs)
    plain = first["method"] in (ALONE, "fedavg")
    return first["method"] != ALONE, not plain, first["adapt"], size, traffic, steps


def _federated_or_alone(results: Results, recommended: str) -> dict[str, Any] | None:
    """Compares federating with training alone, on the clients' own test rows.

    The recommended variant stands for its side. The other side sends its best on validation data.
    """
    sides: dict[bool, list[str]] = {False: [], True: []}
    tested = results.ranked("own_test")
    for name in results.summaries:
        if name in tested and (method := results.first(name)["method"]) != POOLED:
            sides[method == ALONE].append(name)
    if not all(sides.values()):
        return None
    federated, alone = (
        recommended if recommended in side else (rivals(results, side) or [side])[0][0]
        for side in sides.values()
    )
    difference = results.difference(federated, alone, "own_test")
    leader = "federated" if METRICS[results.metric].sign * difference["mean"] > 0 else "alone"
    better = leader if difference["clear"] else None
    return {"federated": federated, "alone": alone, **difference, "better": better}
