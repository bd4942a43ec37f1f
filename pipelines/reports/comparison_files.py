"""A comparison's tables as CSV, Markdown and LaTeX."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_models.tasks.metrics import METRICS
from pipelines.data.spreadsheets import write_csv
from pipelines.reports.markup import latex, latex_table, markdown, markdown_table
from pipelines.reports.text import verdict
from pipelines.reports.text.clients import ON_A_PAGE
from pipelines.reports.text.comparison import by_client, notes, sections, terms
from pipelines.reports.text.terminal import printable
from tfx_artifacts.store import folders

_CSV = {
    "comparison.csv": (
        "methods",
        "name method mean low high worst_tenth rounds bytes_down bytes_up seconds",
    ),
    "differences.csv": ("differences", "ahead behind mean low high clear"),
}
_BY_CLIENT = "protocol name client runs examples rarest_class metric value low high flagged"


def write_tables(folder: Path, comparison: dict[str, Any]) -> None:
    for name, (part, columns) in _CSV.items():
        rows = (
            [protocol, comparison["metric"], *map(_flat(row).get, columns.split())]
            for protocol, own in comparison["protocols"].items()
            for row in own[part]
        )
        with folders.new_file(folder / name) as draft:
            write_csv(draft, ["protocol", "metric", *columns.split()], rows)
    with folders.new_file(folder / "clients.csv") as draft:
        write_csv(draft, _BY_CLIENT.split(), _client_rows(comparison))
    for name, blocks in (("comparison.md", _markdown), ("comparison.tex", _latex)):
        with folders.new_file(folder / name) as draft:
            draft.write_text("\n\n".join(blocks(comparison)) + "\n", "utf-8")


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    low, high = row["interval"] or (None, None)
    return {**row, "low": low, "high": high}


def _client_rows(comparison: dict[str, Any]) -> Iterator[list[Any]]:
    for protocol, own in comparison["protocols"].items():
        for row in own["methods"]:
            for client, found in row["clients"].items():
                counts = map(found.get, ("runs", "examples", "rarest_class"))
                who = [protocol, row["name"], client, *counts]
                for metric in (name for name in METRICS if name in found):
                    ends = found.get("intervals", {}).get(metric) or (None, None)
                    yield [*who, metric, found[metric], *ends, metric in found.get("flagged", ())]


def _markdown(comparison: dict[str, Any]) -> Iterator[str]:
    yield "## Verdict"
    yield from map(markdown, (*verdict.answers(comparison), verdict.export_note(comparison)))
    yield "    " + printable(comparison["verdict"]["export"]).replace("\n", " ")
    yield from (markdown(line.strip()) for line in terms(comparison))
    for title, (header, rows, _), remarks in (
        *sections(comparison),
        *by_client(comparison, ON_A_PAGE),
    ):
        yield f"## {markdown(title)}"
        yield "\n".join(markdown_table(header, ([*map(markdown, row)] for row in rows)))
        yield from map(markdown, remarks)
    yield from map(markdown, notes(comparison))


def _latex(comparison: dict[str, Any]) -> Iterator[str]:
    yield from map(latex, (*verdict.answers(comparison), *terms(comparison)))
    for section in sections(comparison):
        yield rf"\paragraph{{{latex(section.title)}.}} {latex(' '.join(section.remarks))}"
        yield "\n".join(latex_table(*section.table))
    yield from map(latex, notes(comparison))
