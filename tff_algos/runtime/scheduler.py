"""Computes a graph of placed values in as few passes over the cohort as it allows."""

import itertools
import threading
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any

from tff_algos.runtime.placed import PerClient, Placed, Position, Reduction, Single

ClientValues = dict[Placed, Any]


class Scheduler:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._pool = futures.ThreadPoolExecutor(workers, thread_name_prefix="fedweave-client")

    def close(self) -> None:
        self._pool.shutdown()

    def run(self, results: Iterable[Placed], cohort_size: int) -> None:
        """Sets `value` on each of `results`."""
        nodes = _upstream(results, lambda _: True)
        carried: dict[int, ClientValues] = {}
        done: set[Placed] = set()
        for depth in range(max((node.depth for node in nodes), default=0) + 1):
            due = [node for node in nodes if node.depth == depth]
            if reductions := [node for node in due if isinstance(node, Reduction)]:
                steps = _client_steps(reductions, done)
                # Loading a client again is cheaper than holding the cohort for a later pass.
                done.update(step for step in steps if not _is_argument(step))
                later = [n for n in nodes if isinstance(n, Reduction) and n.depth > depth]
                needed = {source for n in later + _client_steps(later, done) for source in n.inputs}
                self._pass(steps, reductions, carried, needed & done, cohort_size)
            for node in due:
                if isinstance(node, Single) and not isinstance(node, Reduction):
                    node.value = node.compute(*(_value(source, {}) for source in node.inputs))

    def _pass(
        self,
        steps: list[Placed],
        reductions: list[Reduction],
        carried: dict[int, ClientValues],
        to_carry: set[Placed],
        cohort_size: int,
    ) -> None:
        def merge(left: list[Any], right: list[Any]) -> list[Any]:
            return [node.merge(a, b) for node, a, b in zip(reductions, left, right, strict=True)]

        def leaves(position: int) -> list[Any]:
            own = carried.pop(position, {})
            for step in steps:
                inputs = [_value(source, own) for source in step.inputs]
                own[step] = position if isinstance(step, Position) else step.compute(*inputs)
            if to_carry:
                carried[position] = {node: own[node] for node in to_carry}
            return [node.compute(_value(node.inputs[0], own)) for node in reductions]

        tree = _MergeTree(cohort_size, merge)
        self._for_each(cohort_size, lambda position: tree.add(position, leaves(position)))
        for index, node in enumerate(reductions):
            node.value = tree.root[index] if cohort_size else node.empty()

    def _for_each(self, count: int, task: Callable[[int], None]) -> None:
        positions = itertools.count()
        stop = threading.Event()

        def work() -> None:
            while not stop.is_set() and (position := next(positions)) < count:
                task(position)

        running = [self._pool.submit(work) for _ in range(min(self._workers, count))]
        try:
            futures.wait(running, return_when=futures.FIRST_EXCEPTION)
        finally:
            stop.set()
        for worker in running:
            worker.result()


class _MergeTree:
    """Merges leaves along a fixed binary tree over their positions, as they arrive.

    Floating-point sums then don't depend on which worker finished first, and only about
    log2(size) partial results a worker are alive at once.
    """

    def __init__(self, size: int, merge: Callable[[Any, Any], Any]) -> None:
        self.root: Any = None
        self._size = size
        self._merge = merge
        self._waiting: dict[tuple[int, int], Any] = {}
        self._lock = threading.Lock()

    def add(self, index: int, value: Any) -> None:
        width = self._size
        while width > 1:
            if index ^ 1 < width:
                with self._lock:
                    sibling = self._waiting.pop((width, index ^ 1), None)
                    if sibling is None:
                        self._waiting[width, index] = value
                        return
                value = self._merge(sibling, value) if index % 2 else self._merge(value, sibling)
            index, width = index // 2, (width + 1) // 2
        self.root = value


def _value(node: Placed, own: ClientValues) -> Any:
    return node.value if isinstance(node, Single) else own[node]


def _is_argument(node: Placed) -> bool:
    return isinstance(node, Position) or (
        len(node.inputs) == 1 and isinstance(node.inputs[0], Position)
    )


def _client_steps(reductions: list[Reduction], done: set[Placed]) -> list[Placed]:
    sources = [node.inputs[0] for node in reductions]
    return _upstream(sources, lambda node: isinstance(node, PerClient) and node not in done)


def _upstream(start: Iterable[Placed], wanted: Callable[[Placed], bool]) -> list[Placed]:
    """The `wanted` nodes that `start` depends on through wanted nodes, inputs first."""
    found: set[Placed] = set()
    frontier = list(start)
    while frontier:
        node = frontier.pop()
        if node not in found and wanted(node):
            found.add(node)
            frontier += node.inputs
    return sorted(found, key=lambda node: node.order)
