"""Infers each column's kind (number, date, category) and style (such as decimal commas)."""

import dataclasses
import enum
import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_models.base.errors import InputError
from pipelines.data.readers.cells import as_text, text_of
from pipelines.data.readers.source import FAULT, LINE, TIME, Source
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
_BOUND = r"^[<>≤≥]=? ?-?[\d.,]+$"
_MAX_COMPARED = 500  # distinct cells of a block; a column with more is not made of categories
Cell = tuple[int, str]  # its line, and its text


class Trait(enum.Enum):
    """Something about a cell that bears on how its column is read."""

    PERCENT = enum.auto()
    ABOVE_ONE = enum.auto()  # a number above 1 that is not a percentage
    HUNDREDS = enum.auto()  # a whole number of three digits, beside which 3.085 may be 3085
    SHORT_YEAR = enum.auto()
    LOOKALIKE = enum.auto()  # a category such as "Bern." in a column that also has "Bern"


class Evidence(NamedTuple):
    """Counts the cells that decide a column's kind, in the rows that preprocessing is fit on."""

    numbers: int = 0
    dates: int = 0
    texts: int = 0
    distinct: int = 0  # numbers or dates, in the block that has most


@dataclasses.dataclass(frozen=True)
class Profile:
    """Says what a column's cells look like. The profiles of blocks can be merged."""

    failures: dict[str, int]  # cells that don't parse, by style
    ambiguous: dict[str, Cell]  # by kind: the first cell, such as 1,234, that reads in two ways
    evidence: Evidence
    is_serial: bool  # whether it looks like a row number
    traits: dict[Trait, Cell]  # the first cell that has each

    @classmethod
    def of(cls, cells: pa.ChunkedArray, lines: pa.ChunkedArray, fit: np.ndarray) -> "Profile":
        """Profiles one column of a block. `fit` marks the training rows."""
        distinct = cells.combine_chunks().dictionary_encode(null_encoding="encode")
        spelled, positions = distinct.dictionary, distinct.indices.to_numpy()
        filled = ~parsers.is_missing(spelled)[positions]
        failures: dict[str, int] = {}
        ambiguous, values = {}, {}
        for kind, styles in STYLES.items():
            a, b = (_parse(spelled, style)[positions] for style in styles)
            for style, parsed in zip(styles, (a, b), strict=True):
                failures[style] = int((filled & np.isnan(parsed)).sum())
            for row in np.flatnonzero(np.abs(a - b) > 0)[:1]:
                ambiguous[kind] = (lines[row].as_py(), cells[row].as_py())
            values[kind] = np.where(np.isnan(a), b, a)
        numbers = ~np.isnan(values["number"])
        either = np.where(numbers, values["number"], values["date"])
        read = ~np.isnan(either)
        dates, texts = read & ~numbers, filled & ~read
        percent = numbers & parsers.is_percent(spelled)[positions]
        size = np.abs(values["number"])
        masks = {Trait.PERCENT: percent, Trait.ABOVE_ONE: (size > 1) & ~percent}
        if "number" in ambiguous:
            masks[Trait.HUNDREDS] = parsers.matches(spelled, r"^\D*\d{3}\D*$")[positions]
        if dates.any():
            masks[Trait.SHORT_YEAR] = dates & ~parsers.matches(spelled, r"\d{4}")[positions]
        if texts.any() and not pa.types.is_floating(spelled.type):
            masks[Trait.LOOKALIKE] = _lookalikes(spelled)[positions]
            if (size[fit] % 1 > 0).any():  # among measurements, <0.5 is no category
                bounds = texts & parsers.matches(spelled, _BOUND)[positions]
                numbers, texts = numbers | bounds, texts & ~bounds
        firsts = {trait: int(mask.argmax()) for trait, mask in masks.items() if mask.any()}
        traits = {t: (lines[row].as_py(), text_of(cells[row].as_py())) for t, row in firsts.items()}
        counts = (int((mask & fit).sum()) for mask in (numbers, dates, texts))
        evidence = Evidence._make([*counts, len(np.unique(either[read & fit]))])
        return cls(failures, ambiguous, evidence, _is_serial(values["number"]), traits)

    def merge(self, later: "Profile") -> "Profile":
        a, b = self.evidence, later.evidence
        return Profile(
            {style: count + later.failures[style] for style, count in self.failures.items()},
            later.ambiguous | self.ambiguous,
            Evidence(a[0] + b[0], a[1] + b[1], a[2] + b[2], max(a.distinct, b.distinct)),
            self.is_serial and later.is_serial,
            later.traits | self.traits,
        )

    def preferred(self, kind: str) -> str | None:
        """Returns the style in which fewer cells fail, or None for a tie."""
        a, b = STYLES[kind]
        difference = self.failures[a] - self.failures[b]
        return None if not difference else a if difference < 0 else b

    @property
    def kind(self) -> str:
        """Whether the column holds numbers, dates or categories."""
        numbers, dates, texts, distinct = self.evidence
        if not (filled := numbers + dates + texts):
            # It is empty in the training rows, so take whichever kind can hold its other cells.
            return "number" if 0 in map(self.failures.get, STYLES["number"]) else CATEGORY
        kind, read = ("date", dates) if dates > numbers else ("number", numbers)
        one_typo = filled - read == 1 and read >= 4
        share = 0.5 if distinct > _MANY_VALUES else _NUMERIC_SHARE
        return kind if one_typo or read >= share * filled else CATEGORY


Profiles = dict[str, Profile]  # by input name
Kinds = Mapping[str, str]  # "number", "date", CATEGORY or TEXT, by input name
Styles = dict[str, str]  # one of STYLES, CATEGORY or TEXT, by input name


def profile_block(block: pa.Table, names: Iterable[str], fit: np.ndarray | None = None) -> Profiles:
    """Profiles the columns `names`. `fit` marks the training rows, by default all."""
    fit = np.ones(len(block), bool) if fit is None else fit
    return {name: Profile.of(block[name], block[LINE], fit) for name in names}


def merge_profiles(in_order: Sequence[Profiles]) -> Profiles:
    names = in_order[0] if in_order else ()
    return {name: functools.reduce(Profile.merge, (p[name] for p in in_order)) for name in names}


def common_style(kind: str, kinds: Kinds, profiles: Iterable[Profiles]) -> str | None:
    """Returns the style that the columns of `kind` show, or None unless they agree."""
    shown = {table[n].preferred(kind) for table in profiles for n in table if kinds[n] == kind}
    shown.discard(None)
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

    `asked` has the user's choice for numbers and for dates, and `elsewhere` the style of related
    files. `commas_seen` says that the training data had decimal commas, so that no guess is safe.
    """
    shown = {kind: common_style(kind, kinds, [profiles]) for kind in STYLES}

    def style_of(name: str, kind: str) -> str:
        if style := asked.get(kind) or profiles[name].preferred(kind):
            return style
        if first := profiles[name].ambiguous.get(kind):
            if style := shown[kind] or elsewhere.get(kind):
                return style
            line, cell = first
            european = commas_seen or source.separator == ";"
            if kind == "date" or european or "," in cell or Trait.HUNDREDS in profiles[name].traits:
                raise InputError(
                    f"{source.where(line)}: {cell!r} in {_named(source, name)} {_HINTS[kind]}."
                )
        return STYLES[kind][0]

    return {name: style_of(name, k) if k in STYLES else k for name, k in kinds.items()}


def require_one_unit(name: str, files: Sequence[tuple[Source, Profile]]) -> None:
    """Refuses a column that has both `80%`, which is 0.8, and `75`, which may mean 75%."""
    cells: dict[Trait, str] = {}
    for source, profile in files:
        for trait, (line, text) in profile.traits.items():
            cells.setdefault(trait, f"{text!r} ({source.where(line)})")
    if Trait.PERCENT in cells and Trait.ABOVE_ONE in cells:
        raise InputError(
            f"There are percentages and plain numbers in {_named(files[0][0], name)}: "
            f"{cells[Trait.PERCENT]} and {cells[Trait.ABOVE_ONE]}. Write all with a % sign, or all "
            "without."
        )


def column_notes(titles: Mapping[str, str], kinds: Kinds, profiles: Profiles) -> list[str]:
    """Says what was guessed about the columns. `titles` maps their names to their inputs."""

    def having(trait: Trait, kind: str) -> str:
        marked = {n for n in profiles if trait in profiles[n].traits and kinds[n] == kind}
        return ", ".join([repr(title) for title, name in titles.items() if name in marked][:10])

    notes = []
    if named := having(Trait.SHORT_YEAR, "date"):
        notes.append(
            f"Warning: two-digit years in {named} are read as 1969 to 2068, so 40 is 2040. Write "
            "four digits for earlier years."
        )
    if named := having(Trait.LOOKALIKE, CATEGORY):
        notes.append(
            f"Some categories in {named} differ only in spacing, a final period or the like. They "
            "are kept apart."
        )
    return notes


def has_failures(profiles: Profiles, styles: Styles) -> bool:
    return any(profile.failures.get(styles[name]) for name, profile in profiles.items())


def mark_failures(block: pa.Table, styles: Styles, source: Source) -> pa.Table:
    """Adds a fault to each row that has a cell which does not parse in its column's style."""
    faults: list[str | None] = [None] * len(block)
    for name, style in styles.items():
        if style not in (CATEGORY, TEXT):
            cells, what = block[name], "a finite number" if style in STYLES["number"] else "a date"
            for row in np.flatnonzero(np.isnan(_parse(cells, style)) & ~parsers.is_missing(cells)):
                faults[row] = faults[row] or (
                    f"{text_of(cells[row].as_py())[:60]!r} is not {what}, as "
                    f"{_named(source, name)} needs. Mend or empty the cell, or partition with that "
                    "column in --categorical or --drop."
                )
    return block.append_column(FAULT, pa.array(faults, pa.string()))


def convert(
    block: pa.Table,
    styles: Styles,
    vocabularies: Mapping[str, Sequence[str] | None] | None = None,
    in_points: Container[str] = (),
) -> pa.Table:
    """Converts numbers and dates to float32, and categories to text.

    For a trained model, `vocabularies` has its categories, and `in_points` the columns in which
    `80%` is 80.
    """

    def column(name: str) -> pa.ChunkedArray | np.ndarray:
        if name not in styles:
            return block[name]
        if styles[name] == TEXT:
            return as_text(block[name])
        if styles[name] == CATEGORY:
            return parsers.as_categories(as_text(block[name]), (vocabularies or {}).get(name, ()))
        scale = np.where(parsers.is_percent(block[name]), 100, 1) if name in in_points else 1
        return (_parse(block[name], styles[name]) * scale).astype(np.float32)

    return pa.table({name: column(name) for name in block.column_names})


def _parse(cells: parsers.Cells, style: str) -> np.ndarray:
    values = parsers.parse(cells, style)
    return np.where(np.abs(values) <= _MAX_FLOAT32, values, np.nan)


def _lookalikes(distinct: pa.Array) -> np.ndarray:
    """Marks the categories that differ from an earlier one only in a way that people overlook."""
    if len(distinct) > _MAX_COMPARED:
        return np.zeros(len(distinct), bool)
    first: dict[str, str] = {}
    words = pc.ascii_lower(parsers.as_categories(distinct)).to_pylist()
    keys = (parsers.folded(word).rstrip(".") for word in words)
    return np.array([first.setdefault(k, w) != w for k, w in zip(keys, words, strict=True)])


def _is_serial(numbers: np.ndarray) -> bool:
    """Tests for distinct whole numbers that either only rise or lie close together."""
    steps = np.diff(np.sort(numbers))
    distinct = (numbers % 1 == 0).all() and (steps > 0).all()
    return bool(distinct and ((np.diff(numbers) > 0).all() or steps.mean() < 2))


def _named(source: Source, name: str) -> str:
    columns = {input_name: f"the column {column!r}" for column, input_name in source.inputs.items()}
    return columns.get(name, "--time_column" if name == TIME else f"the column {name!r}")
