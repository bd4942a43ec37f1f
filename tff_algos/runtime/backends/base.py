"""The interface between the runtime and the place where clients run."""

import abc
import dataclasses
from typing import Any

import tensorflow_federated as tff

from tff_algos.runtime.contexts import CallOptions
from tff_algos.runtime.engine.passes import Pass, Totals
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
    @abc.abstractmethod
    def run_pass(self, call: Call, work: Pass) -> tuple[Totals, set[int]]:
        """Runs `work` for each client of a non-empty cohort, except those in `call.missing`.

        Each client's step and sink run inside `client_work`. Partial results are merged along the
        cohort's `MergeTree`, so every back end gives the same bits.

        Returns:
          The total of each of the pass's reductions, and the positions of the missing clients.
        """
