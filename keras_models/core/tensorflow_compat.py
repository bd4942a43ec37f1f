"""Every use of TensorFlow's private API. Check each one when the pinned version changes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.lite.python.convert_phase import ConverterError as ConverterError
from tensorflow.python.eager import context
from tensorflow.python.ops.resource_variable_ops import ResourceVariable


def check_version(library: str, version: str) -> None:
    if not version.startswith("2.14."):
        raise ImportError(f"fedweave needs {library} 2.14, but {version} is installed.")


check_version("tensorflow", tf.__version__)


def repair_eager_mode() -> None:
    """Repairs TensorFlow after a first import inside absl's `app.run`. There it makes its context
    before it turns eager, so `tf.init_scope` can't leave a function and Keras builds TF1 graphs."""
    switches = context.context().context_switches
    if context.executing_eagerly() and not switches.stack:
        switches.push(
            is_building_function=False, enter_context_fn=context.eager_mode, device_stack=None
        )


@contextlib.contextmanager
def variable_as_tensor(variable: tf.Variable, tensor: tf.Tensor) -> Iterator[None]:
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
