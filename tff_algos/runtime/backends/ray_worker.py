"""A Ray worker's task: one pass over a block of the cohort."""

import dataclasses
import functools
import pickle
from collections.abc import Callable
from typing import Any

import tensorflow_federated as tff

from tff_algos.runtime.backends.remote_graph import build_graph
from tff_algos.runtime.clients import ClientStore, client_work
from tff_algos.runtime.engine import interpreter, tensors
from tff_algos.runtime.engine.passes import MergeTree, Pass, Totals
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


def run_block(
    block: Block, broadcast: dict[int, tensors.Value], carried: Carried
) -> tuple[tuple[Totals, set[int]], Carried]:
    """Returns the block's totals and missing clients, and the values that a later pass needs."""
    nodes: list[Any] = build_graph(*_compiled(block.computation), block.arguments)
    for index, value in broadcast.items():
        nodes[index].value = value
    work = Pass(*([nodes[index] for index in field] for field in block.work))
    tree, store = MergeTree(len(block.positions), work.merge), _store(block.reopen)
    for index, position in enumerate(block.positions):
        with client_work(store):
            totals = work.run_client(position, carried, block.missing)
        tree.add(index, totals)
    return (tree.root, block.missing), carried


@functools.lru_cache(maxsize=32)
def _compiled(fetch: Callable[[], bytes]) -> tuple[interpreter.Expression, tff.FunctionType]:
    one_thread_for_each_op()
    computation = tff.framework.deserialize_computation(fetch())
    return interpreter.compile_tree(computation.to_building_block()), computation.type_signature


@functools.lru_cache(maxsize=2)
def _store(pickled: bytes) -> ClientStore | None:
    reopen = pickle.loads(pickled)
    return reopen and reopen()
