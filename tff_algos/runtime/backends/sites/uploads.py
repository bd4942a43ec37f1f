"""How each of a site's values reaches the coordinator in a pass, and how it is checked there.

Both sides read this from the declarations in a computation that each has built itself, so neither
has to trust the other.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_algos.runtime.backends.sites.hiding import Kind
from tff_algos.runtime.engine import passes, tensors
from tff_algos.runtime.engine.placed import (
    Declaration,
    Declared,
    Gathering,
    PerClient,
    Placed,
    Reduction,
    Route,
    Selection,
    Single,
)
from tff_algos.runtime.engine.tensors import Value

Arrays = list[np.ndarray]  # a value's tensors, in order
_CLIP_TOLERANCE = 1.001  # for rounding


class Undeclared(Exception):
    """A computation would send what it has not declared. The message ends a sentence."""


class Outgoing(NamedTuple):
    """A value that is sent as it is, and that an aggregate or a result reads."""

    source: Placed
    spec: tff.Type
    declaration: Declaration
    max_keys: int  # as declared, unless an aggregator has changed the value, as compression does
    ends_with_weight: bool

    @classmethod
    def of(cls, reduction: Reduction, origin: Declared | None) -> "Outgoing":
        source, leaves = reduction.inputs[0], tensors.leaves(reduction.spec)
        if not origin:  # an aggregator may count its clients with a constant
            return cls(source, reduction.spec, Declaration("count", Route.SUMMED), 0, False)
        declaration, declared = origin.declaration, tensors.leaves(origin.spec)
        max_keys = declaration.max_keys if leaves == declared else 0
        has_weight = declaration.is_weighted and leaves in (declared, declared[-1:])
        if has_weight and leaves == declared[:-1]:  # a lone scalar may be the value or its weight
            declaration, has_weight = dataclasses.replace(declaration, is_update=False), False
        return cls(source, reduction.spec, declaration, max_keys, has_weight)

    def fault_of(self, arrays: object) -> str | None:
        """Says what is wrong with the arrays that a site has sent, or returns None."""
        if not isinstance(arrays, list) or not all(isinstance(a, np.ndarray) for a in arrays):
            return "it has the wrong types or shapes"
        keys = np.ravel(arrays[0]) if self.max_keys and arrays else np.zeros(0)
        wanted = [(leaf.dtype, shape_of(leaf, keys.size)) for leaf in tensors.leaves(self.spec)]
        if [(array.dtype, array.shape) for array in arrays] != wanted:
            return "it has the wrong types or shapes"
        if keys.size > self.max_keys:
            return f"it has more than {self.max_keys} keys"
        # A site's own score is NaN where it is not defined.
        must_be_finite = self.declaration.is_update or self.declaration.route == Route.SUMMED
        if must_be_finite and not all(np.isfinite(array).all() for array in arrays):
            return "it holds NaN or infinity"
        if self.ends_with_weight and np.any(arrays[-1] < 0):
            return "its weight is negative"
        return None


@dataclasses.dataclass(frozen=True)
class Uploads:
    """Sorts the reductions of a pass by the way in which a site's value gets to them.

    Attributes:
        origins: The declared upload that each reduction reads, or None for a constant.
        masked: The sums. The coordinator gets only their totals over the sites.
        by_key: The means of keyed rows. Each key has a masked sum over the sites that hold it.
        seen: Those that need each site's own value. If an update is among them, all are.
        blank: Those whose value may not leave. The coordinator puts zeros in its place.
        kept: The clients' states, which stay.
        steps: All that a client computes, inputs first.
    """

    origins: dict[Reduction, Declared | None]
    masked: list[Reduction]
    by_key: list[Reduction]
    seen: list[Reduction]
    blank: list[Reduction]
    kept: list[Reduction]
    steps: list[Placed]

    @classmethod
    def of(cls, work: passes.Pass) -> "Uploads":
        """Raises `Undeclared` unless the pass sends only what is declared, and as declared."""
        steps = client_steps(node.inputs[0] for node in work.reductions)
        for step in steps:
            if isinstance(step, Selection):
                _require_route(_origin(step.inputs[0]).declaration, Route.PER_CLIENT)
        uploads = cls({}, [], [], [], [], [], steps)
        for node in work.reductions:
            origin = _origin(node.inputs[0]) if isinstance(node.inputs[0], PerClient) else None
            uploads.origins[node] = origin
            uploads._list_for(node, Outgoing.of(node, origin)).append(node)
        if any(origin.declaration.is_update for origin in uploads.declared(uploads.seen)):
            seen = [*uploads.seen, *uploads.masked, *uploads.by_key]  # masks would hide nothing
            return dataclasses.replace(uploads, masked=[], by_key=[], seen=seen)
        return uploads

    def _list_for(self, node: Reduction, upload: Outgoing) -> list[Reduction]:
        declaration, is_listed = upload.declaration, isinstance(node, Gathering)
        if is_listed and declaration.route == Route.KEPT:
            return self.kept
        allowed = [Route.PER_CLIENT] if is_listed else [Route.PER_CLIENT, Route.SUMMED]
        _require_route(declaration, *allowed)
        if not declaration.leaves_site:
            return self.blank
        _require_bounded(upload)
        if node.is_sum:
            return self.masked
        return self.by_key if upload.max_keys and declaration.is_averaged else self.seen

    def declared(self, reductions: Iterable[Reduction]) -> list[Declared]:
        """Lists the uploads that these reductions read."""
        return [*dict.fromkeys(origin for node in reductions if (origin := self.origins[node]))]

    @property
    def leaving(self) -> list[Declared]:
        """The uploads of which something leaves the site."""
        return self.declared([*self.masked, *self.by_key, *self.seen])

    @property
    def declarations(self) -> list[Declaration]:
        """Those of all that leaves the site, with the keys that its clients select."""
        keys = (_origin(step.inputs[0]) for step in self.steps if isinstance(step, Selection))
        return [origin.declaration for origin in (*self.leaving, *keys)]

    @property
    def kind(self) -> Kind:
        if any(origin.declaration.is_update for origin in self.leaving):
            return Kind.UPDATE
        has_scores = any(origin.declaration.is_score for origin in self.leaving)
        return Kind.SCORES if has_scores else Kind.STATISTICS

    @property
    def sent(self) -> list[Outgoing]:
        """The values that the `seen` reductions read, each once."""
        by_source = {node.inputs[0]: Outgoing.of(node, self.origins[node]) for node in self.seen}
        return [*by_source.values()]

    def fault_of(self, sent: object, clip: float | None) -> str | None:
        """Says what is wrong with what a site has sent, or returns None.

        A site sends several values for an upload if its clients hold more keys than fit in one.
        """
        wanted = self.sent
        if not isinstance(sent, list) or len(sent) != len(wanted):
            return "it has the wrong types or shapes"
        squares = dict.fromkeys(Route, 0.0)  # a value seen for each client may repeat a summed one
        for upload, values in zip(wanted, sent, strict=True):
            if not isinstance(values, list) or (
                len(values) > 1 and not upload.declaration.max_keys
            ):
                return "it has the wrong types or shapes"
            if fault := next(filter(None, map(upload.fault_of, values)), None):
                return fault
            keys = [key for arrays in values if upload.max_keys for key in arrays[0] if key >= 0]
            if len(set(keys)) < len(keys):
                return "it repeats a key"
            if clip and upload.declaration.is_update:
                lengths = (_squares(a[:-1] if upload.ends_with_weight else a) for a in values)
                squares[upload.declaration.route] += max(lengths, default=0.0)
        if clip and math.sqrt(max(squares.values())) > clip * _CLIP_TOLERANCE:
            return f"it is longer than the clip, {clip:g}"
        return None


def client_steps(results: Iterable[Placed]) -> list[Placed]:
    """Lists all that a client computes for these results. A site carries nothing between passes."""
    return passes.upstream(results, lambda node: isinstance(node, PerClient))


def computed_from(declared: Mapping[Declared, Arrays], nodes: list[Placed]) -> list[Value]:
    """Returns the values of `nodes` for a client whose uploads are those in `declared`."""
    known: dict[Placed, Value] = {
        origin: origin.compute(as_value(arrays, origin.spec)) for origin, arrays in declared.items()
    }

    def value_of(node: Placed) -> Value:
        if isinstance(node, Single):
            return node.value
        if node not in known:
            known[node] = node.compute(*map(value_of, node.inputs))
        return known[node]

    return [*map(value_of, nodes)]


def as_value(arrays: Arrays, spec: tff.Type) -> Value:
    return tensors.pack(tensors.build(spec), map(tf.constant, arrays))


def as_arrays(value: Value) -> Arrays:
    return [*map(np.asarray, tensors.flatten(value))]


def zeros(spec: tff.Type) -> Arrays:
    """Returns zeros of this type, with no entry along an axis of unknown size."""
    return [np.zeros(shape_of(leaf, 0), leaf.dtype) for leaf in tensors.leaves(spec)]


def shape_of(leaf: tff.TensorType, keys: int) -> tuple[int, ...]:
    """Returns the shape in which a tensor is sent, with `keys` in place of an unknown size."""
    if leaf.shape is None:
        return (0,)
    return tuple(keys if size is None else size for size in leaf.shape)


def _squares(arrays: Arrays) -> float:
    return sum(np.sum(np.float64(array) ** 2) for array in arrays if array.dtype.kind == "f")


def _origin(node: Placed) -> Declared:
    """Returns the declared upload from which a client's value is computed, and from no other."""
    frontier, origins = [node], set()
    while frontier:
        if isinstance(node := frontier.pop(), Declared):
            origins.add(node)
        elif sources := [source for source in node.inputs if isinstance(source, PerClient)]:
            frontier += sources
        else:
            raise Undeclared("a value that it does not declare as an upload")
    if len(origins) > 1:
        raise Undeclared("a value that mixes several uploads")
    return origins.pop()


def _require_route(declaration: Declaration, *allowed: Route) -> None:
    if declaration.route not in allowed:
        raise Undeclared(
            f"the upload {declaration.name!r}, which is declared as {declaration.route}"
        )


def _require_bounded(upload: Outgoing) -> None:
    """Refuses a tensor whose size is not fixed, since it could hold an entry for each row."""
    first_fixed = 1 if upload.max_keys else 0
    for leaf in tensors.leaves(upload.spec):
        if getattr(leaf, "shape", None) is None or None in leaf.shape[first_fixed:]:
            raise Undeclared(f"the upload {upload.declaration.name!r}, whose size is not fixed")
