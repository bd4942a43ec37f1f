"""A comparison and a sweep in words and cells, which every output format shares."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

from rich.filesize import decimal

from keras_models.base.options import option_value
from keras_models.tasks.metrics import METRICS, main_metric, task_kind
from pipelines.options.registry import POOLED
from pipelines.reports.text import clients as client_text
from pipelines.reports.text import verdict
from pipelines.reports.text.figures import PROTOCOLS, capital, full_title, number, span
from pipelines.reports.text.run import describe_options
from pipelines.reports.text.terminal import Table, say, table


class Section(NamedTuple):
    title: str
    table: Table
    remarks: list[str]


def terms(comparison: dict[str, Any]) -> Iterator[str]:
    """Says what the variants had alike, and what still differs."""
    if count := comparison["settings_tried"]:
        chosen = {
            name: [describe_options(one["chosen"]) for one in own["repeats"] if one.get("chosen")]
            for name, own in comparison["variants"].items()
        }
        each = {
            name: " or ".join(dict.fromkeys(own)) or "no choice" for name, own in chosen.items()
        }
        yield f"Each method took the best of {count} settings on validation data: {_grouped(each)}."
    if "differs" not in comparison:  # the first release did not record it
        return
    if not count:
        yield "No learning rate was tuned. --budget 3 lets each method try three."
    if any(own["options"].get("patience") for own in comparison["variants"].values()):
        yield "Runs stop early, and keep the round that is best on validation data."
    if rows := comparison["server_examples"]:
        yield f"Every method, training alone too, may start from the server's {rows:,} rows."
    yield (
        "What still differs:"
        if comparison["differs"]
        else "All have the same model and shared options."
    )
    for option, each in comparison["differs"].items():
        yield f"  {option}: {_grouped(each)}."


def _grouped(values: dict[str, str]) -> str:
    """Lists each value with the variants that have it."""
    names = collections.defaultdict(list)
    for name, value in values.items():
        names["none" if value in ("None", "") else value].append(name)
    return "; ".join(f"{value} for {', '.join(own)}" for value, own in names.items())


def sections(comparison: dict[str, Any]) -> Iterator[Section]:
    metric, repeats = comparison["metric"], len(comparison["repeats"])
    shown = METRICS[metric]
    # The first release gave the worst tenth in the task's main metric.
    worst = shown if "verdict" in comparison else METRICS[main_metric(task_kind(comparison))]
    for protocol, own in comparison["protocols"].items():
        base, gaps = differences_from_one(comparison, protocol)
        header = ["method", shown.title, "95% interval", "difference", "95% interval"]
        header += [
            "worst tenth" + f" ({worst.title})" * (worst is not shown),
            "rounds",
            "traffic",
            "time",
        ]
        rows = [
            [
                row["name"] + " (reference)" * (row["method"] == POOLED),
                shown.format(row["mean"]),
                span(row["interval"], shown),
                number(gap["mean"], shown, "+") if (gap := gaps.get(row["name"])) else "",
                span(gap["interval"], shown, "+") if gap else "",
                worst.format(row["worst_tenth"]),
                f"{row['rounds']:,.0f}",
                *_costs(row),
            ]
            for row in own["methods"]
        ]
        title = f"{capital(full_title(metric))} {PROTOCOLS[protocol]} ({protocol})"
        remarks = [f"Differences are from {base}, paired.", *_lead(own)] if gaps else []
        if len(own["methods"][0].get("clients", ())) == 1:
            remarks.append("Only one client was scored, so the intervals say nothing of others.")
        yield Section(
            f"{title}, over {repeats} repeat{'s' * (repeats > 1)}", Table(header, rows), remarks
        )


def differences_from_one(comparison: dict[str, Any], protocol: str) -> tuple[str, dict[str, Any]]:
    """Returns the recommended variant, or else the first, and each other's score less its score."""
    own = comparison["protocols"][protocol]
    names = [row["name"] for row in own["methods"]]
    base = comparison["recommended"] if comparison.get("recommended") in names else names[0]
    found = {}
    for one in own["differences"]:
        if one["behind"] == base:
            found[one["ahead"]] = one
        elif one["ahead"] == base:
            ends = one["interval"] and [-end for end in one["interval"][::-1]]
            found[one["behind"]] = {**one, "mean": -one["mean"], "interval": ends}
    return base, {name: found[name] for name in names if name in found}


def by_client(comparison: dict[str, Any], most: int) -> Iterator[Section]:
    """Tabulates every metric of the recommended variant."""
    if (row := verdict.recommended_row(comparison)) and (clients := row["clients"]):
        yield Section(
            f"{row['name']} by client, {PROTOCOLS[comparison['verdict']['protocol']]}",
            client_text.client_table(clients, comparison["metric"], most),
            [
                _repeats_by_client(comparison),
                *client_text.client_notes(clients, most, "clients.csv"),
            ],
        )


def methods_by_client(comparison: dict[str, Any], most: int) -> Iterator[Section]:
    """Tabulates the metric for each client and each variant."""
    metric = comparison["metric"]
    for protocol, own in comparison["protocols"].items():
        each = {row["name"]: row["clients"] for row in own["methods"] if row.get("clients")}
        if len(each) > 1:
            clients = each.get(comparison["recommended"]) or next(iter(each.values()))
            rows = [
                [
                    name,
                    f"{clients[name]['examples']:,.0f}",
                    *(client_text.cell(one.get(name), metric) for one in each.values()),
                ]
                for name in client_text.worst_first(clients, metric)[:most]
            ]
            yield Section(
                f"{capital(full_title(metric))} by client and method, {PROTOCOLS[protocol]}",
                Table(["client", "rows", *each], rows),
                [*client_text.client_notes(clients, most, "clients.csv")],
            )


def notes(comparison: dict[str, Any]) -> Iterator[str]:
    if not METRICS[comparison["metric"]].higher_is_better:
        yield f"A lower {full_title(comparison['metric'])} is better."
    yield f"The intervals cover {comparison['intervals_cover']}."
    if comparison.get("private"):
        yield "ε holds for one run. Those of all these runs add up."
    if names := comparison.get("verdict", {}).get("not_validated"):
        yield (
            f"The verdict passed over {', '.join(names)}, for lack of the same validation rows. "
            "Partition with --validation_clients 0."
        )
    for name, reason in comparison.get("dropped", {}).items():
        yield f"{name} was dropped after the first repeat: {reason}."
    for name, reason in comparison.get("skipped", {}).items():
        yield f"{name} was not tried: {reason}"
    for name, reason in comparison["failures"].items():
        yield f"{name} failed, and is left out: {reason}"


def show_comparison(comparison: dict[str, Any]) -> None:
    say(*terms(comparison), "")
    for section in (*sections(comparison), *by_client(comparison, client_text.IN_A_TERMINAL)):
        say(section.title)
        table(*section.table)
        say(*section.remarks, "")
    say(*notes(comparison), "", *map(str, verdict.answers(comparison)))
    say(verdict.export_note(comparison), f"  {comparison['verdict']['export']}")


def show_sweep(sweep: dict[str, Any]) -> None:
    score = METRICS[sweep["metric"]].format
    done = [one for one in sweep["trials"] if "failure" not in one]
    table(
        [*sweep["best"]["settings"], f"validation {sweep['metric']}", "traffic", "time"],
        (
            [*map(option_value, one["settings"].values()), score(one["validation"]), *_costs(one)]
            for one in done
        ),
        left=0,
    )
    for one in sweep["trials"]:
        if "failure" in one:
            say(f"{describe_options(one['settings'])} failed: {one['failure']}")
    best = describe_options(sweep["best"]["settings"])
    say(f"The best on validation data, from one seed: {best}.")


def _costs(spent: dict[str, Any]) -> list[str]:
    return [decimal(round(spent["bytes_down"] + spent["bytes_up"])), f"{spent['seconds']:,.1f} s"]


def _repeats_by_client(comparison: dict[str, Any]) -> str:
    if comparison["same_clients"]:
        return "A client's figures and 95% intervals are means over the repeats that scored it."
    return "Figures and 95% intervals are of the first repeat, since each deals out other clients."


def _lead(own: dict[str, Any]) -> Iterator[str]:
    first, *others = [row["name"] for row in own["methods"] if row["method"] != POOLED] or [""]
    level = [
        one["behind"]
        for one in own["differences"]
        if one["ahead"] == first and one["behind"] in others and not one["clear"]
    ]
    if not others:
        return
    if own["methods"][0]["interval"] is None:
        yield f"{first} leads, in one repeat. Raise --seeds to get intervals."
    elif level:
        yield f"{first} leads, but not clearly over {', '.join(level)}."
    else:
        yield f"{first} leads every other method clearly."
