"""Runs many small clients in one call of a graph, where a computation offers a form for that.

The block form of a computation is another computation, each of whose "clients" is a `Block`. Only
the clients' sizes decide the blocks, so results don't depend on the workers or the machine.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
import tree

from keras_models.core.tensorflow_compat import eager_shape, numpy_view
from tff_algos.runtime.contexts import CallOptions, ClientHandle, current_store, load
from tff_algos.runtime.engine import values

Groups = list[list[int]]  # the cohort positions of each block


class Block(NamedTuple):
    """Several clients' values as one. Scalars are stacked, and rows are concatenated."""

    sizes: Any  # int32[clients]: how many rows each has
    values: Any

    @classmethod
    def spec(cls, member: Any) -> "Block":
        """Returns the spec of a block whose members have the spec `member`."""

        def joined(spec: tf.TensorSpec) -> tf.TensorSpec:
            return tf.TensorSpec([None, *spec.shape[1:]], spec.dtype)

        return cls(tf.TensorSpec([None], tf.int32), tf.nest.map_structure(joined, member))

    @classmethod
    def of(cls, members: Sequence[Any]) -> "Block":
        """Joins members that are dicts or tuples of tensors."""
        first = members[0]
        keys = sorted(first) if isinstance(first, dict) else range(len(first))
        columns = [[member[key] for member in members] for key in keys]
        rows = (column for column in columns if _shape(column[0]))
        sizes, *others = ([_shape(value)[0] for value in column] for column in rows)
        if any(other != sizes for other in others):
            raise ValueError("A client's tensors differ in their number of rows.")
        joined = [*map(_joined, columns)]
        whole = dict(zip(keys, joined, strict=True)) if isinstance(first, dict) else tuple(joined)
        return cls(np.array(sizes, np.int32), whole)


@runtime_checkable
class BlockStore(Protocol):
    """A `ClientStore` whose clients can be run in blocks."""

    def size_of(self, handle: ClientHandle) -> int:
        """Returns how many rows the handle's value has, without reading any."""

    def load_block(self, handles: Sequence[ClientHandle]) -> Block: ...


class BlockForm(NamedTuple):
    build: Callable[[], tff.Computation | None]
    group: Callable[..., Groups]


def offer_blocks(
    computation: tff.Computation,
    build: Callable[[], tff.Computation | None],
    group: Callable[..., Groups],
) -> None:
    """Gives a block form to a computation of `(S@SERVER, {client}@CLIENTS)`, which may also take
    the clients' states.

    Args:
        computation: The computation that takes one client at a time.
        build: Builds the block form when it is first needed, or returns None if it can't. That
            form has the same results, to rounding. It takes clients as a `Block`. It takes states,
            and returns results at `CLIENTS`, with a row for each client of the block.
        group: Takes the clients' sizes, and then each list of `CLIENTS` arguments as it was passed.
            It returns the blocks, usually from `form_blocks`, or none if they would not be faster.
    """
    computation.block_form = BlockForm(functools.cache(build), group)


def form_blocks(
    sizes: Sequence[int],
    kinds: Iterable[Hashable],
    capacity: Callable[[int], int],
    least_mean: int = 3,
) -> Groups:
    """Groups clients of one kind and of similar size, largest first.

    `capacity` says how many clients fit in a block whose largest client has the given size. If
    blocks would have fewer than `least_mean` clients on average, they save no time and none forms.
    """
    by_kind, blocks = collections.defaultdict(list), []
    for position, kind in enumerate(kinds):
        by_kind[kind].append(position)
    for positions in by_kind.values():
        positions.sort(key=lambda position: -sizes[position])
        while positions:
            blocks.append(positions[: max(capacity(max(sizes[positions[0]], 1)), 1)])
            del positions[: len(blocks[-1])]
    return blocks if least_mean * len(blocks) <= len(sizes) else []


def run_in_blocks(
    computation: tff.Computation,
    argument: object,
    options: CallOptions,
    run: Callable[[tff.Computation, object, CallOptions], Any],
) -> Any:
    """Returns the result through the block form, or None if clients must run one at a time.

    That is decided before any client runs, because a sink may already have saved a client's state
    when another block fails.
    """
    if not (form := getattr(computation, "block_form", None)):
        return None
    parameter, result_type = computation.type_signature.parameter, computation.type_signature.result
    shared, cohort, *states = values.fields(argument, parameter)
    lists = cohort, *states
    if not all(isinstance(part, list | tuple) and len(part) == len(cohort) for part in lists):
        return None
    if any(map(callable, itertools.chain(*states))) or not (sizes := _sizes(cohort, options.store)):
        return None
    if not (groups := form.group(sizes, cohort, *states)) or not (block_form := form.build()):
        return None

    def loaders(join: Callable[..., Any], members: Sequence[Any], spec: tff.Type) -> list[Any]:
        blocks = ([members[position] for position in group] for group in groups)
        return [functools.partial(_load, join, block, spec.member) for block in blocks]

    def sink(block: int, stacked: Any) -> list[Any]:
        rows = zip(*tf.nest.flatten(stacked), strict=True)
        results = (tf.nest.pack_sequence_as(stacked, row) for row in rows)
        return [*map(options.sink, groups[block], results)]

    def report_missing(blocks: Iterable[int]) -> None:
        options.report_missing(position for block in blocks for position in groups[block])

    def by_client(blocks: list[list[Any] | None]) -> list[Any]:
        results: dict[int, Any] = {}
        for group, block in zip(groups, blocks, strict=True):
            results.update(zip(group, block or (), strict=False))
        return [*map(results.get, range(len(cohort)))]

    blocks = loaders(_join_clients, cohort, parameter[1])
    stacks = [loaders(_stack_states, members, parameter[2]) for members in states]
    in_blocks = dataclasses.replace(options, sink=sink, report_missing=report_missing)
    result = values.fields(run(block_form, (shared, blocks, *stacks), in_blocks), result_type)
    pairs = zip(result, result_type, strict=True)
    return values.contain(
        [by_client(part) if values.is_per_client(spec) else part for part, spec in pairs],
        result_type,
    )


def _sizes(cohort: Sequence[Any], store: object) -> list[int]:
    """Returns the clients' sizes, or [] unless all are known before the clients are loaded."""
    if all(isinstance(member, ClientHandle) for member in cohort):
        return [*map(store.size_of, cohort)] if isinstance(store, BlockStore) else []
    shapes = [isinstance(member, dict) and eager_shape(member.get("y")) for member in cohort]
    return [shape[0] for shape in shapes if shape] if all(shapes) else []


def _load(join: Callable[[list[Any]], Any], members: list[Any], spec: tff.Type) -> Any:
    try:
        return join(members)
    except (KeyError, ValueError):
        for member in members:  # alone, the client at fault gets a clearer message
            values.from_python(load(member), spec, set())
        raise


def _join_clients(members: list[Any]) -> Block:
    if not isinstance(members[0], ClientHandle):
        return Block.of(members)
    store: Any = current_store()
    block = store.load_block(members)
    if block.sizes.tolist() != [*map(store.size_of, members)]:
        raise ValueError("The clients don't hold as many rows as are listed for them.")
    return block


def _joined(column: list[Any]) -> Any:
    """Stacks scalars, or concatenates rows. TensorFlow joins its tensors without Python's lock, and
    leaves them on their device."""
    shapes = [*map(eager_shape, column)]
    if None in shapes or len(column) == 1:
        arrays = [*map(_array, column)]
        return np.concatenate(arrays) if arrays[0].ndim else np.array(arrays)
    try:
        return tf.concat(column, 0) if shapes[0] else tf.raw_ops.Pack(values=column)
    except tf.errors.InvalidArgumentError as error:
        raise ValueError("The clients' tensors differ in shape.") from error


def _stack_states(states: list[Any]) -> Any:
    loaded = map(load, states)
    return tree.map_structure(
        lambda *rows: np.stack([*map(_array, rows)]), *loaded, check_types=False
    )


def _shape(value: Any) -> tuple[int, ...]:
    return np.shape(value) if (shape := eager_shape(value)) is None else shape


def _array(value: Any) -> np.ndarray:
    return np.asarray(value) if eager_shape(value) is None else numpy_view(value)
