"""Handles codes for missing values, such as -999: those that the user names, and those it finds."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_models.base.errors import check_choice
from keras_models.base.people import MIN_PEOPLE
from pipelines.data.readers.cells import text_of
from pipelines.data.readers.source import canonical
from pipelines.data.schema.parsers import Cells, normal_form

Ends = dict[float, int]  # how often each of a column's lowest and highest numbers occurs
_END_VALUES = 12
_NINES = re.compile(r"-?(9{2,}[5-8]?|9[78]|8{2,}|7{2,})(\.9+|\.25)?|-[789](\.9+)?")
_OTHER_CODES = re.compile(r"0|-1|-?(10{2,}|1e\+\d+|(\d)\2{2,})|255|-32768|32767|65535")
_SHORT_SCALE = set(range(6))
_VARIED = 10  # different values. With fewer, 0 or -1 may well be a step of a scale


class Declared:
    """The codes of `--missing_values`. An item is a code for all columns, or `COLUMN=CODE`.

    `COLUMN=` names no code, and says that all of that column's values are real.
    """

    def __init__(self, items: Sequence[str]) -> None:
        self._everywhere = [item for item in items if "=" not in item]
        self._by_column: dict[str, list[str]] = {}
        for column, _, code in (item.rpartition("=") for item in items if "=" in item):
            self._by_column.setdefault(column.strip(), []).append(code.strip())

    def require_columns(self, columns: Sequence[str]) -> None:
        known = set(map(canonical, columns))
        for column in self._by_column:
            if canonical(column) not in known:
                check_choice("column in --missing_values:", column, columns)

    def of(self, column: str) -> list[str]:
        return [*self._everywhere, *filter(None, self._own(column))]

    def allows_guess(self, column: str) -> bool:
        return "" not in self._own(column)

    def _own(self, column: str) -> list[str]:
        named = self._by_column.items()
        return [
            code for name, codes in named if canonical(name) == canonical(column) for code in codes
        ]


def is_code(cells: Cells, codes: Iterable[str]) -> np.ndarray:
    """Marks the cells that equal one of `codes`, in any letter case, or as -999.0 equals -999."""
    wanted = {normal_form(code).casefold() for code in codes}
    distinct = pc.unique(cells)
    if pa.types.is_floating(cells.type):
        numbers = pa.array([float(code) for code in wanted if _is_number(code)], pa.float32())
        return np.array(pc.is_in(cells.cast(pa.float32(), safe=False), numbers))
    # Only a cell that starts like a code is worth a closer look.
    starts = pa.array({code[:1] for code in wanted}, pa.string())
    likely = distinct.filter(
        pc.is_in(pc.utf8_lower(pc.utf8_slice_codeunits(distinct, 0, 1)), starts)
    )
    found = [text for text in likely.to_pylist() if _spellings(text) & wanted]
    return np.array(pc.is_in(cells, pa.array(found, pa.string())))


def without_codes(block: pa.Table, codes: Mapping[str, Sequence[str]]) -> pa.Table:
    """Empties the cells that hold a code. `codes` has those of some of the block's columns."""

    def emptied(name: str) -> Cells:
        cells = block[name]
        if not codes.get(name):
            return cells
        empty = None if pa.types.is_floating(cells.type) else ""
        return pc.if_else(is_code(cells, codes[name]), empty, cells)

    return pa.table({name: emptied(name) for name in block.column_names})


def ends_of(values: np.ndarray, counts: np.ndarray) -> Ends:
    """Keeps the ends of a column's different `values`, which are sorted."""
    is_end = np.ones(len(values), bool)
    is_end[_END_VALUES:-_END_VALUES] = False
    return dict(zip(values[is_end].tolist(), counts[is_end].tolist(), strict=True))


def merged_ends(first: Ends, second: Ends) -> Ends:
    values = sorted(first.keys() | second.keys())
    del values[_END_VALUES:-_END_VALUES]
    return {value: first.get(value, 0) + second.get(value, 0) for value in values}


def guessed_codes(
    ends: Ends, *, with_nine: bool = False, public_rows: int = MIN_PEOPLE
) -> list[str]:
    """Returns the numbers that look like codes, and lie apart from all of the column's others.

    A positive one must be common, since a rare one may be real. `with_nine` also takes a 9 beside
    a scale of up to five steps, which among classes may just be a digit. A number that looks
    like no code needs `public_rows`, since one person's real value repeats in all their visits.
    """
    texts = {value: text_of(float(f"{value:.7g}")) for value in ends}
    usual = [value for value in sorted(ends) if not _NINES.fullmatch(texts[value])]
    codes = []
    for end in (0, -1):
        others = usual[1:] if end == 0 else usual[:-1]
        if len(others) < _VARIED:
            continue
        value = usual[end]
        looks_like_code = bool(_OTHER_CODES.fullmatch(texts[value]))
        is_common = ends[value] >= (MIN_PEOPLE if looks_like_code else public_rows)
        if is_common and _stands_apart(value, looks_like_code, others, ends):
            codes.append(value)
            usual = others
    for value in ends.keys() - {*usual, *codes} if len(usual) > 1 else ():
        is_common = ends[value] >= MIN_PEOPLE
        if value < 0 <= usual[0] or _gap(value, usual) > (0.5 if is_common else 3):
            codes += [value] if is_common or value < 0 else []
    if with_nine and ends.get(9, 0) >= MIN_PEOPLE and len(scale := {*usual} - {9}) > 1:
        codes += [9.0] * (scale <= _SHORT_SCALE)
    return [texts[value] for value in sorted(codes)]


def public_codes(codes: Iterable[str], ends: Ends, public_rows: int) -> list[str]:
    """Keeps the guessed codes that an export may list. Any but -999 and the like might be a few
    people's real value."""
    return [
        code
        for code in codes
        if (code.startswith("-9") and _NINES.fullmatch(code))
        or ends.get(float(code), 0) >= public_rows
    ]


def _stands_apart(value: float, looks_like_code: bool, others: list[float], ends: Ends) -> bool:
    """Judges a column's lowest or highest number, which is not made of nines."""
    if value == -1 and others[0] >= 0:
        return others[0] > 0 or ends[value] > 3 * ends[others[0]]
    return _gap(value, others) > (5 if looks_like_code else 10)


def _gap(value: float, others: list[float]) -> float:
    """Measures how far `value` lies outside the sorted `others`, in multiples of their range."""
    return max(others[0] - value, value - others[-1]) / (others[-1] - others[0])


def _spellings(text: str) -> set[str]:
    return {normal_form(text).casefold(), normal_form(text.replace(",", ".")).casefold()}


def _is_number(code: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.\d+)?", code))
