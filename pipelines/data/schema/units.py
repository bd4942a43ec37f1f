"""Separates a number from the unit that is written in its cell, as in `81 kg`."""

import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.data.schema import parsers

_WITH_UNIT = (
    r"^(?P<number>[-+−]?[\d.,]*\d[\d.,]*(?:[ '\x{a0}\x{202f}]\d{3}[\d.,]*)*)[ \x{a0}\x{202f}]?"
    r"(?P<unit>(?:[\pL°℃℉]|/\pL)[\pL\pN°/^.²³]{0,15}(?: [\pL/]{1,4})?)$"
)
_NUMBER_THEN_TEXT = r"^[-+−]?[.,]*\d.*[^\d.,]"
_ALIASES = {
    "kilo": "kg",
    "kilogram": "kg",
    "gram": "g",
    "pound": "lb",
    "inch": "in",
    "inche": "in",
    "meter": "m",
    "metre": "m",
    "year": "y",
    "yr": "y",
    "month": "mo",
    "week": "wk",
    "day": "d",
    "hour": "h",
    "hr": "h",
    "minute": "min",
    "second": "s",
    "sec": "s",
}
_KNOWN = re.compile(
    r"[kmu]?g|mcg|lb|oz|st|[kcm]?m|in|ft|mi|[dcmu]?l|y|mo|wk|d|h|min|m?s|[cf]|mmhg|kpa|bpm|"
    r"[mu]?mol|m?iu|kcal|kj|kwh|[kmg]b|k?hz|.*/.+"
)
_CURRENCIES, _GLANCE = "$€£¥", 20
_MOSTLY, _SOME = 0.8, 0.1  # one letter after a few numbers is a slip of the finger


def split(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Returns each cell without its unit, and that unit in one spelling, or "" if it has none."""
    # The full pattern takes 10 ms to compile in every call, which adds up over a wide table.
    if not parsers.matches(cells, _NUMBER_THEN_TEXT).any():
        return cells, np.full(len(cells), "", object)
    parts = pc.extract_regex(cells, _WITH_UNIT)
    typed = pc.struct_field(parts, "unit").fill_null("").dictionary_encode()
    units = np.array(list(map(_normal, typed.dictionary.to_pylist())), object)[typed.indices]
    return pc.if_else(units != "", pc.struct_field(parts, "number"), cells), units


def believable(units: np.ndarray, is_filled: np.ndarray) -> set[str]:
    """Picks those of a column's `units` that are well known, or that most of its cells have.

    Any other word after a number is more likely a slip, or a part of a code.
    """
    names, counts = np.unique(units[units != ""], return_counts=True)
    return {
        name
        for name, share in zip(names, counts / is_filled.sum(), strict=True)
        if share >= _MOSTLY or (_KNOWN.fullmatch(name) and (len(name) > 1 or share >= _SOME))
    }


def currencies(cells: pa.Array, is_number: np.ndarray) -> dict[str, np.ndarray]:
    """Marks the numbers that have each currency's sign, if the first cells have any."""
    first = "" if pa.types.is_floating(cells.type) else "".join(cells[:_GLANCE].to_pylist())
    signs = _CURRENCIES if set(first) & set(_CURRENCIES) else ""
    masks = {sign: is_number & np.array(pc.match_substring(cells, sign)) for sign in signs}
    return {sign: mask for sign, mask in masks.items() if mask.any()}


def _normal(typed: str) -> str:
    unit = unicodedata.normalize("NFKC", typed).lower().replace(" ", "").rstrip(".")
    if re.fullmatch(r"e\d+|t\d.*", unit):  # an exponent, or the time after a date
        return ""
    unit = unit.removesuffix("s") if len(unit) > 2 and "/" not in unit else unit
    return _ALIASES.get(unit, unit).replace("μ", "u").replace("°", "")
