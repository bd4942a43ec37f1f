"""Which of a client's values leave its site in a pass, and how the coordinator checks them.

Both sides read this from the declarations in a computation that each has built itself, so neither
has to trust the other.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import tensorflow_federated as tff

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
)
from tff_algos.runtime.engine.tensors import Value

_CLIP_TOLERANCE = 1.001  # for rounding


class Undeclared(Exception):
    """A computation would send what it has not declared. The message ends a sentence."""


class Outgoing(NamedTuple):
    """A client value that an aggregate or a result reads."""

    source: Placed
    spec: tff.Type
    declaration: Declaration
    max_keys: int  # as declared, unless an aggregator has changed the value, as compression does
    ends_with_weight: bool

    @classmethod
    def of(cls, reduction: Reduction) -> "Outgoing":
        source, leaves = reduction.inputs[0], tensors.leaves(reduction.spec)
        if not isinstance(source, PerClient):  # a secure sum counts its clients with a constant
            return cls(source, reduction.spec, Declaration("count", Route.SUMMED), 0, False)
        origin = _origin(source)
        declaration, declared = origin.declaration, tensors.leaves(origin.spec)
        max_keys = declaration.max_keys if leaves == declared else 0
        has_weight = declaration.is_weighted and leaves in (declared, declared[-1:])
        if has_weight and leaves == declared[:-1]:  # a lone scalar may be the value or its weight
            declaration, has_weight = dataclasses.replace(declaration, is_update=False), False
        return cls(source, reduction.spec, declaration, max_keys, has_weight)

    def arrays(self, value: Value) -> list[np.ndarray]:
        """Returns the flat arrays that a site sends, which are zeros if the value may not leave."""
        if self.declaration.leaves_site:
            return [*map(np.asarray, tensors.flatten(value))]
        return [np.zeros(_shape(leaf, 0), leaf.dtype) for leaf in tensors.leaves(self.spec)]

    def fault_of(self, arrays: object) -> str | None:
        """Says what is wrong with the arrays that a site has sent, or returns None."""
        if not isinstance(arrays, list) or not all(isinstance(a, np.ndarray) for a in arrays):
            return "it has the wrong types or shapes"
        keys = np.ravel(arrays[0]) if self.max_keys and arrays else np.zeros(0)
        wanted = [(leaf.dtype, _shape(leaf, keys.size)) for leaf in tensors.leaves(self.spec)]
        if [(array.dtype, array.shape) for array in arrays] != wanted:
            return "it has the wrong types or shapes"
        if keys.size > self.max_keys or np.unique(keys[keys >= 0]).size < np.sum(keys >= 0):
            return f"it repeats a key, or has more than {self.max_keys}"
        # A client's own score is NaN where it is not defined.
        must_be_finite = self.declaration.is_update or self.declaration.route == Route.SUMMED
        if must_be_finite and not all(np.isfinite(array).all() for array in arrays):
            return "it holds NaN or infinity"
        if self.ends_with_weight and np.any(arrays[-1] < 0):
            return "its weight is negative"
        return None


class Uploads(NamedTuple):
    """All that the clients of a pass give."""

    sent: list[Outgoing]  # the coordinator sees these, and aggregates or lists them
    masked: list[Outgoing]  # sent only inside a secure sum
    kept: list[Outgoing]  # never sent

    @classmethod
    def of(cls, work: passes.Pass) -> "Uploads":
        """Raises `Undeclared` unless the pass sends only what is declared, and as declared."""
        for step in work.steps:
            if isinstance(step, Selection):
                _require_route(_origin(step.inputs[0]).declaration, Route.PER_CLIENT)
        groups: tuple[dict[Placed, Outgoing], ...] = ({}, {}, {})
        sent, masked, kept = groups
        for node in work.reductions:
            upload, is_listed = Outgoing.of(node), isinstance(node, Gathering)
            if is_listed and upload.declaration.route == Route.KEPT:
                kept[upload.source] = upload
                continue
            allowed = [Route.PER_CLIENT] if is_listed else [Route.PER_CLIENT, Route.SUMMED]
            _require_route(upload.declaration, *allowed)
            _require_bounded(upload)
            (masked if node.secure else sent)[upload.source] = upload
        return cls(*([*group.values()] for group in groups))

    @property
    def masked_size(self) -> int:
        leaves = (leaf for upload in self.masked for leaf in tensors.leaves(upload.spec))
        return sum(math.prod(leaf.shape) for leaf in leaves)

    def fault_of(self, sent: object, clip: float | None) -> str | None:
        """Says what is wrong with all that one client has sent, or returns None."""
        if not isinstance(sent, list) or len(sent) != len(self.sent):
            return "it has the wrong types or shapes"
        squares = dict.fromkeys(Route, 0.0)  # a value seen for each client may repeat a summed one
        for upload, arrays in zip(self.sent, sent, strict=True):
            if fault := upload.fault_of(arrays):
                return fault
            if clip and upload.declaration.is_update:
                values = arrays[:-1] if upload.ends_with_weight else arrays
                floats = (array for array in values if array.dtype.kind == "f")
                squares[upload.declaration.route] += sum(np.sum(np.float64(a) ** 2) for a in floats)
        if clip and math.sqrt(max(squares.values())) > clip * _CLIP_TOLERANCE:
            return f"it is longer than the clip, {clip:g}"
        return None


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
    for leaf in tensors.leaves(upload.spec) if upload.declaration.leaves_site else ():
        if getattr(leaf, "shape", None) is None or None in leaf.shape[first_fixed:]:
            raise Undeclared(f"the upload {upload.declaration.name!r}, whose size is not fixed")


def _shape(leaf: tff.TensorType, keys: int) -> tuple[int, ...]:
    """Returns the shape in which a tensor is sent, with `keys` in place of an unknown size."""
    if leaf.shape is None:
        return (0,)
    return tuple(keys if size is None else size for size in leaf.shape)
