"""The user's models of the runs in `tests/stored/1`, whose `import keras` meant Keras 2.

The first release read each of them in a way that later releases do not.
"""

import keras
import numpy as np
import tensorflow as tf

layers = keras.layers


def one_sigmoid(input_shape):
    return keras.Sequential([keras.Input(input_shape), layers.Dense(3), layers.Dense(1, "sigmoid")])


def hidden_softmax(input_shape, classes):
    head = layers.Dense(classes, "softmax")
    return keras.Sequential([keras.Input(input_shape), layers.Dense(3), head, layers.Flatten()])


def normalized(input_shape):
    """Only an --encoder could have a `Normalization`, and its statistics were never applied."""
    normalization = layers.Normalization()
    normalization.adapt(np.random.default_rng(0).normal(2, 3, [50, *input_shape]))
    return keras.Sequential([keras.Input(input_shape), normalization, layers.Dense(4, "tanh")])


def with_a_decoder(input_shape, classes):
    """Its loss has a layer with weights of its own."""
    x = keras.Input(input_shape)
    hidden = layers.Dense(3)(x)
    model = keras.Model(x, layers.Dense(classes)(hidden))
    model.add_loss(tf.reduce_mean(tf.square(layers.Dense(input_shape[0])(hidden) - x)))
    return model


def with_a_decoder_and_three_classes(input_shape):
    return with_a_decoder(input_shape, 3)


class _Body(keras.Model):
    def __init__(self, classes):
        super().__init__()
        self.hidden, self.head = layers.Dense(3), layers.Dense(classes)

    def call(self, x):
        return self.head(self.hidden(x))


def nested(input_shape, classes):
    """All its weights are in a subclassed model, whose input the first release took as features."""
    return keras.Sequential([keras.Input(input_shape), _Body(classes)])
