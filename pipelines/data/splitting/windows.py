"""Finds texts that are sliding windows over longer ones, and groups them into stretches.

Neighbouring windows share most of their characters. So they are dealt a stretch at a time, as a
person's rows are.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.data.splitting import keys

_MIN_OVERLAP = 20  # characters
_SAMPLE_TEXTS, _LONGEST_STEP = 40, 2000
_MOST_CANDIDATES = 20  # texts that begin alike
_WINDOWS_A_STRETCH = 4  # laid end to end
Beginnings = Mapping[str, Sequence[str]]  # texts, by their first characters


class Stretches(NamedTuple):
    """The keys of the stretches in which each row's text begins and ends."""

    first: np.ndarray
    last: np.ndarray


def are_windows(texts: pa.ChunkedArray) -> bool:
    """Tests whether most of a sample of the `texts` are continued by another."""
    sample = texts[:: len(texts) // _SAMPLE_TEXTS + 1].to_pylist()
    pieces = {text[step : step + _MIN_OVERLAP] for text in sample for step in _steps(text)}
    beginnings = pc.utf8_slice_codeunits(texts, 0, _MIN_OVERLAP)
    candidates = texts.filter(pc.is_in(beginnings, pa.array(pieces, pa.string())))
    by_beginning = _by_beginning(pc.unique(candidates).to_pylist())
    return 2 * sum(any(_sequels(text, by_beginning)) for text in sample) > len(sample)


def stretches_of(texts: pa.ChunkedArray) -> Stretches:
    """Lines the windows up, and cuts each long text into stretches, counting from its start."""
    distinct = pc.unique(texts).sort()
    listed: list[str] = distinct.to_pylist()
    numbers, by_beginning = {text: n for n, text in enumerate(listed)}, _by_beginning(listed)
    neighbours = collections.defaultdict(list)
    for number, text in enumerate(listed):
        if sequel := next(_sequels(text, by_beginning), None):
            step, other = sequel[0], numbers[sequel[1]]
            neighbours[number].append((other, step))
            neighbours[other].append((number, -step))

    starts, origins = np.zeros(len(listed), int), np.full(len(listed), -1)
    for number in range(len(listed)):
        if origins[number] < 0:
            members, places = map(
                np.array, zip(*_lined_up(number, neighbours).items(), strict=True)
            )
            starts[members], origins[members] = places - places.min(), members[places.argmin()]
    lengths, origin_keys = pc.utf8_length(distinct).to_numpy(), keys.of_cells(distinct)[origins]
    size = _WINDOWS_A_STRETCH * np.maximum(lengths[origins], 1)
    rows = pc.index_in(texts, distinct).to_numpy()
    ends = starts + np.maximum(lengths - 1, 0)
    return Stretches(*(keys.mix(origin_keys, place // size)[rows] for place in (starts, ends)))


def _by_beginning(texts: Sequence[str]) -> Beginnings:
    found = collections.defaultdict(list)
    for text in texts:
        found[text[:_MIN_OVERLAP]].append(text)
    return found


def _steps(text: str) -> range:
    return range(min(len(text) - max(_MIN_OVERLAP, len(text) // 10) + 1, _LONGEST_STEP))


def _sequels(text: str, by_beginning: Beginnings) -> Iterator[tuple[int, str]]:
    """Yields the texts that begin with an end of `text`, nearest first, each after its step."""
    for step in _steps(text):
        for other in by_beginning.get(text[step : step + _MIN_OVERLAP], ())[:_MOST_CANDIDATES]:
            if other != text and other.startswith(text[step:]):
                yield step, other


def _lined_up(first: int, neighbours: Mapping[int, list[tuple[int, int]]]) -> dict[int, int]:
    """Returns the place of every window that is linked to the `first`, relative to it."""
    places, waiting = {first: 0}, [first]
    while waiting:
        number = waiting.pop()
        for other, step in neighbours.get(number, ()):
            if other not in places:
                places[other] = places[number] + step
                waiting.append(other)
    return places
