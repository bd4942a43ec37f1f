"""Adds up the uploads of a site's own clients, after which the site counts as one client."""

import collections
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_models.base.people import MIN_PEOPLE
from keras_models.base.screening import people_behind
from tff_algos.runtime.backends.sites.hiding import WHOLE, Part
from tff_algos.runtime.backends.sites.uploads import Arrays, shape_of, zeros
from tff_algos.runtime.engine import tensors
from tff_algos.runtime.engine.placed import Declared, Route

_PADDING = -1  # a key that marks an unused row


class ClientResult(NamedTuple):
    """What one client of a site has computed in a pass."""

    uploads: dict[Declared, Arrays]
    people: np.ndarray  # whose each of its rows is
    load: Callable[[], Any]  # returns what it computed from, such as a cohort member


class Pooled(NamedTuple):
    """A site's value for one upload or, if the upload has keys, for one key."""

    origin: Declared
    part: Part
    arrays: Arrays  # for a key: the mean of its rows, and last their total weight
    clients: list[int]  # those that really contribute


def pool(origin: Declared, clients: Sequence[ClientResult]) -> list[Pooled]:
    """Returns a site's value for an upload, or one for each key that its clients hold."""
    declaration, values = origin.declaration, [client.uploads[origin] for client in clients]
    if declaration.max_keys:
        return _pool_by_key(origin, values)
    if declaration.is_weighted:
        arrays = _weighted_mean(values)
        contributing = [index for index, value in enumerate(values) if _contributes(value)]
    else:
        add_up = _mean_or_sum if declaration.route == Route.PER_CLIENT else _sum
        arrays = [add_up(column, clients) for column in zip(*values, strict=True)]
        contributing = [
            index
            for index, value in enumerate(values)
            if not declaration.is_update or any(map(np.any, value))
        ]
    return [Pooled(origin, WHOLE, arrays, contributing)]


def as_declared(origin: Declared, pooled: Iterable[Pooled]) -> list[Arrays]:
    """Returns a site's values for an upload, in its declared type.

    There is one, unless it has keys: keys with different weights need a value each.
    """
    declaration, leaves = origin.declaration, tensors.leaves(origin.spec)
    items = [item for item in pooled if item.origin is origin]
    if not declaration.max_keys:
        return [item.arrays for item in items]
    values, size = [], leaves[0].shape[0] or declaration.max_keys
    items.sort(key=lambda item: item.arrays[-1])
    for weight, group in itertools.groupby(items, lambda item: item.arrays[-1]):
        equal = [*group]
        for chunk in (equal[start : start + size] for start in range(0, len(equal), size)):
            arrays = [np.zeros(shape_of(leaf, len(chunk)), leaf.dtype) for leaf in leaves[:-1]]
            arrays[0][:] = _PADDING
            for slot, item in enumerate(chunk):
                for array, row in zip(arrays, [item.part[1], *item.arrays[:-1]], strict=True):
                    array[slot] = row
            values.append([*arrays, weight])
    return values


def nothing(origin: Declared) -> Arrays:
    """Returns the value of an upload that adds nothing to an aggregate."""
    arrays = zeros(origin.spec)
    if origin.declaration.max_keys:
        arrays[0][:] = _PADDING
    return arrays


def _pool_by_key(origin: Declared, values: Sequence[Arrays]) -> list[Pooled]:
    held: Mapping[int, dict[int, Arrays]] = collections.defaultdict(dict)
    for index, (keys, *stacks, weight) in enumerate(values):
        for slot in np.flatnonzero((keys >= 0) & (weight > 0)):
            held[int(keys[slot])][index] = [*(stack[slot] for stack in stacks), weight]
    return [
        Pooled(
            origin,
            (origin.declaration.name, key),
            _weighted_mean([*rows.values()]),
            [index for index, value in rows.items() if _contributes(value)],
        )
        for key, rows in sorted(held.items())
    ]


def _contributes(value: Arrays) -> bool:
    return bool(value[-1].sum() > 0) and any(map(np.any, value[:-1]))


def _weighted_mean(values: Sequence[Arrays]) -> Arrays:
    """Averages values whose last array is their weight, and adds up the weights."""
    if len(values) == 1:
        return values[0]
    *columns, weights = zip(*values, strict=True)
    shares = np.ravel(weights) / (np.sum(weights) or 1)
    means = [sum(map(np.multiply, shares, column)) for column in columns]
    arrays = zip([*means, sum(weights)], values[0], strict=True)
    return [np.asarray(array, like.dtype) for array, like in arrays]


def _sum(column: Sequence[np.ndarray], _: Sequence[ClientResult]) -> np.ndarray:
    return np.asarray(sum(column), column[0].dtype)


def _mean_or_sum(column: Sequence[np.ndarray], clients: Sequence[ClientResult]) -> np.ndarray:
    """Adds up integers, and averages floats over the clients for which they are defined."""
    if column[0].dtype.kind != "f" or len(column) == 1:
        return _sum(column, clients)
    stack = np.reshape(column, (len(column), -1))
    is_defined = ~np.isnan(stack)
    usage = np.repeat(is_defined, [len(client.people) for client in clients], axis=0)
    people = people_behind(usage, np.concatenate([client.people for client in clients]))
    means = np.nansum(stack, axis=0) / np.maximum(is_defined.sum(axis=0), 1)
    means = np.where(people >= MIN_PEOPLE, means, np.nan)
    return means.astype(column[0].dtype).reshape(column[0].shape)
