"""Table columns: which hold numbers, how those are spelled, and reading them."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_models.options import InputError
from pipelines.data.readers.source import LINE, Source

_MISSING = pa.array(
    ["", "na", "n/a", "#n/a", "nan", "null", "none", "missing", "unknown", "?", "-", "–", "."]
)
_MARKS = {"point": (".", ","), "comma": (",", ".")}  # decimal, thousands
_SPACERS = " '’\u00a0\u202f"
_UNITS = "$€£¥% \u00a0"
_MOSTLY = 0.9  # a column with this share of numbers is meant to be numeric
_MANY = 20  # and so is one that is half numbers, with more different ones than this


def parse_numbers(cells: pa.ChunkedArray, style: str) -> tuple[np.ndarray, np.ndarray]:
    """float32 values with NaN for missing cells, and a mask of the cells that are neither."""
    if pa.types.is_floating(cells.type):
        values = cells.to_numpy()
        missing = np.isnan(values)
    else:
        decimal, thousands = _MARKS[style]
        whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands}{_SPACERS}]\d{{3}})+)"
        number = rf"^[+-]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?$"
        text = pc.utf8_trim(pc.replace_substring(cells, "−", "-"), _UNITS)
        text = pc.if_else(pc.match_substring_regex(text, number), text, None)
        text = pc.replace_substring_regex(text, f"[{thousands}{_SPACERS}]", "")
        values = pc.cast(pc.replace_substring(text, ",", "."), pa.float64()).to_numpy()
        missing = pc.is_in(pc.ascii_lower(cells), _MISSING).to_numpy()
    with np.errstate(over="ignore"):
        values = values.astype(np.float32)
    return values, ~missing & ~np.isfinite(values)


class Reading(NamedTuple):
    """How a column fares when read in one style."""

    failures: int = 0
    first_failure: tuple[int, str] | None = None  # line and cell


class Evidence(NamedTuple):
    """What decides a column's type. It comes only from rows that preprocessing may learn from."""

    numbers: int = 0
    texts: int = 0
    variety: int = 0  # different numbers, in the block that has most


@dataclasses.dataclass(frozen=True)
class Profile:
    point: Reading = Reading()
    comma: Reading = Reading()
    first_doubt: tuple[int, str] | None = None  # a cell such as 1,234, a number either way
    evidence: Evidence = Evidence()

    @classmethod
    def of(cls, cells: pa.ChunkedArray, lines: pa.ChunkedArray, fit: np.ndarray) -> "Profile":
        def first(mask: np.ndarray) -> tuple[int, str] | None:
            at = int(mask.argmax())
            return (lines[at].as_py(), str(cells[at].as_py())[:60]) if mask[at] else None

        (a, not_point), (b, not_comma) = (parse_numbers(cells, style) for style in _MARKS)
        point, comma = (Reading(int(bad.sum()), first(bad)) for bad in (not_point, not_comma))
        numbers = np.where(np.isfinite(a), a, b)[fit]
        numbers = numbers[np.isfinite(numbers)]
        texts = int((not_point & not_comma)[fit].sum())
        doubt = first(np.isfinite(a) & np.isfinite(b) & (a != b))
        return cls(point, comma, doubt, Evidence(len(numbers), texts, len(np.unique(numbers))))

    def then(self, later: "Profile") -> "Profile":
        def both(a: Reading, b: Reading) -> Reading:
            return Reading(a.failures + b.failures, a.first_failure or b.first_failure)

        a, b = self.evidence, later.evidence
        return Profile(
            both(self.point, later.point),
            both(self.comma, later.comma),
            self.first_doubt or later.first_doubt,
            Evidence(a.numbers + b.numbers, a.texts + b.texts, max(a.variety, b.variety)),
        )

    def as_json(self) -> list[Any]:
        return [self.point, self.comma, self.first_doubt, self.evidence]

    @classmethod
    def from_json(cls, json: list[Any]) -> "Profile":
        return cls(Reading(*json[0]), Reading(*json[1]), json[2], Evidence(*json[3]))

    @property
    def best_style(self) -> str:
        return "comma" if self.comma.failures < self.point.failures else "point"

    @property
    def is_numeric(self) -> bool:
        numbers, texts, variety = self.evidence
        if not numbers + texts:  # training ignores it, so take whichever type can hold its cells
            return not getattr(self, self.best_style).failures
        stray = texts == 1 and numbers >= 4
        return stray or numbers >= (0.5 if variety > _MANY else _MOSTLY) * (numbers + texts)


Profiles = dict[str, Profile]  # by input name


def profile_block(block: pa.Table, fit: np.ndarray | None = None) -> Profiles:
    fit = np.ones(len(block), bool) if fit is None else fit
    names = [name for name in block.column_names if not name.startswith("_")]
    return {name: Profile.of(block[name], block[LINE], fit) for name in names}


def merge_profiles(in_order: Iterable[Profiles]) -> Profiles:
    merged: Profiles = {}
    for profiles in in_order:
        for name, profile in profiles.items():
            merged[name] = merged.get(name, Profile()).then(profile)
    return merged


def number_styles(
    source: Source,
    numeric: Mapping[str, Profile],
    decimal: str | None,
    *,
    commas_seen: bool = False,
) -> dict[str, str]:
    """`point` or `comma` for each numeric input, or an error that names the cell in the way.

    `commas_seen` says that the training data had decimal commas, so that no guess is safe.
    """
    evidence = {p.best_style for p in numeric.values() if p.point.failures != p.comma.failures}
    columns = {name: column for column, name in source.inputs.items()}
    styles = {}
    for name, profile in numeric.items():
        style = decimal or profile.best_style
        if not decimal and profile.first_doubt and profile.point.failures == profile.comma.failures:
            line, cell = profile.first_doubt
            if len(evidence) == 1:
                (style,) = evidence
            elif commas_seen or "," in cell or source.separator == ";":
                raise InputError(
                    f"{source.where(line)}: {cell!r} in the column {columns[name]!r} may have a "
                    "decimal mark or a thousands mark. Pass --decimal point or --decimal comma."
                )
        if failure := getattr(profile, style).first_failure:
            raise InputError(
                f"{source.where(failure[0])}: {failure[1]!r} is not a finite number, as the column "
                f"{columns[name]!r} needs. Mend or empty the cell, or partition with that column "
                "in --categorical or --drop."
            )
        styles[name] = style
    return styles


def typed(block: pa.Table, styles: Mapping[str, str]) -> pa.Table:
    """With its numeric columns as float32."""
    return pa.table(
        {
            name: parse_numbers(block[name], styles[name])[0] if name in styles else block[name]
            for name in block.column_names
        }
    )
