"""Runs passes over the cohort on threads, a client at a time on each."""

import contextlib
import itertools
import threading
from collections.abc import Sequence
from concurrent import futures

import tensorflow as tf

from tff_algos.runtime.engine.passes import ClientValues, MergeTree, Pass, Totals


class Threads:
    def __init__(self, count: int) -> None:
        self.count = count
        self.devices: Sequence[str] = ()  # if any, they are dealt to the threads in turn
        self._pool = futures.ThreadPoolExecutor(count, thread_name_prefix="fedweave-client")

    def close(self) -> None:
        self._pool.shutdown()

    def run(self, work: Pass, cohort_size: int, carried: dict[int, ClientValues]) -> Totals | None:
        tree, positions = MergeTree(cohort_size, work.merge), itertools.count()
        stop = threading.Event()

        def visit(position: int) -> Totals:
            totals, kept = work.visit(position, carried.pop(position, {}))
            if kept:
                carried[position] = kept
            return work.delivered(totals, position)

        def take_clients(thread: int) -> None:
            own = self.devices[thread % len(self.devices)] if self.devices else None
            with tf.device(own) if own else contextlib.nullcontext():
                while not stop.is_set() and (position := next(positions)) < cohort_size:
                    tree.add(position, visit(position))

        running = [self._pool.submit(take_clients, n) for n in range(min(self.count, cohort_size))]
        try:
            futures.wait(running, return_when=futures.FIRST_EXCEPTION)
        finally:
            stop.set()
        for thread in running:
            thread.result()
        return tree.root
