"""A Ray worker's task: one pass over a block of the cohort.

The worker builds the same graph of placed values as the driver, from the same computation. So a
node's place in that graph names it on both sides, and no closure has to travel.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import ray
import tensorflow as tf
import tensorflow_federated as tff

from tff_algos.runtime.contexts import keep
from tff_algos.runtime.engine import interpreter, passes, tensors, values
from tff_algos.runtime.engine.passes import MergeTree, Pass, Totals
from tff_algos.runtime.engine.placed import Placed, Single
from tff_algos.runtime.local import one_thread_for_each_op

Carried = dict[int, dict[int, Any]]  # by position in the cohort, and then by node


@dataclasses.dataclass(frozen=True)
class Task:
    computation: Any  # a reference to its bytes, which a worker fetches only once
    arguments: list[Any]  # from `arguments_for`
    positions: range
    numbered: "NumberedPass"


class NumberedPass(NamedTuple):
    steps: list[int]
    reductions: list[int]
    to_carry: list[int]

    @classmethod
    def of(cls, work: Pass, numbers: dict[Placed, int]) -> "NumberedPass":
        parts: Any = work.steps, work.reductions, work.to_carry
        return cls(*([numbers[node] for node in part] for part in parts))

    def among(self, nodes: list[Any]) -> Pass:
        steps, reductions, to_carry = ([nodes[number] for number in part] for part in self)
        return Pass(steps, reductions, set(to_carry))


def arguments_for(positions: range, value: Any, spec: tff.Type) -> list[Any]:
    """An entry for each leaf of `spec`. Of placed values only this block's clients travel."""
    if isinstance(spec, tff.StructType):
        pairs = zip(values.fields(value, spec), spec, strict=True)
        return [leaf for pair in pairs for leaf in arguments_for(positions, *pair)]
    if values.is_per_client(spec):
        return [{position: _portable(value[position]) for position in positions}]
    return [None if isinstance(spec, tff.FederatedType) else _portable(value)]


def _portable(value: Any) -> Any:
    return list(value.as_numpy_iterator()) if isinstance(value, tf.data.Dataset) else value


def run_block(task: Task, broadcast: dict[int, Any], carried: Carried) -> tuple[Totals, Carried]:
    """The block's partial results, and what its clients carry to a later pass."""
    nodes: list[Any] = _build_graph(task)
    for number, value in broadcast.items():
        nodes[number].value = value
    work, first = task.numbered.among(nodes), task.positions[0]
    tree, onward = MergeTree(len(task.positions), work.merge), {}
    for position in task.positions:
        own = {nodes[number]: value for number, value in carried.get(position, {}).items()}
        totals, kept = work.visit(position, own)
        onward[position] = {number: kept[nodes[number]] for number in task.numbered.to_carry}
        tree.add(position - first, totals)
    return tree.root, onward


def _build_graph(task: Task) -> list[Placed]:
    function, signature = _compiled(task.computation)
    given = iter(task.arguments)

    def argument(spec: tff.Type) -> Any:
        value = next(given)
        if values.is_per_client(spec):
            return values.per_client(value, spec)
        if isinstance(spec, tff.FederatedType):
            return Single(lambda: None)  # what clients need of it comes in the broadcast
        return values.from_python(value, spec, set())

    result = function({})(tensors.build(signature.parameter, argument))
    return passes.upstream(values.placed_in(values.request(result, signature.result, keep)))


@functools.lru_cache(maxsize=32)
def _compiled(reference: Any) -> tuple[interpreter.Expression, tff.FunctionType]:
    one_thread_for_each_op()
    computation = tff.framework.deserialize_computation(ray.get(reference))
    return interpreter.compile_tree(computation.to_building_block()), computation.type_signature
