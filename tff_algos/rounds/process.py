"""The processes that scripts and the driver run: a round's computations, and its first model."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Update
from tff_algos.client.context import RoundConfig
from tff_algos.client.loop import Optimizer
from tff_algos.core.examples import make_client
from tff_algos.core.types import Client, ServerState
from tff_algos.rounds.builder import RoundBuilder
from tff_algos.rounds.round import Round


class RoundProcess:
    """A round's computations, which `RoundBuilder` describes.

    `start(model)` gives a first state from any weights, and `initialize()` from the round's own.
    """

    identity = None  # a graph that refers to a process is never reused for another run

    def __init__(self, round: Round, training: RoundConfig) -> None:
        built = RoundBuilder(round, training)
        self.round, self.network, self.initial_model = round, round.network, built.initial_model
        self.start, self._next_fn = built.start, built.next
        self.keeps_client_state = built.keeps_client_state

    @property
    def next(self) -> tff.Computation:
        """The computation of one round."""
        return self._next_fn

    def initialize(self) -> ServerState:
        """Returns the server's state before the first round."""
        return self.start(self.initial_model)

    def client(self, data: Any, *, id: int | str) -> Client:
        """Makes a cohort member. Make each once, and keep it.

        Args:
            data: Arrays `(x, y)`, or a `tf.data.Dataset` of such pairs or of `{"x", "y"}`.
            id: The client's shuffles and dropout derive from it.

        Returns:
            A dict with the client's `id` and its whole tensors `x` and `y`.
        """
        return make_client(data, id, self.network)


class Process(RoundProcess, tff.learning.templates.LearningProcess):
    """A round without client state, as the `LearningProcess` that TFF's own tools take."""

    def __init__(self, round: Round, training: RoundConfig) -> None:
        RoundProcess.__init__(self, round, training)
        state_type = self.start.type_signature.result.member

        @tff.tensorflow.computation(state_type)
        def get_model(state: ServerState) -> Any:
            return state.model

        @tff.tensorflow.computation(state_type, get_model.type_signature.result)
        def set_model(state: ServerState, model: Any) -> ServerState:
            return state._replace(model=model)

        # `LearningProcess` needs an initializer only for its type, so it gets one of zeros. The
        # real one embeds the weights in a graph, and is built when it is first used.
        zeros = self._initializer(lambda array: tf.zeros(array.shape, array.dtype))
        tff.learning.templates.LearningProcess.__init__(
            self, zeros, self.next, get_model, set_model
        )

    @functools.cached_property
    def initialize(self) -> tff.Computation:
        """`( -> S@SERVER)`"""
        return self._initializer(tf.constant)

    def _initializer(self, make: Callable[[Any], tf.Tensor]) -> tff.Computation:
        model = tff.tensorflow.computation(lambda: tf.nest.map_structure(make, self.initial_model))
        return tff.federated_computation(lambda: self.start(tff.federated_eval(model, tff.SERVER)))


def apply_update(
    optimizer: Optimizer, state: Any, weights: Any, update: Update
) -> tuple[Any, Update]:
    """Takes a step of the server's optimizer, and returns its new state and the new weights.

    Statistics bypass the optimizer, which could make a variance negative.
    """
    gradient = tuple(-delta for delta in update.trainable)
    state, trainable = optimizer.next(state, tuple(weights.trainable), gradient)
    statistics = tuple(map(tf.add, weights.statistics, update.statistics))
    return state, Update(trainable, statistics)
