"""The parts of a routed mixture that training and inference share.

The common expert embeds a client's rows, and a router chooses its experts from those embeddings,
in one level or in two.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_models.architectures.spec import ModelSpec
from keras_models.core.network import Network
from keras_models.core.structures import Tensors, Weights, specs_of, stack, take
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


@dataclasses.dataclass(frozen=True)
class Routing:
    """The settings of a routed model, which its spec stores; the defaults are the paper's."""

    experts: int
    top_k: int
    mix: bool
    gate_width: int = 64
    expert_layers: int | None = None
    selection: str = "top"
    groups: int | None = None
    budgets: tuple[str, ...] = ()

    @classmethod
    def of(cls, values: dict[str, Any]) -> "Routing":
        names = (field.name for field in dataclasses.fields(cls))
        return cls(**{name: values[name] for name in names if name in values})


class Router:
    """Routes with one gate over all experts, which count as one group. A `width` of 0 means that
    there are no embeddings, and so one expert and no gate."""

    def __init__(self, width: int, how: Routing, seed: int = 0) -> None:
        self._width, self._how = width, how
        self.groups = how.groups or 1
        self.group_size = how.experts // self.groups
        outputs = how.groups or how.experts
        self.gate = Gate(width, how.gate_width, outputs, seed) if width else NoGate()
        self.initial_weights: Tensors = self.gate.initial_weights
        self.client_spec = self.gate.weight_spec  # of the weights that one client gets

    def logits(self, weights: Tensors, embeddings: tf.Tensor) -> tf.Tensor:
        """Returns each row's logits for all experts, [rows, M]."""
        return self.gate(weights, embeddings)

    def client_logits(self, weights: Tensors, embeddings: tf.Tensor, group: Any) -> tf.Tensor:
        """Returns logits from the weights that a client gets. The first `group_size` columns are
        those of its group's experts, and a softmax over all columns gives their probabilities."""
        return self.gate(weights, embeddings)

    def select(self, logits: tf.Tensor, offered: Any = None) -> tuple[tf.Tensor, tf.Tensor]:
        """Chooses one client's K experts, of those `offered` (bool[M]), and gives their scores."""
        return self.select_in_group(logits, offered)

    def select_in_group(self, logits: tf.Tensor, offered: Any = None) -> tuple[Any, Any]:
        choose = covering_experts if self._how.selection == "cover" else top_experts
        return choose(logits, self._how.top_k, offered)

    def for_each_row(self, logits: tf.Tensor, offered: Any = None) -> tf.Tensor:
        """Chooses K experts for each row alone, [rows, K]."""
        return tf.math.top_k(masked(logits, offered), self._how.top_k).indices

    def cut(self, weights: Tensors, experts: np.ndarray) -> Tensors:
        """Returns the dense layers that choose among one client's `experts`."""
        *hidden, kernel, bias = weights
        return *hidden, np.take(kernel, experts, axis=1), np.take(bias, experts)


class TwoLevelRouter(Router):
    """The gate chooses a group, and that group's own linear layer chooses among its experts.

    Group g has the experts from g · `group_size` on. The weights are the gate's four tensors,
    then the groups' kernels [G, width, size] and biases [G, size].
    """

    def __init__(self, width: int, how: Routing, seed: int = 0) -> None:
        super().__init__(width, how, seed)
        random, shape = np.random.default_rng(seed), (self.groups, width, self.group_size)
        kernels = random.normal(0, width**-0.5, shape).astype(np.float32)
        biases = np.zeros((self.groups, self.group_size), np.float32)
        self.initial_weights = (*self.initial_weights, kernels, biases)
        self.client_spec = (*self.client_spec, *specs_of((kernels[0], biases[0])))

    def logits(self, weights: Tensors, embeddings: tf.Tensor) -> tf.Tensor:
        """Returns log p(group) + log p(expert | group)."""
        *gate, kernels, biases = weights
        groups = tf.nn.log_softmax(self.gate(tuple(gate), embeddings))
        within = tf.nn.log_softmax(tf.einsum("rw,gwe->rge", embeddings, kernels) + biases)
        return tf.reshape(groups[:, :, None] + within, [-1, self._how.experts])

    def client_logits(self, weights: Tensors, embeddings: tf.Tensor, group: Any) -> tf.Tensor:
        """Returns the logits of the group's experts, and a last one for all other groups."""
        *gate, kernel, bias = weights
        groups, is_chosen = self.gate(tuple(gate), embeddings), tf.one_hot(group, self.groups)
        chosen = tf.matmul(groups, is_chosen[:, None])
        others = tf.reduce_logsumexp(masked(groups, is_chosen < 1), axis=1, keepdims=True)
        return tf.concat([chosen + tf.nn.log_softmax(embeddings @ kernel + bias), others], axis=1)

    def choose_group(self, group_logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns one client's group, and its mean probability."""
        groups, scores = top_experts(group_logits, 1)
        return groups[0], scores[0]

    def select(self, logits: tf.Tensor, offered: Any = None) -> tuple[tf.Tensor, tf.Tensor]:
        by_group = tf.reshape(logits, [-1, self.groups, self.group_size])
        group, share = self.choose_group(tf.reduce_logsumexp(by_group, axis=2))
        experts, scores = self.select_in_group(by_group[:, group])
        return group * self.group_size + experts, share * scores

    def for_each_row(self, logits: tf.Tensor, offered: Any = None) -> tf.Tensor:
        by_group = tf.reshape(logits, [-1, self.groups, self.group_size])
        groups = tf.argmax(tf.reduce_logsumexp(by_group, axis=2), axis=1, output_type=tf.int32)
        within = super().for_each_row(tf.gather(by_group, groups, batch_dims=1))
        return groups[:, None] * self.group_size + within

    def cut(self, weights: Tensors, experts: np.ndarray) -> Tensors:
        group, within = experts[0] // self.group_size, experts % self.group_size
        return super().cut(tuple(stacked[group] for stacked in weights[-2:]), within)


def build_router(width: int, how: Routing, seed: int = 0) -> Router:
    return (TwoLevelRouter if how.groups else Router)(width, how, seed)
