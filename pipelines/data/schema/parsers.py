"""Parses numbers, dates and missing cells as people type them, into float64 or NaN."""

import contextlib
import datetime
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.data.readers.cells import MISSING_CATEGORY, MISSING_NUMBER

Cells: TypeAlias = pa.Array | pa.ChunkedArray

_MARKS = {"point": (".", ","), "comma": (",", ".")}  # decimal, thousands
_SPACERS = " '’\u00a0\u202f"
_UNITS = "$€£¥% \u00a0\u202f"
_SIGNS = {  # as accountants write them: (3.10), 3.10- and -$3.10
    rf"^\((.*\d)[{_UNITS}]*\)$": r"-\1",
    rf"^(.*\d)[{_UNITS}]*-$": r"-\1",
    rf"^([+-])[{_UNITS}]+": r"\1",
}

# Leading zeros mark a code, as in 007, and so does a bare exponent, as in 2E1.
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(,00?|\.[0-9]*)?([eE][+-][0-9]{1,2})?")

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th)?", r"(?P<year>\d{4}|\d\d)"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_TIME = (
    r"(?:,?[ t]+(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))?"
    r"[ \x{202f}]?(?P<half>[ap]m)? ?(?:z|utc|gmt|(?P<zone>[+-]\d\d):?(?P<zone_minutes>\d\d)?)?)?"
)
_PLAIN_DATES = [
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)",
    rf"{_DAY}\.?[-/ ]?{_MONTH},?[-/ ]?{_YEAR}",
    rf"{_MONTH}[-/ ]{_DAY}(?:, ?|[-/ ]){_YEAR}",
]
_ORDERED_DATES = [
    r"(?P<{0}>\d\d?)[-/](?P<{1}>\d\d?)[-/](?P<year>\d{{4}}|\d\d)",
    r"(?P<{0}>\d\d?)\. ?(?P<{1}>\d\d?)\. ?(?P<year>\d{{4}})",
    r"(?P<{0}>\d\d)\.(?P<{1}>\d\d)\.(?P<year>\d\d)",  # 1.2.10 is more likely a version
]
_ORDERS = {"day_first": ("day", "month"), "month_first": ("month", "day")}
_CENTURY = 36_525  # days, since 2000 was a leap year

STYLES = {"number": tuple(_MARKS), "date": tuple(_ORDERS)}


def parse(cells: Cells, style: str, years_ahead: int | None = None) -> np.ndarray:
    """Parses cells in one of `STYLES`. A cell that does not fit becomes NaN.

    A date with a two-digit year lies at most `years_ahead`, or without that from 1969 to 2068.
    """
    if pa.types.is_floating(cells.type):
        values = cells.to_numpy(zero_copy_only=False)
        if style in _MARKS:
            return values
        compact = (values >= 1e7) & (values < 1e8) & (values == np.floor(values))  # as 20240201
        cells = pa.array(np.where(compact, values, 0).astype(int)).cast(pa.string())
    if style in _MARKS:
        return _numbers(cells, *_MARKS[style])
    days = _days(cells, _ORDERS[style])
    if years_ahead is not None and (is_late := days > day_in(years_ahead)).any():
        days[is_late & has_short_year(cells)] -= _CENTURY
    return days


def day_in(years: int) -> float:
    """Returns the end of the day that lies so many years after today."""
    return (datetime.date.today() - datetime.date(1970, 1, 1)).days + 1 + 365.25 * years


def has_short_year(dates: Cells) -> np.ndarray:
    return ~matches(dates, r"(^|[^+-]|[^:]..[+-]|^.{0,2}[+-])\d{4}")  # +0100 is no year


def is_missing(cells: Cells) -> np.ndarray:
    """Marks the missing cells of a column of numbers or dates."""
    if pa.types.is_floating(cells.type):
        return np.isnan(cells.to_numpy(zero_copy_only=False))
    return _mask(pc.is_in(pc.ascii_lower(cells), pa.array(MISSING_NUMBER)))


def is_percent(cells: Cells) -> np.ndarray:
    if pa.types.is_floating(cells.type):
        return np.zeros(len(cells), bool)
    return matches(cells, "[%％]")


def matches(cells: Cells, pattern: str) -> np.ndarray:
    return _mask(pc.match_substring_regex(cells, pattern))


def as_categories(cells: Cells, vocabulary: Sequence[str] | None = ()) -> Cells:
    """Empties missing cells, and gives the others their normal form.

    A cell that equals a word of a model's `vocabulary` is spelled as it is there. If that is None,
    the export does not say whether it knows `4.0` or `4`, and cells stay as typed.
    """
    known = set(vocabulary or ())
    spellings = {normal_form(word).lower(): word for word in reversed(vocabulary or ())}

    def category(text: str, lower: str) -> str:
        if lower in MISSING_CATEGORY and lower not in known:
            return ""
        normal = normal_form(text)
        is_kept = vocabulary is None or lower in known
        return text if is_kept else spellings.get(normal.lower(), normal)

    distinct = pc.unique(cells)
    categories = map(category, distinct.to_pylist(), pc.ascii_lower(distinct).to_pylist())
    return pa.array(categories, pa.string()).take(pc.index_in(cells, distinct))


def normal_form(text: str) -> str:
    """Returns the one spelling of equal values: `4` for `4.0`, and accents composed (NFC)."""
    if not _PLAIN_NUMBER.fullmatch(text):
        return unicodedata.normalize("NFC", text)
    digits = f"{Decimal(text.replace(',', '.')) or Decimal(0):f}"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def folded(text: str) -> str:
    """Removes the differences that people overlook: of case, spacing and width."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def _numbers(cells: Cells, decimal: str, thousands: str) -> np.ndarray:
    if decimal == "." or not pc.any(pc.match_substring(cells, ".")).as_py():
        with contextlib.suppress(pa.ArrowInvalid):  # most columns are plain, and this is quicker
            return _floats(pc.if_else(pc.equal(cells, ""), None, cells))
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands}{_SPACERS}]\d{{3}})+)"
    number = rf"^[+-]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?$"
    is_bare = not matches(cells, r"[^\d.,-]|-$").any()  # which saves five passes over the cells
    text = cells if is_bare else _with_plain_signs(cells)
    text = pc.if_else(pc.match_substring_regex(text, number), text, None)
    text = pc.replace_substring_regex(text, f"[{thousands}{_SPACERS}]", "")
    values = _floats(pc.replace_substring(text, ",", "."))
    return values if is_bare else values / np.where(is_percent(cells), 100, 1)


def _with_plain_signs(cells: Cells) -> Cells:
    """Puts a plain minus in front, and leaves out the signs for currencies and percent."""
    text = pc.replace_substring(cells, "−", "-")
    if matches(text, "[！-～]").any():  # full-width digits and signs
        text = pc.utf8_normalize(text, "NFKC")
    text = pc.utf8_trim(text, _UNITS)
    if matches(text, rf"^\(|-$|^[+-][{_UNITS}]").any():
        for pattern, plain in _SIGNS.items():
            text = pc.replace_substring_regex(text, pattern, plain)
    return text


def _days(cells: Cells, order: tuple[str, str]) -> np.ndarray:
    """Returns days since 1970-01-01 UTC. A time without a zone is taken as UTC."""
    days = np.full(len(cells), np.nan)
    if (pc.max(pc.binary_length(cells)).as_py() or 0) < len("1/2/24"):
        return days
    left = np.flatnonzero(matches(cells, r"\d{8}|\w[-/ .A-z].*[-/ .A-z]\d\d"))
    for date in [*_PLAIN_DATES, *(date.format(*order) for date in _ORDERED_DATES)]:
        if not len(left):
            break
        fields = pc.extract_regex(pc.ascii_lower(cells.take(left)), f"^{_WEEKDAY}{date}{_TIME}$")
        matched = _mask(fields.is_valid())
        days[left[matched]] = _days_of(fields.drop_null())
        left = left[~matched]
    return days


def _days_of(fields: Cells) -> np.ndarray:
    def text(name: str) -> Cells:
        return pc.struct_field(fields, name)

    def number(name: str) -> np.ndarray:
        digits = pc.match_substring_regex(text(name), r"\d")
        return _floats(pc.if_else(digits, text(name), "0"))

    named = pc.index_in(text("month"), pa.array(_MONTHS)).fill_null(-1)
    month = np.maximum(number("month"), _floats(named) + 1)
    year, day, hour = map(number, ("year", "day", "hour"))
    short = _mask(pc.equal(pc.utf8_length(text("year")), 2))
    year = year + short * np.where(year < 69, 2000, 1900)  # as POSIX has it
    months = ((year - 1970) * 12 + month - 1).astype(int).astype("datetime64[M]")
    first, end = (start.astype("datetime64[D]").astype(int) for start in (months, months + 1))
    valid = (month >= 1) & (month <= 12) & (day >= 1) & (day <= end - first) & (hour < 24)

    am, pm = (_mask(pc.equal(text("half"), half)) for half in ("am", "pm"))
    hour = np.where(am | pm, hour % 12 + 12 * pm, hour)
    zone = number("zone") + np.copysign(number("zone_minutes"), number("zone")) / 60
    hours = hour - zone + number("minute") / 60 + number("second") / 3600
    return np.where(valid, first + day - 1 + hours / 24, np.nan)


def _floats(cells: Cells) -> np.ndarray:
    return pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False)


def _mask(cells: Cells) -> np.ndarray:
    return cells.to_numpy(zero_copy_only=False)
