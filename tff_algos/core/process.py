"""The process classes that methods build, and the server's side of a round."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

import tff_algos.runtime  # noqa: F401  (keeps TFF quiet at exit)
from keras_models.core.network import Network
from keras_models.core.structures import Update
from tff_algos.client.loop import Optimizer
from tff_algos.core.examples import make_client
from tff_algos.core.types import (
    Client,
    ServerState,
    at_server,
)


def apply_update(
    optimizer: Optimizer, state: Any, weights: Any, update: Update
) -> tuple[Any, Update]:
    """Takes a server step. Statistics bypass the optimizer, which could make a variance
    negative."""
    gradient = tuple(-delta for delta in update.trainable)
    state, trainable = optimizer.next(state, tuple(weights.trainable), gradient)
    statistics = tuple(map(tf.add, weights.statistics, update.statistics))
    return state, Update(trainable, statistics)


@dataclasses.dataclass
class StatefulProcess:
    """Like `Process`, but `next(state, cohort, client_states)` returns a `StatefulOutput`."""

    start: tff.Computation
    next: tff.Computation
    network: Network
    initial_model: Any

    def initialize(self) -> ServerState:
        return self.start(self.initial_model)

    def client(self, data: Any, *, id: int | str) -> Client:
        """Makes a cohort member from arrays `(x, y)`, or from a `tf.data.Dataset` of them."""
        return make_client(data, id, self.network)


class Process(tff.learning.templates.LearningProcess):
    """A `LearningProcess` whose clients are whole tensors, made by `client`.

    `start(model)` gives a first state from any weights, and `initialize()` from those of the
    Keras models that the process was built with.
    """

    def __init__(
        self, start: tff.Computation, next_fn: tff.Computation, network: Network, model: Any
    ) -> None:
        self.start = start
        self.network = network
        self.initial_model = model
        state_type = start.type_signature.result.member

        @tff.tensorflow.computation(state_type)
        def get_model(state: ServerState) -> Any:
            return state.model

        @tff.tensorflow.computation(state_type, get_model.type_signature.result)
        def set_model(state: ServerState, model: Any) -> ServerState:
            return state._replace(model=model)

        # `LearningProcess` needs an initializer only for its type, so it gets one of zeros. The
        # real one embeds the weights in a graph, and is built when it is first used.
        zeros = self._initializer(lambda array: tf.zeros(array.shape, array.dtype))
        super().__init__(zeros, next_fn, get_model, set_model)

    @functools.cached_property
    def initialize(self) -> tff.Computation:
        """`( -> S@SERVER)`"""
        return self._initializer(tf.constant)

    def client(self, data: Any, *, id: int | str) -> Client:
        """Makes a cohort member from arrays `(x, y)`, or from a `tf.data.Dataset` of them.

        A client's shuffling and dropout derive from its `id`. Make it once, and keep it.
        """
        return make_client(data, id, self.network)

    def _initializer(self, make: Callable[[Any], tf.Tensor]) -> tff.Computation:
        model = tff.tensorflow.computation(lambda: tf.nest.map_structure(make, self.initial_model))
        return tff.federated_computation(lambda: self.start(tff.federated_eval(model, tff.SERVER)))


def build_start(
    model_spec: Any, initial_optimizer_state: Callable[[], Any], aggregators: dict[str, Any]
) -> tff.Computation:
    """Builds the computation `(W@SERVER -> S@SERVER)` from initial weights to the first state."""

    @tff.federated_computation(at_server(model_spec))
    def start(model: Any) -> Any:
        state = ServerState(
            round=tff.federated_value(np.int32(0), tff.SERVER),
            model=model,
            optimizer=tff.federated_eval(
                tff.tensorflow.computation(initial_optimizer_state), tff.SERVER
            ),
            aggregator={name: process.initialize() for name, process in aggregators.items()},
        )
        return tff.federated_zip(state)

    return start
