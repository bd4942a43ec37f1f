"""Placed values as a lazy dataflow graph.

Evaluating a federated computation only builds this graph. Every use of a client's value is then
known before it is computed, so it can be freed as soon as the client is done.
"""

import itertools
from collections.abc import Callable
from typing import Any

_creation_order = itertools.count()


class Placed:
    def __init__(self, compute: Callable[..., Any], *inputs: "Placed") -> None:
        self.compute = compute
        self.inputs = inputs
        self.order = next(_creation_order)  # inputs come first, so this sorts topologically
        # How many passes over the cohort must end before this value can be computed.
        self.depth: int = max((source.depth for source in inputs), default=0)


class Single(Placed):
    """One value, `compute(*inputs)`: at the server, or the same at every client."""

    value: Any = None


class PerClient(Placed):
    """A value for each client, `compute(*inputs)`."""


class Position(PerClient):
    """Each client's position in the cohort."""

    def __init__(self) -> None:
        super().__init__(int)


class Reduction(Single):
    """`compute` of a client value, `merge`d over the cohort, or `empty()` if it has no client."""

    def __init__(
        self,
        compute: Callable[[Any], Any],
        source: Placed,
        *,
        merge: Callable[[Any, Any], Any],
        empty: Callable[[], Any],
    ) -> None:
        super().__init__(compute, source)
        self.merge = merge
        self.empty = empty
        self.depth += 1


class Gathering(Reduction):
    """The list of `deliver(position, value)` over the cohort."""

    def __init__(self, source: Placed, deliver: Callable[[int, Any], Any]) -> None:
        super().__init__(lambda value: [value], source, merge=list.__add__, empty=list)
        self.deliver = deliver
