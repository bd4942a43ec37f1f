"""The dicts that `train`, `compare` and `predict` return, which a notebook shows as tables."""

from typing import Any

import numpy as np

from pipelines.reports.documents import Block, Document, Table, to_html_fragment
from pipelines.reports.text.comparison import comparison_document
from pipelines.reports.text.figures import CLIENTS_IN_A_TERMINAL
from pipelines.reports.text.run import run_document

_ROWS, _COLUMNS = 10, 12


class Summary(dict[str, Any]):
    """A run's `summary.json`."""

    def _repr_html_(self) -> str:
        return to_html_fragment(run_document(self, brief=True))


class Comparison(dict[str, Any]):
    """A comparison's `comparison.json`."""

    def _repr_html_(self) -> str:
        return to_html_fragment(comparison_document(self, CLIENTS_IN_A_TERMINAL))


class Predictions(dict[str, np.ndarray]):
    """The columns that `predict` would write, by their headings."""

    def _repr_html_(self) -> str:
        shown, rows = [*self][:_COLUMNS], len(next(iter(self.values())))
        cells = [[_text(self[name][row]) for name in shown] for row in range(min(rows, _ROWS))]
        blocks: list[Block] = [Table(shown, cells, 0), f"{rows:,} rows of {len(self):,} columns."]
        return to_html_fragment(Document("Predictions", blocks, []))


def _text(cell: Any) -> str:
    if np.ndim(cell):
        return "×".join(map(str, np.shape(cell)))
    return f"{cell:.4g}" if isinstance(cell, float | np.floating) else str(cell)
