"""The expert bank: M experts of one or several architectures, with a stack for each."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from keras_models.core.network import Network, require_alike
from keras_models.core.structures import Tensors, Update, Weights, flatten, size_in_bytes, view
from keras_models.experts import routing
from keras_models.experts.routing import Mixture

Result = TypeVar("Result")


class ExpertBank:
    """The experts take the A architectures in turn, so expert i is row i // A of stack i % A.

    `Mixture.experts` is a tuple of those stacks or, with one architecture, the stack itself.
    With `expert_layers`, an expert has only that many last layers, and all share the rest, which
    is the trunk.
    """

    def __init__(
        self, networks: Sequence[Network], experts: int, expert_layers: int | None
    ) -> None:
        require_alike(*networks)
        self.networks, self.experts, self.is_mixed = networks, experts, len(networks) > 1
        self._expert_tensors = expert_layers and networks[0].tensors_in_last(expert_layers)
        self.trunk_spec, _ = self._split(networks[0].weight_spec)
        rows = [self._split(network.weight_spec)[1] for network in networks]
        self.row_specs = [Update(*row[:2]) for row in rows]  # what travels of one expert
        self.counts = [len(range(first, experts, len(rows))) for first in range(len(rows))]
        self.spec = self.joined([*map(routing.stacked_spec, rows, self.counts)])
        self.sizes = np.resize([*map(size_in_bytes, self.row_specs)], experts)  # by expert

    def mixture(self, gate: Tensors, experts: list[Weights]) -> Mixture:
        """Stacks whole models, one for each expert."""
        count, rows = len(self.networks), [self._split(expert)[1] for expert in experts]
        stacks = [routing.stack_experts(rows[first::count]) for first in range(count)]
        return Mixture(gate, self.joined(stacks), self._split(experts[0])[0])

    def _split(self, model: Weights) -> tuple[Weights, Weights]:
        """Returns the part of a whole model that is the trunk, and the part that is the expert."""
        if not (last := self._expert_tensors):
            return Weights((), (), ()), model
        trunk = Weights(model.trainable[:-last], model.statistics, ())
        return trunk, Weights(model.trainable[-last:], (), model.frozen)

    def stacks(self, experts: Any) -> list[Any]:
        """Returns one stack for each architecture. It undoes `joined`."""
        return list(experts) if self.is_mixed else [experts]

    def joined(self, stacks: Sequence[Any]) -> Any:
        return tuple(stacks) if self.is_mixed else stacks[0]

    def architecture(self, key: Any) -> Any:
        return key % len(self.networks)

    def row(self, key: Any) -> Any:
        return key // len(self.networks)

    def key(self, row: Any, architecture: int) -> Any:
        return row * len(self.networks) + architecture

    def switch(self, key: tf.Tensor, function: Callable[[int], Result]) -> Result:
        """Calls `function` with the number of that expert's architecture. Only that call runs."""
        branches = [functools.partial(function, index) for index in range(len(self.networks))]
        return tf.switch_case(self.architecture(key), branches) if self.is_mixed else branches[0]()

    def flat(self, stacks: Sequence[Any], key: tf.Tensor) -> tf.Tensor:
        """Returns the weights of an expert that travel, as a vector of that expert's size."""
        return self.switch(key, lambda index: flatten(view(stacks[index][:2], self.row(key))))

    def weights(self, model: Mixture, key: Any, architecture: int) -> Weights:
        """Returns one whole expert, whose `architecture` must be known while tracing."""
        expert = routing.take_experts(self.stacks(model.experts)[architecture], self.row(key))
        return routing.on_trunk(model.trunk, expert)

    def apply(
        self, model: Mixture, key: tf.Tensor, function: Callable[[Network, Weights], Result]
    ) -> Result:
        """Returns `function(network, weights)` for the expert that `key` names."""
        return self.switch(
            key, lambda index: function(self.networks[index], self.weights(model, key, index))
        )
