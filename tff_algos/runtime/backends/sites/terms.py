"""A site's terms in one pass, from its clients' uploads to the arrays that its gate lets out."""

import collections
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tff_algos.runtime.backends.sites import blanking, pooling
from tff_algos.runtime.backends.sites.hiding import WHOLE, Part
from tff_algos.runtime.backends.sites.pooling import ClientResult, Pooled
from tff_algos.runtime.backends.sites.screens import Screen, Screened
from tff_algos.runtime.backends.sites.uploads import (
    Arrays,
    Uploads,
    as_arrays,
    as_value,
    computed_from,
    zeros,
)
from tff_algos.runtime.engine import values
from tff_algos.runtime.engine.placed import Declared, Route


class Clearance(NamedTuple):
    """What the gate has decided.

    Attributes:
        parts: The parts that may leave, each with the number of sites that really add to it.
        is_rare: Marks the cells that screens must take out.
        is_noisy: Whether the terms carry privacy noise. Then nothing is blanked or marked, since
            that would depend on the rows.
        clip: The run's limit on an update's length, which blanking's noise must not break.
        say: Tells the site's operator what blanking has done, as a sentence about the site.
    """

    parts: Mapping[Part, int]
    is_rare: np.ndarray
    is_noisy: bool
    clip: float | None = None
    say: Callable[[str], None] = lambda _: None


class SiteTerms:
    """The uploads of a site's clients, added up."""

    def __init__(
        self,
        uploads: Uploads,
        clients: Sequence[ClientResult],
        screens: Mapping[str, Screen],
        round_number: int,
    ) -> None:
        self.uploads, self._clients, self._round_number = uploads, clients, round_number
        self._pooled: list[Pooled] = []
        self._screened: dict[Declared, Screened] = {}
        for origin in uploads.leaving:
            if origin.declaration.is_screened:  # its arrays wait for the gate's marks
                self._screened[origin] = _screen(origin, screens[origin.declaration.name], clients)
                self._pooled.append(Pooled(origin, WHOLE, [], [*range(len(clients))]))
            else:
                self._pooled += pooling.pool(origin, clients)
        self.parts = sorted({WHOLE, *(item.part for item in self._pooled)})
        self._max_rows: int | None = None
        self._blanked_arrays: dict[tuple[Declared, Part, bool], Arrays] = {}
        self._notes: list[str] = []

    def people(self, part: Part, max_rows: int | None = None) -> np.ndarray:
        """Returns the person of each row that is behind a part. If a client uses only `max_rows`
        of its rows, those are taken to be the rows of as few people as possible.

        Nobody is behind a part that blanking has zeroed, so it hides no other site's term.
        """
        self._max_rows = max_rows
        if self._is_zeroed(part):
            return np.zeros(0, int)
        items = [item for item in self._pooled if part in (WHOLE, item.part)]
        updates = [item for item in items if item.origin.declaration.is_update]
        clients = sorted({index for item in updates or items for index in item.clients})
        people = [_fewest_people(self._clients[index].people, max_rows) for index in clients]
        return np.concatenate([np.zeros(0, int), *people])

    def people_by_cell(self) -> np.ndarray:
        """Returns how many people are in each cell of each screened upload, in one vector."""
        counts = (screened.people_by_cell for screened in self._screened.values())
        return np.concatenate([np.zeros(0, int), *counts])

    def seen(self, clearance: Clearance) -> list[list[Arrays]]:
        """Returns the site's values for each of `uploads.sent`."""
        uploads, sent = self.uploads, {}
        cleared = self._cleared(uploads.declared(uploads.seen), clearance)
        for origin in {uploads.origins[node] for node in uploads.seen}:
            sources = [node.inputs[0] for node in uploads.seen if uploads.origins[node] is origin]
            given = [{origin: v} for v in pooling.as_declared(origin, cleared)] if origin else [{}]
            results = [computed_from(declared, sources) for declared in given]
            for index, source in enumerate(sources):
                sent[source] = [as_arrays(result[index]) for result in results]
        return [sent[upload.source] for upload in uploads.sent]

    def summed(self, clearance: Clearance) -> dict[Part, Arrays]:
        """Returns the site's term of each cleared part. `WHOLE` has those of `uploads.masked`."""
        uploads = self.uploads
        terms: dict[Part, Arrays] = {part: [] for part in clearance.parts}
        for item in self._cleared(uploads.declared(uploads.by_key), clearance):
            *rows, weight = item.arrays
            terms[item.part] = [*(np.asarray(row * weight, row.dtype) for row in rows), weight]
        origins = uploads.declared(uploads.masked)
        cleared = self._cleared(origins, clearance)
        by_origin = [pooling.as_declared(origin, cleared) for origin in origins]
        sources = [node.inputs[0] for node in uploads.masked]
        # An aggregator may count its clients, so every upload must come as often as any other.
        for given in [*itertools.zip_longest(*by_origin)] or [((),) * len(origins)]:
            declared = {o: v or pooling.nothing(o) for o, v in zip(origins, given, strict=True)}
            pairs = zip(uploads.masked, computed_from(declared, sources), strict=True)
            flat = [np.asarray(term) for node, value in pairs for term in node.compute(value)]
            terms[WHOLE] = [*map(np.add, terms[WHOLE], flat)] if terms[WHOLE] else flat
        return terms

    def _cleared(self, origins: Sequence[Declared], clearance: Clearance) -> list[Pooled]:
        cleared = []
        for item in self._pooled:
            if item.origin not in origins or item.part not in clearance.parts:
                continue
            if not clearance.is_noisy and self._is_zeroed(item.part):
                item = item._replace(
                    arrays=[*map(np.zeros_like, item.arrays)] or zeros(item.origin.spec)
                )
            elif item.origin in self._screened:
                item = item._replace(arrays=self._without(item.origin, clearance.is_rare))
            elif _changes_weights(item) and not clearance.is_noisy:
                update = self._blanked(item, alone=clearance.parts[item.part] == 1)
                item = self._with_update(item, update, clearance.clip)
            cleared.append(item)
        for note in self._notes:
            clearance.say(note)
        return cleared

    def _without(self, origin: Declared, is_rare: np.ndarray) -> Arrays:
        ends = np.cumsum([len(screened.people_by_cell) for screened in self._screened.values()])
        marks = dict(zip(self._screened, np.split(is_rare, ends), strict=False))
        value_spec, usage_spec = origin.spec
        value = values.from_python(self._screened[origin].without(marks[origin]), value_spec, set())
        return [*as_arrays(value), *zeros(usage_spec)]

    def _is_zeroed(self, part: Part) -> bool:
        """Says whether blanking leaves nothing of an update in this part, or in `WHOLE`. The site
        then sends zeros for all of the part, since its claim asks for no cover."""
        seen = self.uploads.declared(self.uploads.seen)
        return any(
            not any(map(np.any, self._blanked(item, alone=item.origin in seen)))
            for item in self._pooled
            if item.part in (WHOLE, part) and _changes_weights(item) and item.clients
        )

    def _blanked(self, item: Pooled, *, alone: bool) -> Arrays:
        if not (clients := [self._clients[index] for index in item.clients]):
            return _without_weight(item)
        if (key := (item.origin, item.part, alone)) not in self._blanked_arrays:
            columns = zip(*(_inputs(client.load()) for client in clients), strict=True)
            self._blanked_arrays[key] = blanking.blanked(
                _without_weight(item),
                [np.concatenate(column) if len(column) > 1 else column[0] for column in columns],
                np.concatenate([client.people for client in clients]),
                alone=alone,
                max_people=self._max_rows and self._max_rows * len(clients),
                name=f"{item.origin.declaration.name} {item.part}",
                round_number=self._round_number,
                say=self._notes.append,
            )
        return self._blanked_arrays[key]

    def _with_update(self, item: Pooled, update: Arrays, clip: float | None) -> Pooled:
        """Puts the blanked update in, shortened if its noise would break the clip."""
        plain = _without_weight(item)
        if clip and (length := _length(update)):
            share = min(_length(plain) * self._room(clip) / length, 1)
            update = [np.asarray(share * a, a.dtype) if a.dtype.kind == "f" else a for a in update]
        return item._replace(arrays=[*update, *item.arrays[len(plain) :]])

    def _room(self, clip: float) -> float:
        """Returns by what factor all updates may grow, and together stay within the clip."""
        by_route: dict[Route, Arrays] = collections.defaultdict(list)
        for item in self._pooled:  # a value that is seen may repeat one that is summed
            if item.origin.declaration.is_update:
                by_route[item.origin.declaration.route] += _without_weight(item)
        return max(clip / max(map(_length, by_route.values())), 1)


def _changes_weights(item: Pooled) -> bool:
    return item.origin.declaration.is_update and not item.origin.declaration.is_statistic


def _without_weight(item: Pooled) -> Arrays:
    return item.arrays[:-1] if item.origin.declaration.is_weighted else item.arrays


def _length(arrays: Arrays) -> float:
    return math.hypot(*(np.linalg.norm(np.float64(a)) for a in arrays if a.dtype.kind == "f"))


def _screen(origin: Declared, screen: Screen, clients: Sequence[ClientResult]) -> Screened:
    pairs = [
        values.to_python(as_value(c.uploads[origin], origin.spec), origin.spec) for c in clients
    ]
    given, usages = ([*column] for column in zip(*pairs, strict=True))
    return screen(given, usages, [client.people for client in clients])


def _inputs(member: object) -> list[np.ndarray]:
    """Returns what a cohort member's models read: its tensors with rows, except the labels."""
    tensors = [v for name, v in member.items() if name != "y"] if isinstance(member, dict) else []
    return [np.asarray(tensor) for tensor in tensors if len(tensor.shape) > 1]


def _fewest_people(people: np.ndarray, max_rows: int | None) -> np.ndarray:
    if not max_rows or len(people) <= max_rows:
        return people
    _, inverse, counts = np.unique(people, return_inverse=True, return_counts=True)
    return people[np.lexsort((people, -counts[inverse]))[:max_rows]]
