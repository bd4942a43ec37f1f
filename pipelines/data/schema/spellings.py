"""How people spell labels: which spellings are one class, and how a cell lists several."""

import collections
import contextlib
import json
import re
from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from keras_models.base.errors import InputError, check_choice
from pipelines.data.readers.cells import MISSING_CATEGORY, text_of
from pipelines.data.schema.parsers import normal_form

_BRACKETS = ("[]", "()", "{}")
_SEPARATORS = "|;,"  # the first of them that a column has is its separator
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")


def unify(
    labels: pa.Array, renames: Sequence[str], classes: Sequence[str] = ()
) -> tuple[pa.Array, list[str]]:
    """Applies `--rename_labels`, and gives equal numbers one spelling. Also returns notes.

    A label takes its spelling in `classes`, or else the shortest one among `labels`.
    """
    distinct = pc.unique(labels)
    new_names = _parse_renames(renames, distinct.to_pylist())
    renamed = [new_names.get(normal_form(name), name) for name in distinct.to_pylist()]
    groups = collections.defaultdict(list)
    for name in dict.fromkeys([*classes, *sorted(renamed, key=lambda name: (len(name), name))]):
        groups[normal_form(name)].append(name)
    known = set(classes)  # a stored model may have both 1 and 1.0 as classes
    final = [name if name in known else groups[normal_form(name)][0] for name in renamed]
    merged = [f"{old!r} as {new!r}" for old, new in zip(renamed, final, strict=True) if old != new]
    notes = [f"Equal labels are one class: {', '.join(merged[:5])}."] if merged else []
    return pa.array(final, pa.string()).take(pc.index_in(labels, distinct)), notes


def sorted_names(names: Iterable[str]) -> list[str]:
    """Sorts labels by value if they are all numbers, and otherwise as text."""
    as_text = sorted(names)
    try:
        return sorted(as_text, key=float)
    except ValueError:
        return as_text


def _parse_renames(renames: Sequence[str], labels: list[str]) -> dict[str, str]:
    """Maps each old label's normal form to its new name. Labels such as `<=50K` may hold `=`."""
    known = set(map(normal_form, labels)) if renames else set()
    new_names: dict[str, str] = {}
    for rename in renames:
        cuts = [cut for cut, sign in enumerate(rename[:-1]) if sign == "=" and cut]
        if not cuts:
            raise InputError(f"Can't read {rename!r} in --rename_labels. Write it as old=new.")
        pairs = [(normal_form(rename[:cut].strip()), rename[cut + 1 :].strip()) for cut in cuts]
        old, new = next((pair for pair in reversed(pairs) if pair[0] in known), pairs[0])
        if old not in known:
            check_choice("label in --rename_labels:", old, labels)
        if new_names.setdefault(old, new) != new:
            raise InputError(f"--rename_labels gives {old!r} two new names. Keep one.")
    return new_names


def looks_like_lists(cells: Sequence[str]) -> bool:
    """Returns whether some cell joins items that also occur in other cells."""
    items = [item for listed in split_cells(cells) for item in set(listed or ())]
    return len(set(items)) < min(len(items), len(cells))


def split_cells(cells: Sequence[str]) -> list[list[str] | None]:
    """Splits cells such as `a;b` or `["a", "b"]` into their items. A missing cell gives None.

    An empty cell is an empty list, unless the column writes its lists in brackets.
    """
    if any(map(_has_brackets, cells)):
        return [None if cell.lower() in MISSING_CATEGORY else _bracketed(cell) for cell in cells]
    separator = next((mark for mark in _SEPARATORS if any(mark in cell for cell in cells)), ",")
    missing = set(MISSING_CATEGORY) - {""}
    return [None if cell.lower() in missing else _stripped(cell.split(separator)) for cell in cells]


def _has_brackets(cell: str) -> bool:
    return cell[:1] + cell[-1:] in _BRACKETS


def _bracketed(cell: str) -> list[str]:
    if not _has_brackets(cell):
        return [cell]
    with contextlib.suppress(ValueError, RecursionError):
        return [text_of(item) for item in json.loads(f"[{cell[1:-1]}]")]
    inside = cell[1:-1].strip()
    if inside.startswith(("'", '"')):
        return _stripped([double or single for double, single in _QUOTED.findall(inside)])
    is_numpy = "," not in inside and inside.lstrip("-")[:1].isdigit()  # as in [1 0 1]
    return _stripped(inside.split() if is_numpy else re.split(f"[{_SEPARATORS}]", inside))


def _stripped(items: Sequence[str]) -> list[str]:
    return [item.strip() for item in items if item.strip()]
