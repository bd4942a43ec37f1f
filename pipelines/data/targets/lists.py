"""Splits cells that hold lists, such as `a;b`, `["a", "b"]` or `['a', 'b']`, into their items."""

import contextlib
import json
import re
from collections.abc import Sequence

from pipelines.data.readers.cells import text_of

_BRACKETS = ("[]", "()", "{}")
_SEPARATORS = "|;,"  # the first of them that a column has is its separator
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")
_MISSING = ("na", "n/a", "#n/a", "nan", "null", "?")


def looks_like_lists(cells: Sequence[str]) -> bool:
    """Returns whether some cell joins items that also occur in other cells."""
    items = [item for own in split_cells(cells) for item in set(own or ())]
    return len(set(items)) < min(len(items), len(cells))


def split_cells(cells: Sequence[str]) -> list[list[str] | None]:
    """Returns the items of each of a column's cells, or None where the cell is missing.

    An empty cell is an empty list, unless the column writes its lists in brackets.
    """
    if any(map(_has_brackets, cells)):
        return [None if _is_missing(cell) or not cell else _bracketed(cell) for cell in cells]
    separator = next((mark for mark in _SEPARATORS if any(mark in cell for cell in cells)), ",")
    return [None if _is_missing(cell) else _stripped(cell.split(separator)) for cell in cells]


def _bracketed(cell: str) -> list[str]:
    if not _has_brackets(cell):
        return [cell]
    with contextlib.suppress(ValueError, RecursionError):
        return [text_of(item) for item in json.loads(f"[{cell[1:-1]}]")]
    inside = cell[1:-1].strip()
    if inside.startswith(("'", '"')):
        return _stripped([double or single for double, single in _QUOTED.findall(inside)])
    is_numpy = "," not in inside and inside.lstrip("-")[:1].isdigit()  # as in [1 0 1]
    return _stripped(inside.split() if is_numpy else re.split(f"[{_SEPARATORS}]", inside))


def _has_brackets(cell: str) -> bool:
    return cell[:1] + cell[-1:] in _BRACKETS


def _is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def _stripped(items: Sequence[str]) -> list[str]:
    return [item.strip() for item in items if item.strip()]
