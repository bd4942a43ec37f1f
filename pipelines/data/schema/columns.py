"""Infers each column's kind (number, date, category) and style (such as decimal commas)."""

import dataclasses
import enum
import functools
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_models.base.errors import InputError
from pipelines.data.readers.cells import as_text, text_of
from pipelines.data.readers.source import FAULT, LINE, TIME, Source, canonical
from pipelines.data.schema import missing, parsers, units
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
_FEW_VALUES = 10  # so few are categories if they mix, as "6 months", "2 years" and "never" do
_NO_UNIT = "~"
_OTHER_UNIT = 1.8  # plain numbers that differ by this factor have a unit of their own
_BIRTH = re.compile(r"birth|born|dob|geb|naiss|nacim|nasc")
_FUTURE = re.compile(r"expir|(^|_)(due|until|end|next)(_|$)|schedul|matur|renew|deadline")
_NEAR_YEARS = 10
Cell = tuple[int, str]  # its line, and its text


class Trait(enum.Enum):
    """Something about a cell that bears on how its column is read."""

    PERCENT = enum.auto()
    ABOVE_ONE = enum.auto()  # a number above 1 that is not a percentage
    HUNDREDS = enum.auto()  # a whole number of three digits, beside which 3.085 may be 3085
    SHORT_YEAR = enum.auto()
    SOON = enum.auto()  # a two-digit year that may lie a few years ahead, or nearly a century back
    LONG_AGO = enum.auto()  # one that would lie far ahead in this century
    LOOKALIKE = enum.auto()  # a category such as "Bern." in a column that also has "Bern"


class Evidence(NamedTuple):
    """Counts the cells that decide a column's kind."""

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
    units: dict[str, Cell]  # likewise, for the units that are written after its numbers
    currencies: dict[str, Cell]
    ends: missing.Ends

    @classmethod
    def of(cls, cells: pa.ChunkedArray, lines: pa.ChunkedArray) -> "Profile":
        """Profiles one column of a block. Each different cell is examined once."""
        distinct = cells.combine_chunks().dictionary_encode(null_encoding="encode")
        typed, positions = distinct.dictionary, distinct.indices.to_numpy()
        counts, filled = np.bincount(positions), ~parsers.is_missing(typed)

        def first(mask: np.ndarray) -> Cell:
            row = int(mask[positions].argmax())
            return lines[row].as_py(), text_of(cells[row].as_py())

        spelled, written = typed, dict[str, np.ndarray]()
        readings = {kind: [_parse(typed, s) for s in styles] for kind, styles in STYLES.items()}
        is_unread = filled & np.isnan(list(readings.values())).all(axis=(0, 1))
        if is_unread.any() and not pa.types.is_floating(typed.type):
            spelled, written = _without_units(typed, is_unread, filled)
        if written:
            readings["number"] = [_parse(spelled, style) for style in STYLES["number"]]

        failures: dict[str, int] = {}
        ambiguous, values = {}, {}
        for kind, (a, b) in readings.items():
            for style, parsed in zip(STYLES[kind], (a, b), strict=True):
                failures[style] = int(counts[filled & np.isnan(parsed)].sum())
            if (differ := np.abs(a - b) > 0).any():
                ambiguous[kind] = first(differ)
            values[kind] = np.where(np.isnan(a), b, a)
        numbers = ~np.isnan(values["number"])
        either = np.where(numbers, values["number"], values["date"])
        read = ~np.isnan(either)
        dates, texts = read & ~numbers, filled & ~read
        seen, codes = np.unique(values["number"][numbers], return_inverse=True)
        ends = missing.ends_of(seen, np.bincount(codes, counts[numbers]).astype(int))
        percent = numbers & parsers.is_percent(spelled)
        size = np.abs(values["number"])
        marked = np.any([np.zeros_like(numbers), *written.values()], axis=0) & numbers
        if marked.any() and (plain := numbers & ~marked).any():
            low, high = sorted(np.nanmedian(size[side]) for side in (plain, marked))
            written |= {_NO_UNIT: plain} if high > _OTHER_UNIT * low else {}
        masks = {Trait.PERCENT: percent, Trait.ABOVE_ONE: (size > 1) & ~percent}
        if "number" in ambiguous:
            masks[Trait.HUNDREDS] = parsers.matches(spelled, r"^\D*\d{3}\D*$")
        if dates.any():
            masks[Trait.SHORT_YEAR] = short = dates & parsers.has_short_year(spelled)
            masks[Trait.LONG_AGO] = far = short & (either > parsers.day_in(_NEAR_YEARS))
            masks[Trait.SOON] = short & ~far & (either > parsers.day_in(0))
        if texts.any() and not pa.types.is_floating(spelled.type):
            masks[Trait.LOOKALIKE] = _lookalikes(spelled)
            if (size % 1 > 0).any():  # among measurements, <0.5 is no category
                bounds = texts & parsers.matches(spelled, _BOUND)
                numbers, texts = numbers | bounds, texts & ~bounds
        sizes = (int(counts[mask].sum()) for mask in (numbers, dates, texts))
        return cls(
            failures,
            ambiguous,
            Evidence._make([*sizes, len(seen) + len(np.unique(either[dates]))]),
            len(seen) == len(positions) and _is_serial(values["number"]),
            {trait: first(mask) for trait, mask in masks.items() if mask.any()},
            {unit: first(mask) for unit, mask in written.items()},
            {sign: first(mask) for sign, mask in units.currencies(typed, numbers).items()},
            ends,
        )

    def merge(self, later: "Profile") -> "Profile":
        a, b = self.evidence, later.evidence
        return Profile(
            {style: count + later.failures[style] for style, count in self.failures.items()},
            later.ambiguous | self.ambiguous,
            Evidence(a[0] + b[0], a[1] + b[1], a[2] + b[2], max(a.distinct, b.distinct)),
            self.is_serial and later.is_serial,
            later.traits | self.traits,
            later.units | self.units,
            later.currencies | self.currencies,
            missing.merged_ends(self.ends, later.ends),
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
            return "number"
        if distinct <= _FEW_VALUES and self.units and (texts or len(self.units) > 1):
            return CATEGORY
        kind, read = ("date", dates) if dates > numbers else ("number", numbers)
        one_typo = filled - read == 1 and read >= 4
        share = 0.5 if distinct > _MANY_VALUES else _NUMERIC_SHARE
        return kind if one_typo or read >= share * filled else CATEGORY


class Style(NamedTuple):
    """Says how to read the cells of one column in one file."""

    notation: str  # one of STYLES, CATEGORY or TEXT
    unit: str | None = None  # which may follow a number
    codes: Sequence[str] = ()  # the numbers that stand for a missing value
    years_ahead: int | None = None  # as `parsers.parse` takes it

    @property
    def is_parsed(self) -> bool:
        return self.notation not in (CATEGORY, TEXT)

    def parse(self, cells: parsers.Cells) -> np.ndarray:
        """Returns numbers or days. A cell that is missing or does not fit becomes NaN."""
        values = _parse(self._bare(cells), self.notation, self.years_ahead)
        if self.codes:
            values[np.isin(np.float32(values), np.array(self.codes, np.float32))] = np.nan
        return values

    def fails(self, cells: parsers.Cells) -> np.ndarray:
        return np.isnan(self._replace(codes=()).parse(cells)) & ~parsers.is_missing(cells)

    def _bare(self, cells: parsers.Cells) -> parsers.Cells:
        if not self.unit or pa.types.is_floating(cells.type):
            return cells
        bare, written = units.split(pa.chunked_array(cells).combine_chunks())
        return pc.if_else(written == self.unit, bare, cells)


Profiles = dict[str, Profile]  # by input name
Kinds = Mapping[str, str]  # "number", "date", CATEGORY or TEXT, by input name
Styles = dict[str, Style]  # by input name


def profile_block(block: pa.Table, names: Iterable[str]) -> Profiles:
    return {name: Profile.of(block[name], block[LINE]) for name in names}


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

    def notation_of(name: str, kind: str) -> str:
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

    def style_of(name: str, kind: str) -> Style:
        if kind not in STYLES:
            return Style(kind)
        if kind == "number":
            return Style(notation_of(name, kind), unit=min(profiles[name].units, default=None))
        ahead = years_ahead(_column_of(source, name))
        if ahead and {Trait.SOON, Trait.LONG_AGO} <= profiles[name].traits.keys():
            line, cell = profiles[name].traits[Trait.SOON]
            raise InputError(
                f"{source.where(line)}: {cell!r} in {_named(source, name)} may lie in the future, "
                "or a century earlier. Write the years with four digits."
            )
        return Style(notation_of(name, kind), years_ahead=ahead)

    return {name: style_of(name, kind) for name, kind in kinds.items()}


def years_ahead(column: str) -> int | None:
    """Judges from its name how far ahead a column's dates may lie, if their years are short."""
    name = canonical(column)
    return 0 if _BIRTH.search(name) else None if _FUTURE.search(name) else _NEAR_YEARS


def require_one_unit(name: str, files: Sequence[tuple[Source, Profile]]) -> None:
    """Refuses a column that has both `81 kg` and `170 lb`. It also refuses `80%`, which is 0.8,
    beside `75`, which may mean 75%."""
    cells: dict[Trait | str, str] = {}
    for source, profile in files:
        marks: list[tuple[Trait | str, Cell]] = [*profile.traits.items(), *profile.units.items()]
        marks += profile.currencies.items()
        for mark, (line, text) in marks:
            cells.setdefault(mark, f"{text!r} ({source.where(line)})")
    if len(written := [cell for mark, cell in cells.items() if isinstance(mark, str)]) > 1:
        raise InputError(
            f"There are different units in {_named(files[0][0], name)}: {written[0]} and "
            f"{written[1]}. Convert all to one unit, or name the column in --categorical."
        )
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
            f"Two-digit years in {named} get the latest century that is plausible: no birth lies "
            f"ahead, and no other date over {_NEAR_YEARS} years, unless it is a due date."
        )
    measured = (t for t, name in titles.items() if kinds[name] == "number" and profiles[name].units)
    if written := [f"{title!r} in {min(profiles[titles[title]].units)}" for title in measured]:
        notes.append(f"Units in cells are left off the numbers: {', '.join(written[:10])}.")
    if named := having(Trait.LOOKALIKE, CATEGORY):
        notes.append(
            f"Some categories in {named} differ only in spacing, a final period or the like. They "
            "are kept apart."
        )
    return notes


def has_failures(profiles: Profiles, styles: Styles) -> bool:
    """Tests for cells that don't fit. A profile reads any unit, and a style only its own."""
    return any(
        profile.failures[style.notation] or profile.units.keys() - {style.unit}
        for name, profile in profiles.items()
        if (style := styles[name]).is_parsed
    )


def mark_failures(block: pa.Table, styles: Styles, source: Source) -> pa.Table:
    """Adds a fault to each row that has a cell which does not parse in its column's style."""
    faults: list[str | None] = [None] * len(block)
    for name, style in styles.items():
        what = "a finite number" if style.notation in STYLES["number"] else "a date"
        what += f" in {style.unit}" * bool(style.unit)
        for row in np.flatnonzero(style.fails(block[name])) if style.is_parsed else ():
            faults[row] = faults[row] or (
                f"{text_of(block[name][row].as_py())[:60]!r} is not {what}, as "
                f"{_named(source, name)} needs. Mend or empty the cell, name it in "
                "--missing_values, or partition with that column in --categorical or --drop."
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
        if styles[name].notation == TEXT:
            return as_text(block[name])
        if styles[name].notation == CATEGORY:
            return parsers.as_categories(as_text(block[name]), (vocabularies or {}).get(name, ()))
        scale = np.where(parsers.is_percent(block[name]), 100, 1) if name in in_points else 1
        return (styles[name].parse(block[name]) * scale).astype(np.float32)

    return pa.table({name: column(name) for name in block.column_names})


def _parse(cells: parsers.Cells, notation: str, years_ahead: int | None = None) -> np.ndarray:
    values = parsers.parse(cells, notation, years_ahead)
    return np.where(np.abs(values) <= _MAX_FLOAT32, values, np.nan)


def _without_units(
    typed: pa.Array, is_unread: np.ndarray, is_filled: np.ndarray
) -> tuple[pa.Array, dict[str, np.ndarray]]:
    """Takes believable units off the cells that are unread, and marks the cells that had each."""
    bare, written = units.split(typed)
    written[~is_unread] = ""
    masks = {unit: written == unit for unit in sorted(units.believable(written, is_filled))}
    return pc.if_else(np.isin(written, list(masks)), bare, typed), masks


def _lookalikes(distinct: pa.Array) -> np.ndarray:
    """Marks the categories that differ from an earlier one only in a way that people overlook."""
    if len(distinct) > _MAX_COMPARED:
        return np.zeros(len(distinct), bool)
    first: dict[str, str] = {}
    words = pc.ascii_lower(parsers.as_categories(distinct)).to_pylist()
    keys = (parsers.folded(word).rstrip(".") for word in words)
    return np.array([first.setdefault(k, w) != w for k, w in zip(keys, words, strict=True)])


def _is_serial(numbers: np.ndarray) -> bool:
    """Tests different numbers for being whole, and either only rising or lying close together."""
    steps = np.diff(np.sort(numbers))
    return bool((numbers % 1 == 0).all() and ((np.diff(numbers) > 0).all() or steps.mean() < 2))


def _column_of(source: Source, name: str) -> str:
    return next((column for column, input in source.inputs.items() if input == name), name)


def _named(source: Source, name: str) -> str:
    return "--time_column" if name == TIME else f"the column {_column_of(source, name)!r}"
