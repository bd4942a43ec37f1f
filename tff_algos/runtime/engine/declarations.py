"""Marks the client values that a computation may send to the server.

A declaration is a part of the computation itself: the value passes through a struct whose only
field is named after the declaration. Every runtime can run that, and a real site reads it.
"""

import dataclasses
import enum
import functools
import json

import tensorflow_federated as tff

_PREFIX = "upload "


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
        is_update: Whether it changes the model. It must then be finite and within the clip.
        is_weighted: Whether its last tensor is a weight, which must not be negative.
        max_keys: If not 0, its first tensor holds at most this many distinct keys, and its other
            tensors may have a row for each.
    """

    name: str
    route: Route
    leaves_site: bool = True
    is_update: bool = False
    is_weighted: bool = False
    max_keys: int = 0


def declare(value: tff.Value, declaration: Declaration) -> tff.Value:
    """Returns a `CLIENTS` value unchanged, but declared. Call it inside a federated computation."""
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
