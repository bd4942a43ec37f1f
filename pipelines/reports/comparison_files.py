"""A comparison's tables as CSV, Markdown and LaTeX."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipelines.data.spreadsheets import write_csv
from pipelines.reports.markup import latex, latex_table, markdown, markdown_table
from pipelines.reports.text.comparison import notes, sections
from tfx_artifacts.store import folders

_CSV = {
    "comparison.csv": (
        "methods",
        "name method mean low high worst_tenth rounds bytes_down bytes_up seconds",
    ),
    "differences.csv": ("differences", "ahead behind mean low high clear"),
}


def write_tables(folder: Path, comparison: dict[str, Any]) -> None:
    for name, (part, columns) in _CSV.items():
        rows = (
            [protocol, comparison["metric"], *map(_flat(row).get, columns.split())]
            for protocol, own in comparison["protocols"].items()
            for row in own[part]
        )
        with folders.new_file(folder / name) as draft:
            write_csv(draft, ["protocol", "metric", *columns.split()], rows)
    for name, blocks in (("comparison.md", _markdown), ("comparison.tex", _latex)):
        with folders.new_file(folder / name) as draft:
            draft.write_text("\n\n".join(blocks(comparison)) + "\n", "utf-8")


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    low, high = row["interval"] or (None, None)
    return {**row, "low": low, "high": high}


def _markdown(comparison: dict[str, Any]) -> Iterator[str]:
    for section in sections(comparison):
        yield f"## {section.title}"
        for header, rows, _ in section.tables:
            yield "\n".join(markdown_table(header, ([*map(markdown, row)] for row in rows)))
        yield markdown(section.verdict)
    yield from map(markdown, notes(comparison))


def _latex(comparison: dict[str, Any]) -> Iterator[str]:
    for section in sections(comparison):
        yield rf"\paragraph{{{latex(section.title)}.}} {latex(section.verdict)}"
        for table in section.tables:
            yield "\n".join(latex_table(*table))
    yield from map(latex, notes(comparison))
