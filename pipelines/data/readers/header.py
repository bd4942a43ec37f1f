"""Finds the header among the first rows of a CSV file or a sheet."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

from pipelines.data.readers.cells import MISSING_NUMBER
from pipelines.data.readers.source import Request, canonical
from pipelines.data.readers.table import is_label

_NUMERIC = re.compile(r"[-+−(<>$€£¥. ]*\d[\d\s.,:/%)eETZ$€£¥+-]*")  # a number or a date
_COLUMNS_EXAMINED = 30  # at each end of a row


class Row(NamedTuple):
    line: int
    cells: Sequence[str]


def find_header(sample: Sequence[Row], request: Request) -> tuple[Row, bool]:
    """Returns the header, or else the table's first row, and whether that row is a header.

    The header is the first row that names the requested columns and is not data. Titles above it
    fill at most half of the table's width.
    """
    # Empty columns around the table are no part of it.
    filled = {at for row in sample for at, cell in enumerate(row.cells) if cell}
    width = max(len(filled & set(range(common_width([row.cells for row in sample])[0]))), 1)
    wide = [row for row in sample if 2 * sum(map(bool, row.cells)) > width] or list(sample)
    wanted = request.columns
    for row in [*wide, *sample]:
        names = [cell for cell in row.cells if canonical(cell) in wanted]
        if not wanted <= set(map(canonical, names)):
            continue
        if request.labelled and not request.label:
            names += [cell for cell in row.cells if is_label(cell, request)]
        others = [other.cells for other in wide if other.cells != row.cells]
        if not _is_data(row.cells, others) and (names or row is wide[0]):
            return row, True
        # Years or wavelengths may name columns too. They then look like data.
        if row is wide[0] and names and not any(_is_value(n, row.cells, others) for n in names):
            return row, True
    first = wide[0].cells
    others = [row.cells for row in wide if row.cells != first]  # a header may be repeated
    return wide[0], not _is_data(first, others or [row.cells for row in wide[1:]])


def common_width(rows: Sequence[Sequence[object]]) -> tuple[int, int]:
    """Returns the commonest number of cells, and how many rows have it."""
    widths = collections.Counter(len(cells) for cells in rows if cells)
    return max(widths.items(), key=lambda item: (item[1], item[0]), default=(0, 0))


def is_all_numbers(cells: Sequence[str]) -> bool:
    return all(_NUMERIC.fullmatch(cell) for cell in cells if cell)


def _is_data(cells: Sequence[str], others: Sequence[Sequence[str]]) -> bool:
    """Tests whether a row's cells are like the other cells of their columns."""
    votes = 0
    for at, cell in enumerate(cells):
        if _COLUMNS_EXAMINED <= at < len(cells) - _COLUMNS_EXAMINED:
            continue
        column = [one for one in _column(others, at) if one.lower() not in MISSING_NUMBER]
        if not column or cell.lower() in MISSING_NUMBER:
            continue
        numeric = 2 * sum(bool(_NUMERIC.fullmatch(one)) for one in column) > len(column)
        if cell in column or (numeric and _NUMERIC.fullmatch(cell)):
            votes += 1
        elif numeric:
            return False  # a word above numbers is a name
        elif 2 * len(set(column)) <= len(column):
            votes -= 1  # a new word among a few categories probably is
    return votes > 0


def _is_value(name: str, cells: Sequence[str], others: Sequence[Sequence[str]]) -> bool:
    """Tests whether a requested name is in this row by chance, as a class or a small number."""
    if name.isdecimal() and len(name) < 6:
        numbers = [cell for cell in cells if _NUMERIC.fullmatch(cell)]
        counting = [[str(start + at) for at in range(len(numbers))] for start in (0, 1)]
        if len(numbers) > 1 and numbers in counting:  # as pandas names columns by default
            return False
        if int(name) <= len(cells):
            return True
    return name in _column(others, cells.index(name))


def _column(rows: Sequence[Sequence[str]], at: int) -> list[str]:
    return [cells[at] for cells in rows if at < len(cells)]
