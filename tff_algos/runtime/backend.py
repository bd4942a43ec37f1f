"""The interface to where clients run, its form on threads, and what remote back ends share."""

import abc
import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent import futures
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_algos.runtime.contexts import CallOptions, client_work
from tff_algos.runtime.engine import interpreter, passes, tensors, values
from tff_algos.runtime.engine.passes import MergeTree, Pass, Totals
from tff_algos.runtime.engine.placed import Placed, Single


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of a federated computation, which takes one or more passes over its cohort."""

    computation: tff.Computation
    argument: object  # as the caller gave it, with handles unresolved
    options: CallOptions
    nodes: list[Placed]  # the graph of placed values, inputs first
    cohort_size: int
    missing: set[int] = dataclasses.field(default_factory=set)  # positions lost in earlier passes
    carried: dict[Any, Any] = dataclasses.field(default_factory=dict)  # for the back end's own use

    def values_of(self, wanted: Collection[Placed]) -> dict[int, Any]:
        """Returns those of the `wanted` values that are the same for all clients, by index."""
        return {
            index: node.value
            for index, node in enumerate(self.nodes)
            if node in wanted and isinstance(node, Single)
        }


class Backend(abc.ABC):
    """A place where clients run."""

    @abc.abstractmethod
    def run_pass(self, call: Call, work: Pass) -> tuple[Totals, set[int]]:
        """Runs `work` for each client of a non-empty cohort, except those in `call.missing`.

        Each client's step and sink run inside `client_work`. Partial results are merged along the
        cohort's `MergeTree`, so every back end gives the same bits.

        Returns:
          The total of each of the pass's reductions, and the positions of the missing clients.
        """


class Threads(Backend):
    """Runs one client at a time on each of `count` threads."""

    def __init__(self, count: int, devices: Sequence[str] = ()) -> None:
        self.count = count
        self.devices = devices  # if any, they are assigned to the threads in turn
        self._pool = futures.ThreadPoolExecutor(count, thread_name_prefix="fedweave-client")

    def close(self) -> None:
        self._pool.shutdown()

    def run_pass(self, call: Call, work: Pass) -> tuple[Totals, set[int]]:
        tree, missing = MergeTree(call.cohort_size, work.merge), set(call.missing)

        def run_client(position: int) -> None:
            with client_work(call.options.store):
                totals = work.deliver(work.run_client(position, call.carried, missing), position)
            tree.add(position, totals)

        self.for_each(call.cohort_size, run_client)
        return tree.root, missing

    def for_each(self, size: int, task: Callable[[int], None]) -> None:
        """Calls `task` on each of `range(size)`, in parallel. The first error stops the rest."""
        indices, stop = itertools.count(), threading.Event()

        def take_tasks(thread: int) -> None:
            device = self.devices[thread % len(self.devices)] if self.devices else None
            with tf.device(device) if device else contextlib.nullcontext():
                while not stop.is_set() and (index := next(indices)) < size:
                    task(index)

        running = [self._pool.submit(take_tasks, n) for n in range(min(self.count, size))]
        try:
            futures.wait(running, return_when=futures.FIRST_EXCEPTION)
        finally:
            stop.set()
        for thread in running:
            thread.result()


def arguments_for(positions: Sequence[int], value: tensors.Value, spec: tff.Type) -> list[object]:
    """Returns an entry for each leaf of `spec`. Of placed values, only these clients' are kept."""
    if isinstance(spec, tff.StructType):
        pairs = zip(values.fields(value, spec), spec, strict=True)
        return [leaf for pair in pairs for leaf in arguments_for(positions, *pair)]
    if values.is_per_client(spec):
        return [{position: _picklable(value[position]) for position in positions}]
    return [None if isinstance(spec, tff.FederatedType) else _picklable(value)]


def _picklable(value: object) -> object:
    return list(value.as_numpy_iterator()) if isinstance(value, tf.data.Dataset) else value


def build_graph(
    function: interpreter.Expression, signature: tff.FunctionType, arguments: Iterable[object]
) -> list[Placed]:
    """Builds the nodes of a call in another process, from what `arguments_for` gave.

    A node's index then names it on both sides, and no closure has to be sent.
    """
    remaining = iter(arguments)

    def argument(spec: tff.Type) -> tensors.Value:
        value = next(remaining)
        if values.is_per_client(spec):
            return values.per_client(value, spec)
        if isinstance(spec, tff.FederatedType):
            return Single(lambda: None)  # what clients need of it comes in the broadcast
        return values.from_python(value, spec, set())

    result = function({})(tensors.build(signature.parameter, argument))
    gathered = values.gather(result, signature.result, CallOptions().sink)
    return passes.upstream(values.placed_in(gathered))
