"""Runs many small clients in one call of a graph, where a computation offers a form for that.

The block form of a computation is another computation, each of whose "clients" is a `Block`. Only
the clients' sizes decide the blocks, so results don't depend on the workers or the machine.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.tensorflow_compat import eager_shape, numpy_view
from tff_algos.runtime.clients import ClientHandle, ClientUnavailable, current_store, load
from tff_algos.runtime.contexts import CallOptions
from tff_algos.runtime.engine import values

Groups = list[list[int]]  # the cohort positions of each block


class Block(NamedTuple):
    """Several clients' values as one. Scalars are stacked, and rows are concatenated."""

    sizes: Any  # int32[clients]: how many rows each has
    values: Any

    @classmethod
    def spec(cls, member: Any) -> "Block":
        def joined(one: tf.TensorSpec) -> tf.TensorSpec:
            return tf.TensorSpec([None, *one.shape[1:]], one.dtype)

        return cls(tf.TensorSpec([None], tf.int32), tf.nest.map_structure(joined, member))

    @classmethod
    def of(cls, members: Sequence[Any]) -> "Block":
        """Joins members that are dicts or tuples of tensors."""
        first = members[0]
        keys = sorted(first) if isinstance(first, dict) else range(len(first))
        columns = [[_array(member[key]) for member in members] for key in keys]
        joined = [np.concatenate(own) if own[0].ndim else np.array(own) for own in columns]
        whole = dict(zip(keys, joined, strict=True)) if isinstance(first, dict) else tuple(joined)
        sizes, *others = ([*map(len, own)] for own in columns if own[0].ndim)
        if any(own != sizes for own in others):
            raise ValueError("A client's tensors differ in their number of rows.")
        return cls(np.array(sizes, np.int32), whole)


@runtime_checkable
class BlockStore(Protocol):
    """A `ClientStore` whose clients can be run in blocks."""

    def size_of(self, handle: ClientHandle) -> int:
        """Returns how many rows the handle's value has, without reading any."""

    def load_block(self, handles: Sequence[ClientHandle]) -> Block: ...


class BlockForm(NamedTuple):
    build: Callable[[], tff.Computation]
    group: Callable[..., Groups]  # takes the clients' sizes, and then each argument at CLIENTS


def offer_blocks(
    computation: tff.Computation,
    build: Callable[[], tff.Computation],
    group: Callable[..., Groups],
) -> None:
    """Gives a block form to a computation of `(S@SERVER, {client}@CLIENTS)`, which may also take
    the clients' states.

    It has the same results, to rounding. One at `CLIENTS` is stacked, with a row for each client
    of the block. `group` returns no blocks where they would not be faster.
    """
    computation.block_form = BlockForm(functools.cache(build), group)


def run_in_blocks(
    computation: tff.Computation,
    argument: object,
    options: CallOptions,
    run: Callable[[tff.Computation, object, CallOptions], Any],
) -> Any:
    """Returns the result through the block form, or None if clients must run one at a time."""
    if not (form := getattr(computation, "block_form", None)):
        return None
    shared, cohort, *states = values.fields(argument, computation.type_signature.parameter)
    if not all(
        isinstance(one, list | tuple) and len(one) == len(cohort) for one in (cohort, *states)
    ):
        return None
    sizes = _sizes(cohort, options.store)
    if any(map(callable, itertools.chain(*states))) or not sizes:
        return None
    if not (groups := form.group(sizes, cohort, *states)):
        return None

    def loaders(load_block: Callable[..., Block], *lists: Sequence[Any]) -> list[Any]:
        return [
            functools.partial(load_block, *([one[at] for at in own] for one in lists))
            for own in groups
        ]

    def sink(block: int, stacked: Any) -> list[Any]:
        rows = zip(groups[block], zip(*tf.nest.flatten(stacked), strict=True), strict=True)
        return [options.sink(at, tf.nest.pack_sequence_as(stacked, row)) for at, row in rows]

    missing: set[int] = set()
    given = shared, loaders(_load, cohort, sizes), *(loaders(_load_states, one) for one in states)
    own = dataclasses.replace(options, sink=sink, report_missing=missing.update)
    result, types = run(form.build(), given, own), computation.type_signature.result
    if missing:
        return None
    order = np.argsort(np.concatenate(groups))

    def by_client(blocks: list[list[Any]]) -> list[Any]:
        return [*map([*itertools.chain(*blocks)].__getitem__, order)]

    pairs = zip(values.fields(result, types), types, strict=True)
    return values.contain(
        [by_client(own) if values.is_per_client(spec) else own for own, spec in pairs], types
    )


def _sizes(cohort: Sequence[Any], store: object) -> list[int]:
    """Returns nothing unless every size is known before its client is loaded."""
    if all(isinstance(member, ClientHandle) for member in cohort):
        return [*map(store.size_of, cohort)] if isinstance(store, BlockStore) else []
    shapes = [isinstance(member, dict) and eager_shape(member.get("y")) for member in cohort]
    return [shape[0] for shape in shapes if shape] if all(shapes) else []


def _load(members: list[Any], sizes: list[int]) -> Block:
    store: Any = current_store()
    by_handle = isinstance(members[0], ClientHandle)
    try:
        block = store.load_block(members) if by_handle else Block.of([*map(load, members)])
    except (KeyError, ValueError):  # alone, the client at fault gets a clear message
        raise ClientUnavailable from None
    if block.sizes.tolist() != sizes:
        raise ClientUnavailable
    return block


def _load_states(states: list[Any]) -> Block:
    try:
        block = Block.of([*map(load, states)])
    except (KeyError, ValueError):
        raise ClientUnavailable from None
    if len(set(block.sizes)) > 1:
        raise ClientUnavailable
    return block


def _array(value: Any) -> np.ndarray:
    return np.asarray(value) if eager_shape(value) is None else numpy_view(value)
