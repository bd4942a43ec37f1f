"""The interface between the runtime and where clients run, and its implementation on threads."""

import abc
import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_algos.runtime.contexts import CallOptions, client_work
from tff_algos.runtime.engine.passes import MergeTree, Pass, Totals
from tff_algos.runtime.engine.placed import Placed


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

    def __init__(self, count: int) -> None:
        self.count = count
        self.devices: Sequence[str] = ()  # if any, they are assigned to the threads in turn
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
