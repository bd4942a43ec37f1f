"""Represents placed values as a lazy dataflow graph.

Evaluating a federated computation only builds this graph. Every use of a client's value is then
known before it is computed, so it can be freed as soon as the client is done.
"""

import itertools
from collections.abc import Callable

import tensorflow_federated as tff

from tff_algos.runtime.engine.declarations import Declaration
from tff_algos.runtime.engine.tensors import Value

_creation_order = itertools.count()


class Placed:
    def __init__(self, compute: Callable[..., Value], *inputs: "Placed") -> None:
        self.compute = compute
        self.inputs = inputs
        self.order = next(_creation_order)  # inputs come first, so this sorts topologically
        # How many passes over the cohort must end before this value can be computed.
        self.depth: int = max((source.depth for source in inputs), default=0)


class Single(Placed):
    """One value, `compute(*inputs)`, that is at the server or is the same at every client."""

    value: Value = None


class PerClient(Placed):
    """A value for each client, `compute(*inputs)`."""


class Position(PerClient):
    """Each client's position in the cohort."""

    def __init__(self) -> None:
        super().__init__(int)


class Declared(PerClient):
    """A value that `declarations.declare` has marked as an upload. `spec` is its type."""

    def __init__(
        self,
        compute: Callable[[Value], Value],
        source: Placed,
        declaration: Declaration,
        spec: tff.Type,
    ) -> None:
        super().__init__(compute, source)
        self.declaration, self.spec = declaration, spec


class Selection(PerClient):
    """The parts of a server value that a client asks for. Its first input is that client's keys."""


class Reduction(Single):
    """Merges `compute(value)` over the cohort. Its value is `empty()` if no client took part.

    `spec` is the type of one client's value, and `secure` marks a sum that must hide each of them.
    """

    def __init__(
        self,
        compute: Callable[[Value], Value],
        source: Placed,
        *,
        spec: tff.Type,
        secure: bool = False,
        merge: Callable[[Value, Value], Value],
        empty: Callable[[], Value],
    ) -> None:
        super().__init__(compute, source)
        self.spec, self.secure = spec, secure
        self.merge = merge
        self.empty = empty
        self.depth += 1


class Gathering(Reduction):
    """Collects `deliver(position, value)` of each client in a list."""

    def __init__(
        self, source: Placed, spec: tff.Type, deliver: Callable[[int, Value], Value]
    ) -> None:
        super().__init__(lambda value: [value], source, spec=spec, merge=list.__add__, empty=list)
        self.deliver = deliver
