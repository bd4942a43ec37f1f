"""Calls a Keras 3 model on given weights, through `stateless_call`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR

from keras_models.core.keras_compat import all_layers, patched


class StatelessModel(keras.layers.Layer):
    """Runs `model` on any values of `variables`, which are all its weights in some order."""

    def __init__(self, model: keras.Model, variables: Sequence[keras.Variable]) -> None:
        super().__init__()
        self.model, self._places = (
            model,
            {id(weight): index for index, weight in enumerate(variables)},
        )
        self.built = True

    def run(
        self,
        values: Sequence[tf.Tensor],
        x: tf.Tensor,
        training: bool,
        next_seed: Callable[[], tf.Tensor],
    ) -> tuple[Any, list[tf.Tensor], list[tf.Tensor]]:
        """Returns the model's outputs, the weights' values after the call, and the losses."""

        def value(variable: keras.Variable) -> tf.Tensor:
            if id(variable) in self._places:
                return values[self._places[id(variable)]]
            return tf.zeros(variable.shape, variable.dtype)  # a seed's state, which is not read

        kinds = (self.trainable_variables, self.non_trainable_variables)
        with _using_seeds(self.model, next_seed):
            (outputs, after), _, losses = self.stateless_call(
                *([*map(value, kind)] for kind in kinds), x, training=training, return_losses=True
            )
        return (
            outputs,
            [after.get(key, values[index]) for key, index in self._places.items()],
            losses,
        )

    def call(self, x: tf.Tensor, training: bool = False) -> tuple[Any, dict[int, tf.Tensor]]:
        """Also returns every weight, since `stateless_call` drops changes to trainable ones."""
        for variable in self.metrics_variables:  # so that a layer's own metric needs no variable
            variable.assign(tf.zeros(variable.shape, variable.dtype))
        outputs = self.model(x, training=training)
        return outputs, {id(variable): variable.value for variable in self.weights}


@contextlib.contextmanager
def _using_seeds(model: keras.Model, next_seed: Callable[[], tf.Tensor]) -> Iterator[None]:
    """Gives each random draw its seed, also one that names no `SeedGenerator`."""

    def draw(ordered: bool = True) -> tf.Tensor:
        return next_seed()

    with contextlib.ExitStack() as stack:
        for layer in all_layers(model):
            for generator in layer._seed_generators:
                stack.enter_context(patched(generator, next=draw))
        usual = global_state.get_global_attribute(GLOBAL_SEED_GENERATOR)
        stack.callback(global_state.set_global_attribute, GLOBAL_SEED_GENERATOR, usual)
        global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, SimpleNamespace(next=draw))
        yield
