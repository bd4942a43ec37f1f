"""What the rounds of all methods are made of: clients, server state, reports and updates."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

import tff_algos.runtime  # noqa: F401  (keeps TFF quiet at exit)
from keras_models.merging import unflatten
from keras_models.network import Network, Tensors, Weights, size_in_bytes
from tff_algos.local_training import Optimizer

Client = dict[str, Any]  # at least `id`, and whole tensors `x` and `y`
_MOST_ROWS = 2**31 - 1


def client_spec(network: Network) -> Client:
    x, y = network.rows_spec
    return {"id": tf.TensorSpec([], tf.int64), "x": x, "y": y}


def as_tensors(data: Any, spec: tf.TensorSpec) -> tuple[tf.Tensor, tf.Tensor]:
    """(x, y) from such a pair, or from a `tf.data.Dataset` of such pairs, batched or not."""
    if not isinstance(data, tf.data.Dataset):
        x, y = data
        return tf.cast(x, spec.dtype), tf.reshape(tf.cast(y, tf.int32), [-1])

    def as_batch(*element: Any) -> Any:
        x, y = (element[0]["x"], element[0]["y"]) if len(element) == 1 else element
        return as_tensors((tf.reshape(x, [-1, *spec.shape[1:]]), y), spec)

    whole = data.map(as_batch).unbatch().batch(_MOST_ROWS)
    nothing = tf.data.Dataset.from_tensors(as_batch(tf.zeros([0]), tf.zeros([0])))
    return whole.concatenate(nothing).take(1).get_single_element()


def make_client(data: Any, id: int, spec: tf.TensorSpec) -> Client:
    x, y = as_tensors(data, spec)
    return {"id": tf.constant(id, tf.int64), "x": x, "y": y}


def at_server(spec: Any) -> tff.FederatedType:
    return tff.FederatedType(tff.types.tensorflow_to_type(spec), tff.SERVER)


def at_clients(spec: Any) -> tff.FederatedType:
    return tff.FederatedType(tff.types.tensorflow_to_type(spec), tff.CLIENTS)


class Update(NamedTuple):
    """How training changed a model."""

    trainable: Tensors
    statistics: Tensors

    @classmethod
    def between(cls, before: Any, after: Any) -> "Update":
        """Of two `Weights`, or any two that start with the same two fields."""
        return cls(*tf.nest.map_structure(tf.subtract, tuple(after[:2]), tuple(before[:2])))

    def added_to(self, weights: Weights) -> Weights:
        trainable = tuple(map(tf.add, weights.trainable, self.trainable))
        statistics = tuple(map(tf.add, weights.statistics, self.statistics))
        return Weights(trainable, statistics, weights.frozen)


def moved(weights: Weights, flat: tf.Tensor) -> Weights:
    """By an `Update` that was flattened."""
    return unflatten(flat, Update(*weights[:2])).added_to(weights)


def travelling_bytes(weights: Weights) -> int:
    """A model's size on the way down or up. Frozen weights go to a client only once."""
    return size_in_bytes(weights[:2])


def apply_update(
    optimizer: Optimizer, state: Any, weights: Any, update: Update
) -> tuple[Any, Update]:
    """A server step. Statistics bypass the optimizer, which could make a variance negative."""
    gradient = tuple(-delta for delta in update.trainable)
    state, trainable = optimizer.next(state, tuple(weights.trainable), gradient)
    statistics = tuple(map(tf.add, weights.statistics, update.statistics))
    return state, Update(trainable, statistics)


def when(condition: tf.Tensor, new: Any, old: Any) -> Any:
    return tf.cond(condition, lambda: new, lambda: old)


class Report(NamedTuple):
    """What a client tells of its round. Summed over the cohort."""

    clients: tf.Tensor
    empty_clients: tf.Tensor
    dropped_clients: tf.Tensor
    stragglers: tf.Tensor
    rejected_updates: tf.Tensor  # for a NaN or an infinity
    examples: tf.Tensor  # behind the updates that count
    local_steps: tf.Tensor
    loss_sum: tf.Tensor
    bytes_down: tf.Tensor
    bytes_up: tf.Tensor

    @classmethod
    def of(cls, client: Client, done: Any, bytes_down: Any, bytes_up: Any) -> "Report":
        """`done` has the client's mean `loss` and its `steps`."""
        examples, none = tf.size(client["y"], tf.int64), tf.zeros([], tf.int64)
        return cls(
            clients=tf.ones([], tf.int64),
            empty_clients=tf.cast(tf.equal(examples, 0), tf.int64),
            dropped_clients=none,
            stragglers=none,
            rejected_updates=none,
            examples=examples,
            local_steps=tf.cast(done.steps, tf.int64),
            loss_sum=done.loss * tf.cast(examples, tf.float32),
            bytes_down=tf.convert_to_tensor(bytes_down, tf.int64),
            bytes_up=tf.convert_to_tensor(bytes_up, tf.int64),
        )

    def metrics(self) -> dict[str, tf.Tensor]:
        counts = self._asdict()
        loss = tf.math.divide_no_nan(counts.pop("loss_sum"), tf.cast(self.examples, tf.float32))
        return {"loss": loss, **counts}


REPORT_SPEC = Report._make(
    tf.TensorSpec([], tf.float32 if name == "loss_sum" else tf.int64) for name in Report._fields
)


@tff.tensorflow.computation
def round_metrics(total: Report) -> dict[str, tf.Tensor]:
    return total.metrics()


class ServerState(NamedTuple):
    round: Any
    model: Any
    optimizer: Any
    aggregator: Any


class StatefulOutput(NamedTuple):
    """A round's result where clients keep state, which a `LearningProcess` can't return."""

    state: Any
    client_states: Any
    metrics: Any


@dataclasses.dataclass
class StatefulProcess:
    """As `Process`, but `next(state, cohort, client_states)` gives a `StatefulOutput`."""

    start: tff.Computation
    next: tff.Computation
    network: Network
    initial_model: Any

    def initialize(self) -> ServerState:
        return self.start(self.initial_model)

    def client(self, data: Any, *, id: int) -> Client:
        """A cohort member, from arrays `(x, y)` or a `tf.data.Dataset` of them."""
        return make_client(data, id, self.network.input_spec)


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

        # TFF wants the type now. The real thing holds the weights, so it waits until it is used.
        zeros = self._initializer(lambda array: tf.zeros(array.shape, array.dtype))
        super().__init__(zeros, next_fn, get_model, set_model)

    @functools.cached_property
    def initialize(self) -> tff.Computation:
        """`( -> S@SERVER)`"""
        return self._initializer(tf.constant)

    def client(self, data: Any, *, id: int) -> Client:
        """A cohort member, from arrays `(x, y)` or a `tf.data.Dataset` of them.

        A client's shuffling and dropout derive from its `id`. Make it once, and keep it.
        """
        return make_client(data, id, self.network.input_spec)

    def _initializer(self, make: Callable[[Any], tf.Tensor]) -> tff.Computation:
        model = tff.tensorflow.computation(lambda: tf.nest.map_structure(make, self.initial_model))
        return tff.federated_computation(lambda: self.start(tff.federated_eval(model, tff.SERVER)))


def build_start(
    model_spec: Any, initial_optimizer_state: Callable[[], Any], aggregators: dict[str, Any]
) -> tff.Computation:
    """`(W@SERVER -> S@SERVER)`"""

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
