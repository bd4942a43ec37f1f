"""Runs passes over the cohort on threads, one client at a time on each."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent import futures

import tensorflow as tf

from tff_algos.runtime.backends.base import Backend, Call
from tff_algos.runtime.clients import client_work
from tff_algos.runtime.engine.passes import MergeTree, Pass, Totals


class Threads(Backend):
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
