"""Represents placed values as a lazy dataflow graph, in which uploads are marked.

Evaluating a federated computation only builds this graph. Every use of a client's value is then
known before it is computed, so it can be freed as soon as the client is done.
"""

import dataclasses
import enum
import functools
import itertools
import json
from collections.abc import Callable

import tensorflow_federated as tff

from tff_algos.runtime.engine.tensors import Value

_PREFIX = "upload "
_creation_order = itertools.count()


class Route(enum.StrEnum):
    """What the server may learn of a client's value."""

    SUMMED = enum.auto()  # it goes into an aggregate over the clients
    PER_CLIENT = enum.auto()  # the server sees each client's value
    KEPT = enum.auto()  # it is the client's new state, which stays at the site


@dataclasses.dataclass(frozen=True)
class Declaration:
    """Says how a value may leave a site, and what the coordinator checks when it arrives.

    Attributes:
        name: Names the value in messages.
        route: What the server may learn of it.
        leaves_site: If False, a real site sends zeros, or empty arrays, in its place.
        is_score: Whether it is a score, or a sum from which scores are made.
        is_noisy: Whether the client has added the noise of differential privacy to it.
        is_statistic: Whether it describes the rows, and is no change to any weights.
        is_screened: Whether it is paired with the `usage` that its screen needs.
        is_update: Whether it changes the model. It must then be finite and within the clip.
        is_weighted: Whether its last tensor is a weight, which must not be negative.
        max_keys: If not 0, its first tensor holds at most this many distinct keys, and its other
            tensors have a row for each.
        is_averaged: Whether the server needs only the weighted mean of each key's rows.
    """

    name: str
    route: Route
    leaves_site: bool = True
    is_score: bool = False
    is_noisy: bool = False
    is_statistic: bool = False
    is_screened: bool = False
    is_update: bool = False
    is_weighted: bool = False
    max_keys: int = 0
    is_averaged: bool = False


def declare(value: tff.Value, declaration: Declaration) -> tff.Value:
    """Returns a `CLIENTS` value unchanged, but declared. Call it inside a federated computation.

    The value passes through a struct whose only field is named after the declaration. So the
    declaration is a part of the computation, which every runtime can run, and a site can read.
    """
    field = _PREFIX + json.dumps(dataclasses.astuple(declaration))
    wrap = tff.federated_computation(lambda member: {field: member}, value.type_signature.member)
    return tff.federated_map(wrap, value)[0]


def declaration_in(member: tff.Type) -> Declaration | None:
    """Returns the declaration that `declare` has put into this type, if it has."""
    is_wrapper = isinstance(member, tff.StructType) and len(member) == 1
    return _parse(tff.structure.name_list_with_nones(member)[0]) if is_wrapper else None


@functools.cache
def _parse(field: str | None) -> Declaration | None:
    if not (field and field.startswith(_PREFIX)):
        return None
    name, route, *others = json.loads(field.removeprefix(_PREFIX))
    return Declaration(name, Route(route), *others)


class Placed:
    def __init__(self, compute: Callable[..., Value], *inputs: "Placed") -> None:
        self.compute = compute
        self.inputs = inputs
        self.order = next(_creation_order)  # inputs come first, so this sorts topologically
        # How many passes over the cohort must end before this value can be computed.
        self.depth: int = max((source.depth for source in inputs), default=0)


class Single(Placed):
    """One value, `compute(*inputs)`, that is at the server or is the same at every client."""

    value: Value = None


class PerClient(Placed):
    """A value for each client, `compute(*inputs)`."""


class Position(PerClient):
    """Each client's position in the cohort."""

    def __init__(self) -> None:
        super().__init__(int)


class Declared(PerClient):
    """A value that `declare` has marked as an upload. `spec` is its type."""

    def __init__(
        self,
        compute: Callable[[Value], Value],
        source: Placed,
        declaration: Declaration,
        spec: tff.Type,
    ) -> None:
        super().__init__(compute, source)
        self.declaration, self.spec = declaration, spec


class Selection(PerClient):
    """The parts of a server value that a client asks for. Its first input is that client's keys."""


class Reduction(Single):
    """Merges `compute(value)` over the cohort. Its value is `empty()` if no client took part.

    `spec` is the type of one client's value. If it `is_sum`, then `compute` returns a flat list of
    tensors, which are only added up, and so real sites can mask them.
    """

    def __init__(
        self,
        compute: Callable[[Value], Value],
        source: Placed,
        *,
        spec: tff.Type,
        is_sum: bool = False,
        merge: Callable[[Value, Value], Value],
        empty: Callable[[], Value],
    ) -> None:
        super().__init__(compute, source)
        self.spec, self.is_sum = spec, is_sum
        self.merge = merge
        self.empty = empty
        self.depth += 1


class Gathering(Reduction):
    """Collects `deliver(position, value)` of each client in a list."""

    def __init__(
        self, source: Placed, spec: tff.Type, deliver: Callable[[int, Value], Value]
    ) -> None:
        super().__init__(lambda value: [value], source, spec=spec, merge=list.__add__, empty=list)
        self.deliver = deliver
