"""Finds a client that clearly has a column in another unit or coding than the others.

Clients do differ, in age or in prevalence. So a difference counts only if it has the form of a
conversion: the same shape at another scale, the same codes shifted by one, or other spellings.
"""

import collections
import re
import shlex
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from keras_models.base.errors import first_few
from pipelines.data.readers.headers import Header, header_of
from pipelines.data.readers.source import canonical
from pipelines.data.schema.outlines import Outline

_GAP, _AGREEMENT = 1.6, 2.5  # the factor between two groups of clients, and at most within one
_CLEAR_FACTOR = 8  # for a column whose name says nothing
_TOLERANCE = 1.2  # around the factor of a known conversion
_FEW_CLIENTS, _MANY_COLUMNS = 4, 5
_MOST_SHOWN, _MOST_LISTED = 4, 20


class _Quantity(NamedTuple):
    """A quantity whose conversions are known. It may differ by any other factor."""

    header: str
    factors: Sequence[float]
    least: float = 0  # the larger numbers are above this, or else they may be adults' beside others


_QUANTITIES = [
    _Quantity(r"age|alter|edad", (12, 52, 365), 120),
    _Quantity(r"(body|birth)?weight|wt|mass|gewicht|poids|peso", (2.2, 6.35, 14, 454, 1000), 115),
    _Quantity(r"height|ht|length|stature|waist", (2.54, 3.28, 10, 12, 30.5, 39.4, 100, 1000)),
]
_LAB_FACTORS = {r"hba1c|a1c": 7.4, r"p?a?[c]?o2": 7.5, r"calcium": 4, r"urea|bun": 2.8}
_PLACES = re.compile(
    r"ward|unit|room|bed|site|cent(er|re)|city|town|count[ry]|region|clinic|hospital|depart|device|"
    r"scanner|vendor|model|zip|post|location"
)
_SYNONYMS = [
    {"1", "y", "yes", "t", "true", "pos", "positive", "+", "present", "ja", "oui", "si"},
    {"0", "-1", "n", "no", "f", "false", "neg", "negative", "-", "absent", "nein", "non"},
    {"m", "male", "man", "men", "boy", "männlich", "homme", "hombre", "h"},
    {"f", "female", "woman", "women", "girl", "w", "weiblich", "femme", "mujer"},
]


class Conflict(NamedTuple):
    client: str
    column: str
    kind: str  # completes "It seems to have the column …"
    evidence: str
    renames: str = ""  # as `--rename_labels` would take them, if the values can be paired

    def __str__(self) -> str:
        return f"{self.client} seems to have {self.column!r} {self.kind}: {self.evidence}."


def described(found: Sequence[Conflict], label: str | None) -> str:
    """Words conflicts, and how to mend them. `label` is the column that a site can rename."""
    shown = found[:_MOST_SHOWN]
    clients, columns = ([*dict.fromkeys(names)] for names in list(zip(*found, strict=True))[:2])
    more = f" There are {len(found) - len(shown):,} more such findings." * (len(found) > len(shown))
    remedy = f"Convert {_quoted(columns)} in the rows of {_some(clients)}"
    if renames := next((c.renames for c in found if c.column == label), ""):
        remedy += f", or start the site with --rename_labels {renames}"
    return (
        f"{' '.join(map(str, shown))}{more} {remedy}. If the difference is "
        f"real, pass --may_differ {shlex.quote(','.join(columns[:10]))}"
        f"{' to that site' * (label is not None)}."
    )


def conflicts(outlines: Mapping[str, Outline], exempt: Container[str] = ()) -> list[Conflict]:
    """Compares the `outlines` of clients. `exempt` has the canonical names of columns to skip."""
    sizes, values = (collections.defaultdict[str, dict](dict) for _ in range(2))
    for client, outline in outlines.items():
        for column, bands in outline["sizes"].items():
            sizes[column][client] = bands
        for column, found in outline["values"].items():
            values[column][client] = frozenset(found)
    units = [c for column, by_client in sizes.items() for c in _unit_conflicts(column, by_client)]
    codes = [c for column, by_client in values.items() for c in _code_conflicts(column, by_client)]
    converted = collections.defaultdict(set)
    for conflict in units:
        converted[conflict.client].add(conflict.column)
    drifted = {client for client in converted if _has_drifted(client, converted[client], sizes)}
    listed = [*(conflict for conflict in units if conflict.client not in drifted), *codes]
    return [conflict for conflict in listed if canonical(conflict.column) not in exempt]


def _has_drifted(
    client: str, converted: set[str], sizes: Mapping[str, Mapping[str, list[float]]]
) -> bool:
    """Tests whether a client is far off in more columns than seem `converted`, as an ageing sensor
    is. Some of those then look like a conversion by chance."""
    far = 0
    for column, by_client in sizes.items():
        others = [bands[1] for name, bands in by_client.items() if name != client]
        if client in by_client and others and column not in converted and not _quantity(column):
            far += abs(np.log(by_client[client][1] / np.median(others))) > np.log(_GAP)
    return far >= max(len(converted), _MANY_COLUMNS)


def gap_notes(outlines: Mapping[str, Outline], label: str) -> list[str]:
    """Names the columns and the classes that some of a few clients lack. Such gaps may be real."""
    if len(outlines) > _MOST_LISTED:
        return []
    classes = {name for outline in outlines.values() for name in outline["values"].get(label, ())}
    empty, absent = collections.defaultdict(list), collections.defaultdict(list)
    for client, outline in outlines.items():
        for column in (column for column, share in outline["missing"].items() if share == 1):
            empty[column].append(client)
        for name in sorted(classes - {*outline["values"].get(label, classes)}):
            absent[name].append(client)
    return [
        f"{title}: {'; '.join(f'{name!r} at {_some(found[name])}' for name in [*found][:5])}"
        f"{f'; and {len(found) - 5} more' * (len(found) > 5)}."
        for title, found in (("Empty columns", empty), ("Absent classes", absent))
        if found
    ]


def _unit_conflicts(column: str, sizes: Mapping[str, list[float]]) -> Iterator[Conflict]:
    middles = sorted(bands[1] for bands in sizes.values())
    if middles[-1] < _GAP * middles[0]:
        return
    names, bands = np.array(list(sizes), object), np.array(list(sizes.values()))
    order = np.argsort(bands[:, 1], kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(np.log(middles)) > np.log(_GAP)) + 1)
    usual = max(groups, key=len)
    if 2 * len(usual) < len(names) > _FEW_CLIENTS:
        return  # every client has a scale of its own, as households have
    for group in groups:
        if group is usual or any(_spread(bands[g, 1]) > _AGREEMENT for g in (usual, group)):
            continue
        own, others = (np.median(bands[members], axis=0) for members in (group, usual))
        if _is_conversion(column, *sorted((own, others), key=lambda bands: bands[1])):
            for client in names[group]:
                evidence = (
                    f"its numbers are near {sizes[client][1]:,g}, and those of "
                    f"{_some([*names[usual]])} near {others[1]:,g}"
                )
                yield Conflict(client, column, "in another unit", evidence)


def _spread(sizes: np.ndarray) -> float:
    return sizes.max() / sizes.min()


def _is_conversion(column: str, small: np.ndarray, large: np.ndarray) -> bool:
    """Tests whether one change of unit turns the `small` bands into the `large` ones."""

    def is_near(known: float) -> bool:
        return 1 / _TOLERANCE < factor / known < _TOLERANCE

    factor, widths = large[1] / small[1], np.log([_spread(small), _spread(large)])
    if large[0] <= small[2]:
        return False
    if _names(column, r"temp\w*|fever") or 35 <= small[0] <= small[2] <= 41:
        fahrenheit = 1.8 * small + 32
        if np.abs(large - fahrenheit).max() < 3 + fahrenheit[2] - fahrenheit[0]:
            return True
    if quantity := _quantity(column):
        return large[1] > quantity.least and any(map(is_near, quantity.factors))
    if not widths.all():  # a fact about each client, such as its number of beds
        return False
    if any(_names(column, header) and is_near(known) for header, known in _LAB_FACTORS.items()):
        return True
    return factor >= _CLEAR_FACTOR and np.ptp(widths) < 0.15 + 0.35 * widths.max()


def _quantity(column: str) -> _Quantity | None:
    named = (quantity for quantity in _QUANTITIES if _names(column, quantity.header))
    return None if _names(column, "stay") else next(named, None)


def _names(column: str, pattern: str) -> bool:
    spaced = canonical(re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", column))
    return bool(re.search(rf"(^|[^a-z])({pattern})([^a-z]|$)", spaced))


def _code_conflicts(column: str, values: Mapping[str, frozenset[str]]) -> Iterator[Conflict]:
    holders = collections.defaultdict(list)
    for client, found in values.items():
        holders[found].append(client)
    usual = max(holders, key=lambda found: (len(holders[found]), len(found), "0" in found))
    for found, clients in holders.items():
        own, lacking = sorted(found - usual), sorted(usual - found)
        # If one client uses both, they are different things.
        if not (own and lacking) or any(other & {*own} and other & {*lacking} for other in holders):
            continue
        pairs = _respelled(own, lacking) or _shifted(found, usual)
        is_alone = len(clients) == 1 < len(holders[usual]) == len(values) - 1
        if pairs or _is_translated(column, found, usual, is_alone):
            evidence = (
                f"{'only it' if len(clients) == 1 else 'it'} has {_quoted(own)}, and it lacks "
                f"{_quoted(lacking)} of {_some(holders[usual])}"
            )
            renames = ",".join(map("=".join, pairs.items()))
            for client in clients:
                yield Conflict(client, column, "in another coding", evidence, renames)


def _respelled(own: list[str], lacking: list[str]) -> dict[str, str]:
    """Pairs a client's `own` values with those that it lacks, if they are other spellings."""
    pairs = {a: b for a in own for b in lacking if _mean_the_same(a, b)}
    if len(own) > 1:  # one word that begins another may be chance
        pairs = {a: b for a in own for b in lacking if _abbreviates(a, b)} | pairs
    return pairs if len(set(pairs.values())) >= min(len(own), 2) else {}


def _mean_the_same(*words: str) -> bool:
    first, second = (word.casefold() for word in words)
    if any({first, second} <= group for group in _SYNONYMS):
        return True
    letters = {re.sub(r"[\s_.-]", "", word) for word in (first, second)}
    return len(letters) == 1 and len(set(letters.pop())) > 1 and first[0].isalpha()


def _abbreviates(*words: str) -> bool:
    short, long = sorted((word.casefold().rstrip(".") for word in words), key=len)
    return short.isalpha() and len(short) < len(long) and long.startswith(short)


def _shifted(found: frozenset[str], usual: frozenset[str]) -> dict[str, str]:
    """Pairs the codes, if one side counts from 0 and the other from 1."""
    countings = [[str(start + step) for step in range(len(usual))] for start in (0, 1)]
    for own, others in (countings, countings[::-1]):
        if len(usual) > 1 and (found, usual) == ({*own}, {*others}):
            return dict(zip(own, others, strict=True))
    return {}


def _is_translated(
    column: str, found: frozenset[str], usual: frozenset[str], is_alone: bool
) -> bool:
    """Tests for as many values, none of them shared: codes beside words, or one client's own words
    where all the others agree. A ward or a doctor is expected to differ."""
    if found & usual or not 1 < len(found) == len(usual) or header_of(column) is Header.STAFF:
        return False
    are_codes = [all(map(str.isdecimal, side)) for side in (found, usual)]
    is_place = _PLACES.search(canonical(column))
    return not is_place and (sum(are_codes) == 1 or (is_alone and not any(are_codes)))


def _quoted(values: Sequence[str]) -> str:
    *first, last = map(repr, values[:4])
    return f"{', '.join(first)} and {last}" if first else last


def _some(clients: Sequence[str]) -> str:
    return first_few(clients, 3)
