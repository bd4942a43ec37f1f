"""Splits a graph of placed values into passes over the cohort, and merges their results."""

import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tff_algos.runtime.contexts import ClientUnavailable
from tff_algos.runtime.engine.placed import (
    Gathering,
    PerClient,
    Placed,
    Position,
    Reduction,
    Single,
)
from tff_algos.runtime.engine.tensors import Value

Totals = list[Value]  # one for each of a pass's reductions, or None if no client added to it


class Pass(NamedTuple):
    """What each client computes in one pass over the cohort."""

    steps: list[Placed]  # the client's values, inputs first
    reductions: list[Reduction]
    carried_in: list[Placed]  # client values from earlier passes
    carried_out: list[Placed]  # client values that a later pass needs

    def run_client(
        self, position: int, carried: dict[int, list[Value]], missing: set[int]
    ) -> Totals:
        """Returns one client's term of each reduction, and updates its entry in `carried`.

        A client that is unavailable is added to `missing`, and contributes nothing.
        """
        if position not in missing:
            known = dict(zip(self.carried_in, carried.pop(position, ()), strict=True))
            try:
                for step in self.steps:
                    inputs = [_value(source, known) for source in step.inputs]
                    known[step] = position if isinstance(step, Position) else step.compute(*inputs)
            except ClientUnavailable:
                missing.add(position)
            else:
                if self.carried_out:
                    carried[position] = [known[node] for node in self.carried_out]
                return [node.compute(_value(node.inputs[0], known)) for node in self.reductions]
        return self.nothing()

    def nothing(self) -> Totals:
        """Returns the terms of a client that is missing."""
        return [[None] if isinstance(node, Gathering) else None for node in self.reductions]

    def deliver(self, totals: Totals, first: int) -> Totals:
        """Passes the gathered results of the clients from position `first` on through the sink."""
        return [
            [
                value if value is None else node.deliver(position, value)
                for position, value in enumerate(total, first)
            ]
            if isinstance(node, Gathering)
            else total
            for node, total in zip(self.reductions, totals, strict=True)
        ]

    def merge(self, left: Totals, right: Totals) -> Totals:
        return [
            b if a is None else a if b is None else node.merge(a, b)
            for node, a, b in zip(self.reductions, left, right, strict=True)
        ]


def compute(nodes: list[Placed], run_pass: Callable[[Pass], Totals]) -> None:
    """Sets `value` on each `Single` node, in as few passes over the cohort as possible."""
    by_depth = split_into_passes(nodes)
    for depth in range(len(by_depth) + 1):
        if work := by_depth.get(depth):
            for reduction, total in zip(work.reductions, run_pass(work), strict=True):
                reduction.value = reduction.empty() if total is None else total
        for node in nodes:
            if node.depth == depth and isinstance(node, Single) and not isinstance(node, Reduction):
                node.value = node.compute(*(_value(source, {}) for source in node.inputs))


def split_into_passes(nodes: list[Placed]) -> dict[int, Pass]:
    """Returns the pass that computes the reductions of each depth, from 1 up."""
    done: set[Placed] = set()
    carried: list[Placed] = []
    by_depth = {}
    for depth in range(1, max((node.depth for node in nodes), default=0) + 1):
        reductions = [n for n in nodes if isinstance(n, Reduction) and n.depth == depth]
        steps = _client_steps(reductions, done)
        # Loading a client again is cheaper than holding the cohort for a later pass.
        done.update(step for step in steps if not _is_argument(step))
        later = [n for n in nodes if isinstance(n, Reduction) and n.depth > depth]
        needed = {source for n in later + _client_steps(later, done) for source in n.inputs}
        # In the graph's order, because a site or a Ray worker builds it anew for each pass.
        carried_out = [node for node in nodes if node in needed and node in done]
        by_depth[depth], carried = Pass(steps, reductions, carried, carried_out), carried_out
    return by_depth


class MergeTree:
    """Merges leaves along a fixed binary tree over their positions, as they arrive.

    Floating-point sums then don't depend on which worker finished first, and only about
    log2(size) partial results for each worker exist at once. A block of 2^k leaves that starts at a
    multiple of 2^k is a subtree, so it can be merged elsewhere.
    """

    def __init__(self, size: int, merge: Callable[[Totals, Totals], Totals]) -> None:
        self.root: Totals = []
        self._size = size
        self._merge = merge
        self._waiting: dict[tuple[int, int], Totals] = {}
        self._lock = threading.Lock()

    def add(self, index: int, value: Totals) -> None:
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


def upstream(
    start: Iterable[Placed], wanted: Callable[[Placed], bool] = lambda _: True
) -> list[Placed]:
    """Returns the nodes that `start` depends on, inputs first. It stops at unwanted nodes."""
    reached: set[Placed] = set()
    frontier = list(start)
    while frontier:
        node = frontier.pop()
        if node not in reached and wanted(node):
            reached.add(node)
            frontier += node.inputs
    return sorted(reached, key=lambda node: node.order)


def _value(node: Placed, known: dict[Placed, Value]) -> Value:
    return node.value if isinstance(node, Single) else known[node]


def _is_argument(node: Placed) -> bool:
    return isinstance(node, Position) or (
        len(node.inputs) == 1 and isinstance(node.inputs[0], Position)
    )


def _client_steps(reductions: list[Reduction], done: set[Placed]) -> list[Placed]:
    sources = [node.inputs[0] for node in reductions]
    return upstream(sources, lambda node: isinstance(node, PerClient) and node not in done)
