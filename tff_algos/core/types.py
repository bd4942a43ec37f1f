"""The values that pass through every method's round."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff
import tree

import tff_algos.runtime  # noqa: F401  (keeps TFF quiet at exit)
from keras_models.core.network import Network
from keras_models.core.structures import Nested, Weights, size_in_bytes

Client = dict[str, Any]  # at least `id`, and whole tensors `x` and `y`
Metrics = dict[str, Any]  # one round's, by name
# The counts that every round reports beside its `loss`, each summed over the cohort.
REPORTED_COUNTS = (
    "clients",
    "empty_clients",
    "dropped_clients",
    "stragglers",
    "rejected_updates",  # those that held a NaN or an infinity
    "examples",  # of the clients whose updates were used
    "local_steps",
    "bytes_down",
    "bytes_up",
)


def client_spec(network: Network) -> Client:
    x, y = network.rows_spec
    return {"id": tf.TensorSpec([], tf.int64), "x": x, "y": y}


def at_server(spec: Any) -> tff.FederatedType:
    return tff.FederatedType(tff.types.tensorflow_to_type(spec), tff.SERVER)


def at_clients(spec: Any) -> tff.FederatedType:
    return tff.FederatedType(tff.types.tensorflow_to_type(spec), tff.CLIENTS)


def travelling_bytes(structure: Nested) -> int:
    """Returns the bytes that tensors or specs take in each round.

    Whatever is under a field named `frozen` travels only before the first round, and is left out.
    """
    leaves = tree.flatten_with_path(structure)
    return size_in_bytes([leaf for path, leaf in leaves if "frozen" not in path])


def when(condition: tf.Tensor, new: Nested, old: Nested | Callable[[], Nested]) -> Nested:
    """Returns `new` if `condition` holds, or else `old`. A function is called only in that case.

    The two may be nested differently. The result is nested as `old` is, or as `new` is if `old` is
    a function.
    """

    def numbered(value: Nested) -> dict[int, tf.Tensor]:  # `tf.cond` would unpack a list of one
        return dict(enumerate(tf.nest.flatten(value() if callable(value) else value)))

    chosen = numbered(new) and tf.cond(condition, lambda: numbered(new), lambda: numbered(old))
    return tf.nest.pack_sequence_as(new if callable(old) else old, tf.nest.flatten(chosen))


class ClientMetrics(NamedTuple):
    """What a client reports about its round. The server sums these over the cohort."""

    clients: tf.Tensor
    empty_clients: tf.Tensor
    dropped_clients: tf.Tensor
    stragglers: tf.Tensor
    rejected_updates: tf.Tensor  # those that held a NaN or an infinity
    examples: tf.Tensor  # of the clients whose updates were used
    local_steps: tf.Tensor
    loss_sum: tf.Tensor
    bytes_down: tf.Tensor
    bytes_up: tf.Tensor

    @classmethod
    def of(
        cls, client: Client, done: "ClientResult", bytes_down: Any, bytes_up: Any
    ) -> "ClientMetrics":
        """Returns the metrics of a client that has trained and met no fault."""
        examples, none = tf.shape(client["y"], tf.int64)[0], tf.zeros([], tf.int64)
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


class LoggedMetrics(collections.namedtuple("LoggedMetrics", [*ClientMetrics._fields, "by_client"])):  # type: ignore[misc]
    """`ClientMetrics`, and a table that the sum fills: each client's `by_client` is zero but for
    the row of its id, which is (1, its examples, its loss, the norm of its update)."""

    def metrics(self) -> dict[str, tf.Tensor]:
        totals = self._asdict()
        by_client = totals.pop("by_client")
        return {**ClientMetrics(**totals).metrics(), "by_client": by_client}


CLIENT_METRICS_SPEC = ClientMetrics._make(
    tf.TensorSpec([], tf.float32 if name == "loss_sum" else tf.int64)
    for name in ClientMetrics._fields
)


@tff.tensorflow.computation
def round_metrics(total: ClientMetrics) -> dict[str, tf.Tensor]:
    return total.metrics()


class ServerState(NamedTuple):
    round: Any
    model: Any
    optimizer: Any
    aggregator: Any


class StatefulOutput(NamedTuple):
    """The result of a round whose clients keep state, which a `LearningProcess` can't return."""

    state: Any
    client_states: Any
    metrics: Any


class ClientResult(NamedTuple):
    """The result of any local training.

    `weights` has the form that the trainer was given: one model's `Weights`, the parts of a
    personal model, or the training loop's `TrainState`.
    """

    weights: Any
    loss: tf.Tensor  # the mean over the examples seen, or 0 if there were none
    steps: tf.Tensor

    @classmethod
    def of(cls, trained: "ClientResult", start: Weights) -> "ClientResult":
        """Converts the loop's result for the group `model` to one that holds `Weights`."""
        groups, statistics, _ = trained.weights
        return trained._replace(weights=Weights(groups["model"], statistics, start.frozen))
