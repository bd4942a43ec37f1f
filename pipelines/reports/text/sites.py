"""Prints how the sites' columns compare."""

from typing import Any

from pipelines.reports.documents import say, some, table
from pipelines.reports.text.coverage import listed

_MOST_COLUMNS = 40


def show_sites(survey: dict[str, Any]) -> None:
    sites = survey["sites"]
    odd = {(conflict["column"], conflict["client"]) for conflict in survey["conflicts"]}
    named = {column for column, _ in odd} | {survey["label"]}
    shown = [
        column
        for place, column in enumerate(survey["columns"])
        if place < _MOST_COLUMNS or column["column"] in named
    ]
    rows = [["rows", "", *(f"{site['examples']:,}" for site in sites.values())]]
    for column in shown:
        name = column["column"]
        cells = (_cell(column["sites"][site]) + " !" * ((name, site) in odd) for site in sites)
        rows.append([name, column["kind"], *cells])
    say(f"Task: {survey['task']}, with {some(survey['classes'])}")
    table(["column", "kind", *sites], rows, left=2)
    say("A number is the typical size of a site's values, without their sign.")
    if more := len(survey["columns"]) - len(shown):
        say(f"--json lists {more:,} more columns.")
    if silent := [name for name, site in sites.items() if not site["tells_outline"]]:
        say(f"No numbers are shown for {listed(silent)}. A run compares them there.")
    say(
        *survey["notes"],
        *(f"{site} is left out: {why}." for site, why in survey["left_out"].items()),
    )
    say(f"A run would stop. {survey['stops']}" if survey["stops"] else "The sites agree.")


def _cell(told: dict[str, Any]) -> str:
    if told["missing_share"] == 1:
        return "empty"
    shown = f"{told['typical_size']:,g}" if told["typical_size"] else some(told["values"] or (), 5)
    return shown + f" ({told['missing_share'] or 0:.0%} missing)" * bool(told["missing_share"])
