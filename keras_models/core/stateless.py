"""Calls a Keras model on given weights, and with given seeds.

Keras 3 has `StatelessScope` for that. Keras 2 has nothing like it, and TFF's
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

# A model's outputs, its variables' values after the call, and its losses.
Result = tuple[Any, list[tf.Tensor], list[tf.Tensor]]


def call_keras_3(
    model: keras.Model,
    values: Sequence[tuple[keras.Variable, tf.Tensor]],
    x: tf.Tensor,
    training: bool,
    next_seed: Callable[[], tf.Tensor],
) -> Result:
    """Runs `model` on `values`, which pair each of its weights with a tensor.

    Each random draw gets its seed from `next_seed`, also one that names no `SeedGenerator`.
    """

    def draw(ordered: bool = True) -> tf.Tensor:
        return next_seed()

    # Seeds' states and layers' own metrics start from zero, so that the graph needs no variable.
    weights = {id(variable) for variable, _ in values}
    others = (v for v in (*model.variables, *model.metrics_variables) if id(v) not in weights)
    zeros = [(variable, tf.zeros(variable.shape, variable.dtype)) for variable in others]
    with contextlib.ExitStack() as stack:
        for layer in all_layers(model):
            for generator in layer._seed_generators:
                stack.enter_context(patched(generator, next=draw))
        usual = global_state.get_global_attribute(GLOBAL_SEED_GENERATOR)
        stack.callback(global_state.set_global_attribute, GLOBAL_SEED_GENERATOR, usual)
        global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, SimpleNamespace(next=draw))
        stack.enter_context(keras.StatelessScope([*values, *zeros], collect_losses=True))
        outputs = model(x, training=training)
        return outputs, [variable.value for variable, _ in values], model.losses


def call_keras_2(
    model: keras.Model,
    values: Sequence[tuple[tf.Variable, tf.Tensor]],
    x: tf.Tensor,
    training: bool,
    next_seed: Callable[[], tf.Tensor],
) -> Result:
    """Does for a Keras 2 model what `call_keras_3` does."""
    # We collect the losses, since `model.losses` also holds tensors of earlier calls' graphs.
    added: list[Any] = [loss for layer in all_layers(model) for loss in callable_losses(layer)]
    collecting = {
        "add_loss": lambda value, **_: added.extend(tf.nest.flatten(value)),
        "add_metric": lambda *_, **__: None,  # it would create variables
    }
    # Keras 2's own stateless mode repeats one mask, so each draw gets a seed from us.
    seeding = {"_rng_type": "stateless", "_built": True, "make_seed_for_stateless_op": next_seed}
    with contextlib.ExitStack() as stack:
        for variable, value in values:
            stack.enter_context(_variable_as_tensor(variable, value))
        for layer in all_layers(model):
            stack.enter_context(patched(layer, **collecting))
            if training and hasattr(layer, "_random_generator"):
                stack.enter_context(patched(layer._random_generator, **seeding))
        if has_custom_code(model):  # as under `fit`, for an `if` or a loop on tensors
            stack.enter_context(ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED))
        outputs = model(x, training=training)
        evaluated = (loss() if callable(loss) else loss for loss in added)
        losses = [loss for loss in evaluated if loss is not None]
        return outputs, [variable.value() for variable, _ in values], losses


def without_global_seed() -> contextlib.AbstractContextManager[None]:
    """Hides the generator that `tf_keras.utils.set_random_seed` made, so that unseeded initializers
    draw their seeds from Python's, as Keras 3's always do."""
    backend = sys.modules.get("tf_keras.src.backend")
    return patched(backend._SEED_GENERATOR, generator=None) if backend else contextlib.nullcontext()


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
