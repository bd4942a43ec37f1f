"""The last layer of a survival model."""

import keras
import tensorflow as tf


class ProportionalHazards(keras.layers.Dense):
    """Adds one weighted sum of the features to a bias for each interval, as Cox's model does.

    With weights for each interval, a model would need far more events. And a site's update would
    show the features of a person whose event is alone in its interval.
    """

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        shape = input_shape[-1], 1
        self._kernel = self.add_weight(shape, self.kernel_initializer, name="kernel")
        self.bias = self.add_weight((self.units,), "zeros", name="bias")

    def call(self, features: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return tf.matmul(features, self._kernel) + self.bias
