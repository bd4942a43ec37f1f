"""Splits cells that list labels, as Python, R, JSON and people write them."""

import contextlib
import json
import re
from collections.abc import Sequence

from pipelines.data.readers.cells import MISSING_CATEGORY, text_of

_SEPARATORS = "|;,"  # the first of them that a column has is its separator
_BRACKETED = re.compile(
    r"\[(.*)\]|\{(.*)\}|(?:c|list|set|array)?\((.*)\)|character\(0\)", re.DOTALL
)
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")


def split_cells(cells: Sequence[str]) -> list[list[str] | None]:
    """Splits the cells of one file's column into their items. A missing cell gives None.

    An empty cell is an empty list, unless the column has lists in brackets and none without.
    """
    bracketed = {cell: match for cell in cells if (match := _BRACKETED.fullmatch(cell))}
    plain = [cell for cell in cells if cell not in bracketed]
    separator = next((mark for mark in _SEPARATORS if any(mark in cell for cell in plain)), "")
    missing = set(MISSING_CATEGORY) - ({""} if separator or not bracketed else set())

    def items_of(cell: str) -> list[str] | None:
        if cell in bracketed:
            return _items_inside("".join(filter(None, bracketed[cell].groups())).strip())
        if cell.lower() in missing:
            return None
        return _stripped(cell.split(separator) if separator else [cell])

    lists = list(map(items_of, cells))
    known = {item for items in lists for item in items or ()}
    return [
        items if cell in bracketed else items and [p for item in items for p in _parts(item, known)]
        for cell, items in zip(cells, lists, strict=True)
    ]


def _parts(item: str, known: set[str]) -> list[str]:
    """Splits an item at another separator too, if each part is a label of its own elsewhere."""
    parts = _stripped(re.split(f"[{_SEPARATORS}]", item))
    return parts if len(parts) > 1 and known.issuperset(parts) else [item]


def _items_inside(inside: str) -> list[str]:
    with contextlib.suppress(ValueError, RecursionError):
        return [text_of(item) for item in json.loads(f"[{inside}]")]
    if inside.lstrip("[").startswith(("'", '"')):
        return _stripped([double or single for double, single in _QUOTED.findall(inside)])
    is_numpy = "," not in inside and inside.lstrip("-")[:1].isdigit()  # as in [1 0 1]
    parts = inside.split() if is_numpy else re.split(f"[{_SEPARATORS}]", inside)
    return _stripped([part.strip().strip('"') for part in parts])


def _stripped(items: Sequence[str]) -> list[str]:
    return [item.strip() for item in items if item.strip()]
