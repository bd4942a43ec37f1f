"""Routers: from the common expert's embeddings to a client's experts, in one level or in two."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from keras_models.core.structures import Tensors, specs_of
from keras_models.experts import routing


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
        self.gate = (
            routing.Gate(width, how.gate_width, outputs, seed) if width else routing.NoGate()
        )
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
        choose = routing.covering_experts if self._how.selection == "cover" else routing.top_experts
        return choose(logits, self._how.top_k, offered)

    def for_each_row(self, logits: tf.Tensor, offered: Any = None) -> tf.Tensor:
        """Chooses K experts for each row alone, [rows, K]."""
        return tf.math.top_k(routing.masked(logits, offered), self._how.top_k).indices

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
        others = tf.reduce_logsumexp(routing.masked(groups, is_chosen < 1), axis=1, keepdims=True)
        return tf.concat([chosen + tf.nn.log_softmax(embeddings @ kernel + bias), others], axis=1)

    def choose_group(self, group_logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns one client's group, and its mean probability."""
        groups, scores = routing.top_experts(group_logits, 1)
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
