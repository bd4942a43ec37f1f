"""The values that pass through every method's round."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff
import tree

import tff_algos.runtime  # noqa: F401  (keeps TFF quiet at exit)
from keras_models.base.errors import InputError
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


def checked(value: tf.Tensor, is_valid: tf.Tensor, message: str) -> tf.Tensor:
    """Returns `value` if `is_valid`. Otherwise it raises `InputError`, or fails in a graph."""
    if tf.executing_eagerly() and not is_valid:
        raise InputError(message)
    with tf.control_dependencies([tf.debugging.Assert(is_valid, [message])]):
        return tf.identity(value)


class ServerState(NamedTuple):
    """What the server keeps between rounds.

    Attributes:
        round: The number of finished rounds.
        model: The weights that are evaluated and exported.
        optimizer: Whatever else the method keeps, such as its optimizer's moments.
        aggregator: The state of each upload's aggregator, by the upload's name.
    """

    round: Any
    model: Any
    optimizer: Any
    aggregator: Any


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
        """Turns the result of the training loop into one that holds a model's `Weights`.

        Args:
            trained: What the loop returned. Its trainable weights are in the group `model`.
            start: The weights that training began with, which give the frozen ones.

        Returns:
            The same loss and steps, with the trained model's weights.
        """
        groups, statistics, _ = trained.weights
        return trained._replace(weights=Weights(groups["model"], statistics, start.frozen))
