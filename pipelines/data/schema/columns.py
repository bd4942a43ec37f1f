"""Infers each column's kind (number, date, category) and style (such as decimal commas)."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from keras_models.base.errors import InputError
from pipelines.data.readers.cells import as_text, text_of
from pipelines.data.readers.source import FAULT, LINE, Source
from pipelines.data.schema import parsers
from pipelines.data.schema.parsers import STYLES

CATEGORY, TEXT = "category", "text"  # the kinds, and the styles, of columns that are not parsed
_NUMERIC_SHARE = 0.9  # a column with this share of numbers is numeric
_MANY_VALUES = 20  # half is enough if it has more distinct numbers than this
_MAX_FLOAT32 = np.finfo(np.float32).max
_HINTS = {
    "number": "may have a decimal or a thousands mark. Pass --decimal point or --decimal comma",
    "date": "may start with the day or the month. Pass --date_order day_first or month_first",
}
Cell = tuple[int, str]  # its line, and its text


class Evidence(NamedTuple):
    """Counts the cells that decide a column's kind, in the rows that preprocessing is fit on."""

    numbers: int = 0
    dates: int = 0
    texts: int = 0
    distinct: int = 0  # numbers or dates, in the block that has most


@dataclasses.dataclass(frozen=True)
class Profile:
    failures: dict[str, int]  # cells that don't parse, by style
    ambiguous: dict[str, Cell]  # by kind: the first cell, such as 1,234, that reads in two ways
    evidence: Evidence
    is_serial: bool  # whether it looks like a row number

    @classmethod
    def of(cls, cells: pa.ChunkedArray, lines: pa.ChunkedArray, fit: np.ndarray) -> "Profile":
        distinct = cells.combine_chunks().dictionary_encode(null_encoding="encode")
        spelled, positions = distinct.dictionary, distinct.indices.to_numpy()
        filled = ~parsers.is_missing(spelled)[positions]
        failures: dict[str, int] = {}
        ambiguous, values = {}, {}
        for kind, styles in STYLES.items():
            a, b = (_parse(spelled, style)[positions] for style in styles)
            failures |= {
                s: int((filled & np.isnan(v)).sum()) for s, v in zip(styles, (a, b), strict=True)
            }
            for at in np.flatnonzero(np.abs(a - b) > 0)[:1]:
                ambiguous[kind] = (lines[at].as_py(), cells[at].as_py())
            values[kind] = np.where(np.isnan(a), b, a)
        numbers = ~np.isnan(values["number"])
        either = np.where(numbers, values["number"], values["date"])
        read = ~np.isnan(either)
        counts = (int((mask & fit).sum()) for mask in (numbers, read & ~numbers, filled & ~read))
        evidence = Evidence(*[*counts, len(np.unique(either[read & fit]))])
        return cls(failures, ambiguous, evidence, _is_serial(values["number"]))

    def merge(self, later: "Profile") -> "Profile":
        a, b = self.evidence, later.evidence
        return Profile(
            {style: count + later.failures[style] for style, count in self.failures.items()},
            later.ambiguous | self.ambiguous,
            Evidence(a[0] + b[0], a[1] + b[1], a[2] + b[2], max(a.distinct, b.distinct)),
            self.is_serial and later.is_serial,
        )

    def preferred(self, kind: str) -> str | None:
        """Returns the style in which fewer cells fail, or None for a tie."""
        a, b = STYLES[kind]
        difference = self.failures[a] - self.failures[b]
        return None if not difference else a if difference < 0 else b

    @property
    def kind(self) -> str:
        numbers, dates, texts, distinct = self.evidence
        if not (filled := numbers + dates + texts):
            # Training ignores it, so take whichever kind can hold its cells.
            return "number" if 0 in map(self.failures.get, STYLES["number"]) else CATEGORY
        kind, read = ("date", dates) if dates > numbers else ("number", numbers)
        one_typo = filled - read == 1 and read >= 4
        share = 0.5 if distinct > _MANY_VALUES else _NUMERIC_SHARE
        return kind if one_typo or read >= share * filled else CATEGORY


Profiles = dict[str, Profile]  # by input name
Kinds = Mapping[str, str]  # "number", "date", CATEGORY or TEXT, by input name
Styles = dict[str, str]  # one of STYLES, CATEGORY or TEXT, by input name


def profile_block(block: pa.Table, names: Iterable[str], fit: np.ndarray | None = None) -> Profiles:
    fit = np.ones(len(block), bool) if fit is None else fit
    return {name: Profile.of(block[name], block[LINE], fit) for name in names}


def merge_profiles(in_order: Sequence[Profiles]) -> Profiles:
    names = in_order[0] if in_order else ()
    return {name: functools.reduce(Profile.merge, (p[name] for p in in_order)) for name in names}


def common_style(kind: str, kinds: Kinds, profiles: Iterable[Profiles]) -> str | None:
    """Returns the style that the columns of `kind` show, or None unless they agree."""
    shown = {own[n].preferred(kind) for own in profiles for n in own if kinds[n] == kind} - {None}
    return shown.pop() if len(shown) == 1 else None


def choose_styles(
    source: Source,
    kinds: Kinds,
    profiles: Profiles,
    asked: Mapping[str, str | None],
    elsewhere: Mapping[str, str | None],
    *,
    commas_seen: bool = False,
) -> Styles:
    """Returns each column's style, or raises an error that names an ambiguous cell.

    By kind, `asked` has the user's choice, and `elsewhere` the style of related files.
    `commas_seen` says that the training data had decimal commas, so that no guess is safe.
    """
    shown = {kind: common_style(kind, kinds, [profiles]) for kind in STYLES}

    def style_of(name: str, kind: str) -> str:
        if style := asked.get(kind) or profiles[name].preferred(kind):
            return style
        if first := profiles[name].ambiguous.get(kind):
            if style := shown[kind] or elsewhere.get(kind):
                return style
            line, cell = first
            if kind == "date" or commas_seen or "," in cell or source.separator == ";":
                raise InputError(
                    f"{source.where(line)}: {cell!r} in {_named(source, name)} {_HINTS[kind]}."
                )
        return STYLES[kind][0]

    return {name: style_of(name, k) if k in STYLES else k for name, k in kinds.items()}


def has_failures(profiles: Profiles, styles: Styles) -> bool:
    return any(own.failures.get(styles[name]) for name, own in profiles.items())


def mark_failures(block: pa.Table, styles: Styles, source: Source) -> pa.Table:
    """Adds a fault to each row that has a cell which does not parse in its column's style."""
    faults: list[str | None] = [None] * len(block)
    for name, style in styles.items():
        if style not in (CATEGORY, TEXT):
            cells, what = block[name], "a finite number" if style in STYLES["number"] else "a date"
            for at in np.flatnonzero(np.isnan(_parse(cells, style)) & ~parsers.is_missing(cells)):
                faults[at] = faults[at] or (
                    f"{text_of(cells[at].as_py())[:60]!r} is not {what}, as {_named(source, name)} "
                    "needs. Mend or empty the cell, or partition with that column in --categorical "
                    "or --drop."
                )
    return block.append_column(FAULT, pa.array(faults, pa.string()))


def convert(block: pa.Table, styles: Styles) -> pa.Table:
    """Converts numbers and dates to float32, and categories to text."""

    def column(name: str) -> pa.ChunkedArray | np.ndarray:
        if name not in styles:
            return block[name]
        if styles[name] == TEXT:
            return as_text(block[name])
        if styles[name] == CATEGORY:
            return parsers.as_categories(as_text(block[name]))
        return _parse(block[name], styles[name]).astype(np.float32)

    return pa.table({name: column(name) for name in block.column_names})


def _parse(cells: parsers.Cells, style: str) -> np.ndarray:
    values = parsers.parse(cells, style)
    return np.where(np.abs(values) <= _MAX_FLOAT32, values, np.nan)


def _is_serial(numbers: np.ndarray) -> bool:
    """Tests for distinct whole numbers that either only rise or lie close together."""
    steps = np.diff(np.sort(numbers))
    distinct = (numbers % 1 == 0).all() and (steps > 0).all()
    return bool(distinct and ((np.diff(numbers) > 0).all() or steps.mean() < 2))


def _named(source: Source, name: str) -> str:
    columns = {own: f"the column {column!r}" for column, own in source.inputs.items()}
    return columns.get(name, "--time_column")
