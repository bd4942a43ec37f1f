"""A Ray worker's task: one pass over a block of the cohort.

The worker builds the same graph of placed values as the driver, from the same computation. A
node's index in that graph therefore names it on both sides, and no closure has to be sent.
"""

import dataclasses
import functools
import pickle
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_algos.runtime.clients import ClientStore, client_work
from tff_algos.runtime.contexts import CallOptions
from tff_algos.runtime.engine import interpreter, passes, tensors, values
from tff_algos.runtime.engine.passes import MergeTree, Pass, Totals
from tff_algos.runtime.engine.placed import Placed, Single
from tff_algos.runtime.local import one_thread_for_each_op

Carried = dict[int, list[tensors.Value]]  # by position in the cohort


@dataclasses.dataclass(frozen=True)
class Block:
    computation: Callable[[], bytes]  # fetches the serialised computation, once for each worker
    reopen: bytes  # the pickled function that opens the store, or a pickled None
    arguments: list[object]  # from `arguments_for`
    positions: range
    missing: set[int]
    work: list[list[int]]  # the fields of the `Pass`, with indices in place of nodes


def arguments_for(positions: range, value: Any, spec: tff.Type) -> list[object]:
    """Returns an entry for each leaf of `spec`. Of placed values, only these clients' are kept."""
    if isinstance(spec, tff.StructType):
        pairs = zip(values.fields(value, spec), spec, strict=True)
        return [leaf for pair in pairs for leaf in arguments_for(positions, *pair)]
    if values.is_per_client(spec):
        return [{position: _picklable(value[position]) for position in positions}]
    return [None if isinstance(spec, tff.FederatedType) else _picklable(value)]


def _picklable(value: object) -> object:
    return list(value.as_numpy_iterator()) if isinstance(value, tf.data.Dataset) else value


def run_block(
    block: Block, broadcast: dict[int, tensors.Value], carried: Carried
) -> tuple[tuple[Totals, set[int]], Carried]:
    """Returns the block's totals and missing clients, and the values that a later pass needs."""
    nodes: list[Any] = _build_graph(block)
    for index, value in broadcast.items():
        nodes[index].value = value
    work = Pass(*([nodes[index] for index in field] for field in block.work))
    tree, store = MergeTree(len(block.positions), work.merge), _store(block.reopen)
    for index, position in enumerate(block.positions):
        with client_work(store):
            totals = work.run_client(position, carried, block.missing)
        tree.add(index, totals)
    return (tree.root, block.missing), carried


def _build_graph(block: Block) -> list[Placed]:
    function, signature = _compiled(block.computation)
    given = iter(block.arguments)

    def argument(spec: tff.Type) -> tensors.Value:
        value = next(given)
        if values.is_per_client(spec):
            return values.per_client(value, spec)
        if isinstance(spec, tff.FederatedType):
            return Single(lambda: None)  # what clients need of it comes in the broadcast
        return values.from_python(value, spec, set())

    result = function({})(tensors.build(signature.parameter, argument))
    gathered = values.gather(result, signature.result, CallOptions().sink)
    return passes.upstream(values.placed_in(gathered))


@functools.lru_cache(maxsize=32)
def _compiled(fetch: Callable[[], bytes]) -> tuple[interpreter.Expression, tff.FunctionType]:
    one_thread_for_each_op()
    computation = tff.framework.deserialize_computation(fetch())
    return interpreter.compile_tree(computation.to_building_block()), computation.type_signature


@functools.lru_cache(maxsize=2)
def _store(pickled: bytes) -> ClientStore | None:
    reopen = pickle.loads(pickled)
    return reopen and reopen()
