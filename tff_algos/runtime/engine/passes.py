"""A pass over the cohort, and the order in which a graph of placed values needs its passes."""

import dataclasses
import threading
from collections.abc import Callable, Iterable
from typing import Any

from tff_algos.runtime.engine.placed import (
    Gathering,
    PerClient,
    Placed,
    Position,
    Reduction,
    Single,
)

ClientValues = dict[Placed, Any]
Totals = list[Any]  # a value for each of a pass's reductions


@dataclasses.dataclass(frozen=True)
class Pass:
    steps: list[Placed]  # each client's, inputs first
    reductions: list[Reduction]
    to_carry: set[Placed]  # the client values that a later pass needs

    def visit(self, position: int, own: ClientValues) -> tuple[Totals, ClientValues]:
        """One client's part of each reduction, and what it carries on. `own` is what it carried."""
        for step in self.steps:
            inputs = [_value(source, own) for source in step.inputs]
            own[step] = position if isinstance(step, Position) else step.compute(*inputs)
        totals = [node.compute(_value(node.inputs[0], own)) for node in self.reductions]
        return totals, {node: own[node] for node in self.to_carry}

    def delivered(self, totals: Totals, first: int) -> Totals:
        """Hands over the gathered results of the clients from position `first` on."""
        return [
            [node.deliver(at, one) for at, one in enumerate(total, first)]
            if isinstance(node, Gathering)
            else total
            for node, total in zip(self.reductions, totals, strict=True)
        ]

    def merge(self, left: Totals, right: Totals) -> Totals:
        return [node.merge(a, b) for node, a, b in zip(self.reductions, left, right, strict=True)]


def compute(nodes: list[Placed], run: Callable[[Pass], Totals | None]) -> None:
    """Sets `value` on each `Single`, in as few passes as they allow. `run` gives None for a
    cohort without clients."""
    done: set[Placed] = set()
    for depth in range(max((node.depth for node in nodes), default=0) + 1):
        due = [node for node in nodes if node.depth == depth]
        if reductions := [node for node in due if isinstance(node, Reduction)]:
            steps = _client_steps(reductions, done)
            # Loading a client again is cheaper than holding the cohort for a later pass.
            done.update(step for step in steps if not _is_argument(step))
            later = [n for n in nodes if isinstance(n, Reduction) and n.depth > depth]
            needed = {source for n in later + _client_steps(later, done) for source in n.inputs}
            totals = run(Pass(steps, reductions, needed & done))
            for index, reduction in enumerate(reductions):
                reduction.value = reduction.empty() if totals is None else totals[index]
        for node in due:
            if isinstance(node, Single) and not isinstance(node, Reduction):
                node.value = node.compute(*(_value(source, {}) for source in node.inputs))


class MergeTree:
    """Merges leaves along a fixed binary tree over their positions, as they arrive.

    Floating-point sums then don't depend on which worker finished first, and only about
    log2(size) partial results a worker are alive at once. A block of 2^k leaves that starts at a
    multiple of 2^k is a subtree, so it can be merged elsewhere.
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


def upstream(
    start: Iterable[Placed], wanted: Callable[[Placed], bool] = lambda _: True
) -> list[Placed]:
    """The `wanted` nodes that `start` depends on through wanted nodes, inputs first."""
    found: set[Placed] = set()
    frontier = list(start)
    while frontier:
        node = frontier.pop()
        if node not in found and wanted(node):
            found.add(node)
            frontier += node.inputs
    return sorted(found, key=lambda node: node.order)


def _value(node: Placed, own: ClientValues) -> Any:
    return node.value if isinstance(node, Single) else own[node]


def _is_argument(node: Placed) -> bool:
    return isinstance(node, Position) or (
        len(node.inputs) == 1 and isinstance(node.inputs[0], Position)
    )


def _client_steps(reductions: list[Reduction], done: set[Placed]) -> list[Placed]:
    sources = [node.inputs[0] for node in reductions]
    return upstream(sources, lambda node: isinstance(node, PerClient) and node not in done)
