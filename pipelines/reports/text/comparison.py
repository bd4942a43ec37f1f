"""A comparison and a sweep in words and cells, which every output format shares."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from rich.filesize import decimal

from keras_models.base.options import option_value
from keras_models.tasks.metrics import METRICS, Metric, main_metric, task_kind
from pipelines.options.registry import CEILING
from pipelines.reports.text.run import describe_options
from pipelines.reports.text.terminal import Table, say, table


class Section(NamedTuple):
    title: str
    tables: list[Table]
    verdict: str


def sections(comparison: dict[str, Any]) -> Iterator[Section]:
    metric, repeats = comparison["metric"], len(comparison["repeats"])
    shown, main = METRICS[metric], METRICS[main_metric(task_kind(comparison))]
    worst = "worst tenth" if shown is main else f"worst tenth ({main.title})"
    difference = "points" if shown.unit == "%" else "difference"
    for protocol, own in comparison["protocols"].items():
        header = ["method", metric, "95% interval", worst, "rounds", "traffic", "time"]
        methods = [
            [
                row["name"] + " (ceiling)" * (row["method"] == CEILING),
                shown.format(row["mean"]),
                _interval(row, shown, ""),
                main.format(row["worst_tenth"]),
                f"{row['rounds']:,.0f}",
                *_costs(row),
            ]
            for row in own["methods"]
        ]
        pairs = [
            [
                one["ahead"],
                one["behind"],
                _number(one["mean"], shown, "+"),
                _interval(one, shown, "+"),
            ]
            for one in own["differences"]
        ]
        tables = [
            Table(header, methods),
            Table(["of", "over", difference, "95% interval"], pairs, 2),
        ]
        title = f"{protocol}, over {repeats} repeat{'s' * (repeats > 1)}"
        yield Section(title, [one for one in tables if one.rows], _verdict(own))


def notes(comparison: dict[str, Any]) -> Iterator[str]:
    if not METRICS[comparison["metric"]].higher_is_better:
        yield f"A lower {comparison['metric']} is better."
    yield f"The intervals cover {comparison['intervals_cover']}."
    if count := comparison["settings_tried"]:
        yield f"Each method took the best of {count} settings, on validation data:"
        for name, own in comparison["variants"].items():
            chosen = dict.fromkeys(describe_options(repeat["chosen"]) for repeat in own["repeats"])
            yield f"{name} chose {' or '.join(chosen)}."
    for name, reason in comparison["failures"].items():
        yield f"{name} failed, and is left out: {reason}"


def show_comparison(comparison: dict[str, Any]) -> None:
    for section in sections(comparison):
        say(section.title)
        for own in section.tables:
            table(*own)
        say(section.verdict, "")
    say(*notes(comparison))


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


def _number(value: float, metric: Metric, sign: str) -> str:
    if metric.unit == "%":
        return f"{100 * value:{sign}.1f}"
    return sign * (value >= 0) + metric.format(value)


def _interval(found: dict[str, Any], metric: Metric, sign: str) -> str:
    return " to ".join(_number(end, metric, sign) for end in found["interval"] or ()) or "n/a"


def _verdict(own: dict[str, Any]) -> str:
    federated = [row for row in own["methods"] if row["method"] != CEILING]
    if own["winner"]:
        return f"{own['winner']} is ahead of every other federated method."
    if len(federated) < 2:
        return "There is no other federated method to rank."
    if federated[0]["interval"] is None:
        return "No winner: one repeat gives no interval. Raise --seeds."
    first = federated[0]["name"]
    rivals = {row["name"] for row in federated}
    level = [
        one["behind"]
        for one in own["differences"]
        if one["ahead"] == first and one["behind"] in rivals and not one["clear"]
    ]
    return f"No winner: the interval includes zero for {first} over {', and over '.join(level)}."
