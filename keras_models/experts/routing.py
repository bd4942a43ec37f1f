"""The parts of a routed mixture that training and inference share."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_models.architectures.spec import ModelSpec
from keras_models.core.network import Network
from keras_models.core.structures import Tensors, Weights, stack, take
from keras_models.core.topology import require_one_input
from keras_models.importing.surgery import is_classifier
from keras_models.tasks.registry import task_of


class Mixture(NamedTuple):
    gate: Tensors
    # `Weights` with `trainable` and `statistics` stacked, [M, ...], and `frozen` shared. With
    # several architectures it is a tuple of those, which `ExpertBank` reads.
    experts: Any
    trunk: Weights = Weights((), (), ())  # the first layers, where all experts share them

    def expert(self, index: Any) -> Weights:
        """Returns one whole model, where all experts have one architecture."""
        return on_trunk(self.trunk, take_experts(self.experts, index))


def on_trunk(trunk: Weights, expert: Weights) -> Weights:
    """Returns a whole model, from the shared first layers and an expert's last ones."""
    return Weights(*((*shared, *rest) for shared, rest in zip(trunk, expert, strict=True)))


class CommonExpert(NamedTuple):
    """A frozen encoder's weights, and the mean and scale that standardise its features. Without
    those, the gate hardly ever chooses some of the experts."""

    weights: Weights
    mean: Any
    scale: Any

    @classmethod
    def fit(cls, network: Network, x: Any) -> "CommonExpert":
        weights = network.get_weights()
        infer = tf.function(network.infer, autograph=False)
        graph = infer.get_concrete_function(network.weight_spec, network.input_spec, "features")
        features = graph(weights, x, "features")
        mean, variance = map(np.asarray, tf.nn.moments(features, axes=[0]))
        return cls.of(weights, mean, variance, len(x))

    @classmethod
    def of(
        cls, weights: Weights, mean: np.ndarray, variance: np.ndarray, rows: int
    ) -> "CommonExpert":
        # The floor keeps units that were silent on the rows from being magnified without bound. A
        # handful of rows says little of the variance, so there the features' size stands in.
        size = tf.reduce_mean(variance + mean**2) / rows**2
        floor = tf.maximum(0.01 * tf.reduce_mean(variance), size)
        return cls(weights, mean, tf.sqrt(variance + floor + 1e-12).numpy())

    @classmethod
    def spec(cls, network: Network) -> "CommonExpert":
        return cls(network.weight_spec, *[tf.TensorSpec([network.width])] * 2)

    def embed(self, network: Network, x: tf.Tensor) -> tf.Tensor:
        return (network.infer(self.weights, x, "features") - self.mean) / self.scale


class Gate:
    """Maps an embedding to logits over the experts, through one hidden layer."""

    untraced = ("initial_weights",)

    def __init__(self, width: int, hidden: int, experts: int, seed: int = 0) -> None:
        self._network = Network(ModelSpec(f"mlp-{hidden}", (width,), experts).build(seed))
        self.weight_spec = self._network.weight_spec.trainable
        self.initial_weights = self._network.get_weights().trainable

    def __call__(self, weights: Tensors, embeddings: tf.Tensor) -> tf.Tensor:
        return self._network(Weights(weights, (), ()), embeddings).logits


class NoGate:
    """Stands in for the gate of a lone expert, so that nothing of it travels."""

    weight_spec = initial_weights = ()

    def __call__(self, weights: Tensors, embeddings: tf.Tensor) -> tf.Tensor:
        return tf.zeros([tf.shape(embeddings)[0], 1])


def dense_layers(weights: Tensors, embeddings: tf.Tensor) -> tf.Tensor:
    """Applies pairs of a kernel and a bias, with ReLU between them, as a `Gate` does."""
    logits = embeddings @ weights[0] + weights[1]
    return dense_layers(weights[2:], tf.nn.relu(logits)) if weights[2:] else logits


def masked(gate_logits: tf.Tensor, offered: Any) -> tf.Tensor:
    """Leaves no probability to the experts that are not `offered`. None offers all."""
    return gate_logits if offered is None else tf.where(offered, gate_logits, -1e30)


def top_experts(gate_logits: tf.Tensor, k: int, offered: Any = None) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns a client's k most probable experts and their mean probabilities, best first.

    A tie goes to the expert with the lower index.
    """
    rows = tf.cast(tf.maximum(tf.shape(gate_logits)[0], 1), tf.float32)
    means = tf.reduce_sum(tf.nn.softmax(masked(gate_logits, offered)), axis=0) / rows
    scores, experts = tf.math.top_k(masked(means, offered), k)
    return experts, scores


def covering_experts(
    gate_logits: tf.Tensor, k: int, offered: Any = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Greedily picks the k experts that together suit a client's rows best.

    Each one adds the most to the mean of the rows' best probability, and its score is what it adds.
    """
    probabilities = tf.nn.softmax(masked(gate_logits, offered))
    rows, count = tf.unstack(tf.shape(gate_logits))
    best, taken, experts, gains = tf.zeros([rows, 1]), -masked(tf.zeros([count]), offered), [], []
    for _ in range(k):
        added = tf.reduce_sum(tf.nn.relu(probabilities - best), axis=0)
        gain, expert = tf.math.top_k(added / tf.cast(tf.maximum(rows, 1), tf.float32) - 2 * taken)
        best = tf.maximum(best, tf.gather(probabilities, expert, axis=1))
        taken += tf.one_hot(expert[0], count)
        experts.append(expert)
        gains.append(gain)
    return tf.concat(experts, 0), tf.concat(gains, 0)


def embedder(model: Any, classes: int) -> Network:
    """Returns the network that embeds: a classifier up to its head, or any other model whole."""
    last = model.layers[-1]
    names = (
        type(last).__name__.lower(),
        getattr(getattr(last, "activation", None), "__name__", ""),
    )
    require_one_input(model)
    if task_of(model).positions:
        return Network(model)
    return Network(model, headless=not (is_classifier(model, classes) or "softmax" in names))


def stack_experts(experts: list[Weights]) -> Weights:
    stacked = stack([expert._replace(frozen=()) for expert in experts])
    return stacked._replace(frozen=experts[0].frozen)


def stacked_spec(spec: Weights, count: int) -> Weights:
    def stack(specs: Tensors) -> Tensors:
        return tuple(tf.TensorSpec([count, *row.shape], row.dtype) for row in specs)

    return Weights(stack(spec.trainable), stack(spec.statistics), spec.frozen)


def take_experts(stacked: Weights, index: Any) -> Weights:
    return Weights(take(stacked.trainable, index), take(stacked.statistics, index), stacked.frozen)


def by_expert(numbers: tf.Tensor, stacked: tf.Tensor) -> tf.Tensor:
    """Reshapes `numbers` so that each one multiplies its row of `stacked`."""
    return tf.reshape(numbers, [-1] + [1] * (stacked.shape.rank - 1))
