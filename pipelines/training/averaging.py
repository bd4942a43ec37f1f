"""`--average_weights`: the run's model is a running mean of the rounds' models."""

from typing import Any, NamedTuple

import numpy as np
import tree

from pipelines.runs.checkpoint import Snapshot
from pipelines.runs.run import Run
from tff_algos.core.types import ServerState

_RECENCY = 4  # round r counts about as r³ in the mean, so no length has to be set in advance


class Averaged(NamedTuple):
    """What a run stores in place of the server's state. The rounds go on from `latest`."""

    model: Any  # the polynomial-decay average (Shamir and Zhang 2013)
    latest: ServerState

    @classmethod
    def of(cls, state: ServerState) -> "Averaged":
        return cls(state.model, state)

    def followed_by(self, state: ServerState) -> "Averaged":
        """Adds the model of the next round to the mean."""
        share = _RECENCY / (int(state.round) + _RECENCY - 1)

        def moved(path: tuple[Any, ...], mean: Any, new: Any) -> Any:
            if "frozen" in path:
                return new
            return mean + np.asarray(share * (new - mean), mean.dtype)

        return Averaged(tree.map_structure_with_path(moved, self.model, state.model), state)


RunState = ServerState | Averaged


def latest(state: RunState) -> ServerState:
    return state.latest if isinstance(state, Averaged) else state


def latest_snapshot(run: Run, spec: Any) -> Snapshot:
    """Returns what the kept round of a run would have given without the averaging."""
    checkpoint = run.kept_checkpoint()
    model = run.load(checkpoint.state_file, {"latest": {"model": spec.model}})["latest"]["model"]
    parameters, states = run.snapshot(checkpoint, spec)
    return Snapshot(parameters._replace(model=model), states)
