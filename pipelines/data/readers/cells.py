"""Converts cells of any type to the two types that blocks hold: float64 and stripped text."""

import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# How people write a missing value. Among categories, words such as "none" and "unknown" are values.
MISSING_CATEGORY = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "#null!", "?", "."]
MISSING_NUMBER = [
    *MISSING_CATEGORY,
    *("none", "missing", "unknown", "nat", "-", "--", "–", "0000-00-00", "9999-12-31"),
    *(f".{letter}" for letter in f"{string.ascii_lowercase}_"),  # as Stata and SAS write them
]
_MAX_EXACT = 2**53  # whole numbers below this survive as float64


def column_of(values: Sequence[Any] | pa.Array) -> pa.Array:
    """Returns `values` as float64 if they are all numbers, and otherwise as text."""
    if not isinstance(values, pa.Array):
        if all(map(_is_number, values)):
            return pa.array(values, pa.float64())
        return pa.array(map(text_of, values), pa.string())
    if pa.types.is_dictionary(values.type):
        return column_of(values.dictionary_decode())
    if values.type in (pa.string(), pa.large_string()):
        return pc.utf8_trim_whitespace(values.cast(pa.string())).fill_null("")
    if pa.types.is_floating(values.type) or pa.types.is_decimal(values.type):
        return values.cast(pa.float64(), safe=False)
    if pa.types.is_timestamp(values.type):
        return column_of(values.cast(pa.timestamp("ms"), safe=False).cast(pa.string()))
    try:
        return values.cast(pa.float64() if pa.types.is_integer(values.type) else pa.string())
    except pa.ArrowException:
        return column_of(values.to_pylist())


def verbatim_column_of(values: Sequence[Any] | pa.Array) -> pa.Array:
    """Returns `values` as text, with the spaces around them."""
    listed = values.to_pylist() if isinstance(values, pa.Array) else values
    return pa.array((text_of(value, strip=False) for value in listed), pa.string())


def as_text(cells: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Converts to text: a missing cell is empty, and a whole number has no decimal point."""
    if not pa.types.is_floating(cells.type):
        return cells.fill_null("")
    values, positions = np.unique(cells.to_numpy(zero_copy_only=False), return_inverse=True)
    return pa.array(map(text_of, values.tolist()), pa.string()).take(positions)


def text_of(value: Any, *, strip: bool = True) -> str:
    """Returns one cell as text. None and NaN become the empty string."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer() and abs(value) < _MAX_EXACT:
        return str(int(value))
    raw = value if isinstance(value, bytes) else str(value).encode(errors="backslashreplace")
    text = raw.decode(errors="backslashreplace")
    return text.strip() if strip else text


def flattened(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Names nested fields `outer.inner`, and a list's items `name.0`, `name.1` and so on."""
    cells = {}
    for name, value in record.items():
        if isinstance(value, list):
            value = value[0] if len(value) == 1 else dict(enumerate(value))
        if isinstance(value, dict):
            cells.update(flattened(value, f"{prefix}{name}."))
        else:
            cells[f"{prefix}{name}"] = value
    return cells


def _is_number(value: Any) -> bool:
    return value is None or type(value) is float or (type(value) is int and abs(value) < _MAX_EXACT)
