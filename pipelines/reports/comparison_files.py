"""Writes a comparison as CSV, Markdown and LaTeX."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from keras_models.tasks.registry import METRICS
from pipelines.data.spreadsheets import write_csv
from pipelines.reports.document.markup import to_latex, to_markdown
from pipelines.reports.text.clients import CLIENTS_ON_A_PAGE
from pipelines.reports.text.comparison import Comparison, comparison_document
from tfx_artifacts.store import folders

_METHOD_COLUMNS = "metric name method mean low high worst_tenth rounds bytes_down bytes_up seconds"
_DIFFERENCE_COLUMNS = "metric ahead behind mean low high clear"
_CLIENT_COLUMNS = "name client runs examples rarest_class metric value low high flagged"


def write_comparison_files(folder: Path, comparison: Comparison) -> None:
    def write(name: str, columns: str, rows: Iterable[dict[str, Any]]) -> None:
        header = ["protocol", *columns.split()]
        with folders.new_file(folder / name) as draft:
            write_csv(draft, header, ([*map(row.get, header)] for row in rows))

    write("comparison.csv", _METHOD_COLUMNS, _rows(comparison, "methods"))
    write("differences.csv", _DIFFERENCE_COLUMNS, _rows(comparison, "differences"))
    write("clients.csv", _CLIENT_COLUMNS, _client_rows(comparison))
    with folders.new_file(folder / "comparison.md") as draft:
        draft.write_text(to_markdown(comparison_document(comparison, CLIENTS_ON_A_PAGE)), "utf-8")
    with folders.new_file(folder / "comparison.tex") as draft:
        draft.write_text(to_latex(comparison_document(comparison, max_clients=0)), "utf-8")


def _rows(comparison: Comparison, table: str) -> Iterator[dict[str, Any]]:
    for protocol, standing in comparison["protocols"].items():
        for row in standing[table]:
            low, high = row["interval"] or (None, None)
            yield row | {
                "protocol": protocol,
                "metric": comparison["metric"],
                "low": low,
                "high": high,
            }


def _client_rows(comparison: Comparison) -> Iterator[dict[str, Any]]:
    for row in _rows(comparison, "methods"):
        for client, scores in row["clients"].items():
            for metric in (name for name in METRICS if name in scores):
                low, high = scores.get("intervals", {}).get(metric) or (None, None)
                flagged = metric in scores.get("flagged", ())
                cells = {"value": scores[metric], "low": low, "high": high, "flagged": flagged}
                yield {**row, **scores, "client": client, "metric": metric, **cells}
