"""A Ray worker's task: one pass over a part of the cohort."""

import dataclasses
import functools
import pickle
from collections.abc import Callable
from typing import Any

import tensorflow_federated as tff

from tff_algos.runtime.backend import Threads
from tff_algos.runtime.backends.remote_graph import build_graph
from tff_algos.runtime.contexts import ClientStore, client_work
from tff_algos.runtime.engine import interpreter, tensors
from tff_algos.runtime.engine.passes import MergeTree, Pass, Totals

Carried = dict[int, list[tensors.Value]]  # by position in the cohort
_threads = functools.cache(Threads)


@dataclasses.dataclass(frozen=True)
class Task:
    computation: Callable[[], bytes]  # fetches the serialised computation, once for each worker
    reopen: bytes  # the pickled function that opens the store, or a pickled None
    arguments: list[object]  # from `arguments_for`
    positions: range
    missing: set[int]
    work: list[list[int]]  # the fields of the `Pass`, with indices in place of nodes
    cores: int


def run_task(
    task: Task, broadcast: dict[int, tensors.Value], carried: Carried
) -> tuple[tuple[Totals, set[int]], Carried]:
    """Returns the task's totals and missing clients, and the values that a later pass needs."""
    nodes: list[Any] = build_graph(*_compiled(task.computation), task.arguments)
    for index, value in broadcast.items():
        nodes[index].value = value
    work = Pass(*([nodes[index] for index in field] for field in task.work))
    tree, store = MergeTree(len(task.positions), work.merge), _store(task.reopen)

    def run_client(index: int) -> None:
        with client_work(store):
            totals = work.run_client(task.positions[index], carried, task.missing)
        tree.add(index, totals)

    _threads(task.cores).for_each(len(task.positions), run_client)
    return (tree.root, task.missing), carried


@functools.lru_cache(maxsize=32)
def _compiled(fetch: Callable[[], bytes]) -> tuple[interpreter.Expression, tff.FunctionType]:
    computation = tff.framework.deserialize_computation(fetch())
    return interpreter.compile_tree(computation.to_building_block()), computation.type_signature


@functools.lru_cache(maxsize=2)
def _store(pickled: bytes) -> ClientStore | None:
    reopen = pickle.loads(pickled)
    return reopen and reopen()
