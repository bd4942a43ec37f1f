"""How DDOME's server applies the mean updates of the gate and of the experts that clients held."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_models.core.network import Network
from keras_models.core.structures import Tensors, Update, Weights, take
from keras_models.predictors.routed import RoutedExperts
from tff_algos.aggregators.top_k import ExpertUpdates
from tff_algos.client.loop import Optimizer
from tff_algos.core.types import Metrics, ServerState
from tff_algos.methods.ddome.client import shared_part
from tff_algos.rounds.process import apply_update

Stack = tuple[Any, Update]  # the optimizer's state and the weights, both with a row for each key
_DEMAND_MEMORY = 0.9


@dataclasses.dataclass(frozen=True)
class Server:
    """Each expert has its own optimizer state, so an expert that nobody held does not change."""

    predictor: RoutedExperts
    optimizer: Optimizer

    def initial_state(self, tracks_demand: bool) -> dict[str, Any]:
        """Returns the first `state.optimizer`."""
        bank, count = self.predictor.bank, self.predictor.experts
        shared = shared_part(self.predictor.router.client_spec, bank.trunk_spec)
        return {
            "demand": tf.fill([count], 1 / count) if tracks_demand else (),
            "experts": bank.joined([*map(self.initial_moments, bank.row_specs, bank.counts)]),
            "gate": self.optimizer.initialize(shared.trainable),
        }

    def initial_moments(self, row_spec: Update, count: int) -> Any:
        """Returns the optimizer's first state for a stack of `count` rows."""
        moments = self.optimizer.initialize(row_spec.trainable)
        return tf.nest.map_structure(lambda row: tf.repeat([row], count, axis=0), moments)

    def step_gate(self, state: ServerState, mean: Update, load: tf.Tensor) -> ServerState:
        """Updates the gate and the trunk, and any running mean of the experts' `load`."""
        (gate, _, trunk), demand = state.model, state.optimizer["demand"]
        moments, gate, trunk = self.step_shared(state.optimizer["gate"], gate, trunk, mean)
        if tf.is_tensor(demand):
            moved = demand + (1 - _DEMAND_MEMORY) * (_shares(load) - demand)
            demand = tf.where(tf.reduce_sum(load) > 0, moved, demand)
        return state._replace(
            model=state.model._replace(gate=gate, trunk=trunk),
            optimizer={**state.optimizer, "gate": moments, "demand": demand},
        )

    def step_shared(
        self, moments: Any, gate: Tensors, trunk: Weights, mean: Update
    ) -> tuple[Any, Tensors, Weights]:
        """Returns the optimizer's state, the gate and the trunk after one step."""
        moments, new = apply_update(self.optimizer, moments, shared_part(gate, trunk), mean)
        trainable = self.predictor.network.constrain(new.trainable[len(gate) :])
        return moments, new.trainable[: len(gate)], Weights(trainable, new.statistics, ())

    def step_experts(self, state: ServerState, means: ExpertUpdates) -> ServerState:
        """Updates the experts that have a mean update, and leaves the others as they are."""
        experts = state.model.experts
        stack = state.optimizer["experts"], Update(*experts[:2])
        constrain = self.constraint(self.predictor.network)
        moments, new = with_rows(stack, self.step_rows(stack, means, constrain))
        return with_experts(state, Weights(*new, experts.frozen), moments)

    def step_rows(
        self, stack: Stack, means: ExpertUpdates, constrain: Callable[[Tensors], Tensors] = tuple
    ) -> ExpertUpdates:
        """Takes a step for each row that has a mean update, and returns only those rows."""

        def step(row: Any) -> Stack:
            moments, new = apply_update(self.optimizer, *row)
            return moments, new._replace(trainable=constrain(new.trainable))

        spec = tf.nest.map_structure(lambda rows: tf.TensorSpec(rows.shape[1:], rows.dtype), stack)
        rows = *take(stack, means.keys), means.values
        return ExpertUpdates(means.keys, tf.map_fn(step, rows, fn_output_signature=spec))

    def constraint(self, network: Network) -> Callable[[Tensors], Tensors]:
        """Returns what applies a network's Keras constraints to the layers after the trunk."""
        in_trunk = len(self.predictor.bank.trunk_spec.trainable)
        return functools.partial(network.constrain, start=in_trunk)


def with_rows(stack: Stack, rows: ExpertUpdates) -> Stack:
    """Returns a copy of `stack` with these rows replaced."""
    return tf.nest.map_structure(
        lambda old, new: tf.tensor_scatter_nd_update(old, rows.keys[:, None], new),
        stack,
        rows.values,
    )


def with_experts(state: ServerState, experts: Any, moments: Any) -> ServerState:
    """Returns `state` with other experts, and with their optimizer's state."""
    model = state.model._replace(experts=experts)
    return state._replace(model=model, optimizer={**state.optimizer, "experts": moments})


def load_metrics(name: str, load: tf.Tensor) -> Metrics:
    """Reports how many ordinary clients chose each expert, and the entropy of those counts."""
    shares = _shares(load)
    return {
        "routing_entropy": 0.0 - tf.reduce_sum(tf.math.xlogy(shares, shares)),  # never -0.0
        **{f"{name}_{index}": count for index, count in enumerate(tf.unstack(load))},
    }


def _shares(load: tf.Tensor) -> tf.Tensor:
    counts = tf.cast(load, tf.float32)
    return tf.math.divide_no_nan(counts, tf.reduce_sum(counts))
