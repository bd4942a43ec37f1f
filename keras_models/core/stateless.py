"""Calls a Keras model on given weights, and with given seeds.

Keras 3 has `stateless_call` for that. Keras 2 has nothing like it, and TFF's
`functional_model_from_keras` refuses batch norm, so for `tf_keras` this uses its private API.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from keras_models.core.checks import has_custom_code
from keras_models.core.keras_compat import all_layers, callable_losses, patched


class StatelessKeras3(keras.layers.Layer):
    """Runs `model` on any values of `variables`, which are all its weights in some order."""

    def __init__(self, model: keras.Model, variables: Sequence[keras.Variable]) -> None:
        super().__init__()
        self.model = model
        self._places = {id(weight): index for index, weight in enumerate(variables)}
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
        with _using_keras_3_seeds(self.model, next_seed):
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
def _using_keras_3_seeds(model: keras.Model, next_seed: Callable[[], tf.Tensor]) -> Iterator[None]:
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


class StatelessKeras2:
    """Does for a Keras 2 model what `StatelessKeras3` does."""

    def __init__(self, model: keras.Model, variables: Sequence[tf.Variable]) -> None:
        self.model, self._variables = model, variables
        self._needs_autograph = has_custom_code(model)

    def run(
        self,
        values: Sequence[tf.Tensor],
        x: tf.Tensor,
        training: bool,
        next_seed: Callable[[], tf.Tensor],
    ) -> tuple[Any, list[tf.Tensor], list[tf.Tensor]]:
        with contextlib.ExitStack() as stack:
            for variable, value in zip(self._variables, values, strict=True):
                stack.enter_context(_variable_as_tensor(variable, value))
            if self._needs_autograph:  # as under `fit`, for an `if` or a loop on tensors
                stack.enter_context(ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED))
            if training:
                stack.enter_context(_using_keras_2_seeds(self.model, next_seed))
            with _collecting_losses(self.model) as losses:
                outputs = self.model(x, training=training)
            return outputs, [variable.value() for variable in self._variables], losses


def without_global_seed() -> contextlib.AbstractContextManager[None]:
    """Hides the generator that `tf_keras.utils.set_random_seed` made, so that unseeded initializers
    draw their seeds from Python's, as Keras 3's always do."""
    backend = sys.modules.get("tf_keras.src.backend")
    return patched(backend._SEED_GENERATOR, generator=None) if backend else contextlib.nullcontext()


@contextlib.contextmanager
def _collecting_losses(model: keras.Model) -> Iterator[list[tf.Tensor]]:
    """Yields a list that holds, after the block, the losses of the model's call in it.
    `model.losses` would also hold tensors of earlier calls, from other graphs."""
    added: list[Any] = []
    losses: list[tf.Tensor] = []
    replaced = {
        "add_loss": lambda value, **_: added.extend(tf.nest.flatten(value)),
        "add_metric": lambda *_, **__: None,  # it would create variables
    }
    with contextlib.ExitStack() as stack:
        for layer in all_layers(model):
            stack.enter_context(patched(layer, **replaced))
            added += callable_losses(layer)
        yield losses
    values = (loss() if callable(loss) else loss for loss in added)
    losses += [loss for loss in values if loss is not None]


@contextlib.contextmanager
def _using_keras_2_seeds(model: keras.Model, next_seed: Callable[[], tf.Tensor]) -> Iterator[None]:
    """Gives each random draw its seed. Keras 2's own stateless mode repeats one mask."""
    stateless = {"_rng_type": "stateless", "_built": True, "make_seed_for_stateless_op": next_seed}
    with contextlib.ExitStack() as stack:
        for layer in all_layers(model):
            if hasattr(layer, "_random_generator"):
                stack.enter_context(patched(layer._random_generator, **stateless))
        yield


@contextlib.contextmanager
def _variable_as_tensor(variable: tf.Variable, tensor: tf.Tensor) -> Iterator[None]:
    """Makes traced code read `tensor` where it reads `variable`. Assignments replace the tensor
    and leave the variable unchanged. No other thread may use the variable meanwhile."""
    original_class = variable.__class__
    variable.__class__, variable.tensor = _TensorVariable, tensor
    try:
        yield
    finally:
        variable.__class__ = original_class
        del variable.tensor


class _TensorVariable(ResourceVariable):
    tensor: tf.Tensor

    @property
    def handle(self) -> tf.Tensor:  # only used to place other ops on the variable's device
        return self.tensor

    def value(self) -> tf.Tensor:
        return self.tensor

    read_value = value

    def sparse_read(self, indices: tf.Tensor, name: str | None = None) -> tf.Tensor:
        return tf.gather(self.tensor, indices, name=name)

    def assign(self, value: tf.Tensor, *_: Any, **__: Any) -> tf.Tensor:
        self.tensor = tf.ensure_shape(value, self.shape)
        return self.tensor

    def assign_add(self, delta: tf.Tensor, *_: Any, **__: Any) -> tf.Tensor:
        return self.assign(self.tensor + delta)

    def assign_sub(self, delta: tf.Tensor, *_: Any, **__: Any) -> tf.Tensor:
        return self.assign(self.tensor - delta)
