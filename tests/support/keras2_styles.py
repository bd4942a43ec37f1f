"""Users' Keras 2 models in many styles, for rows of four numbers and three classes."""

import numpy as np
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers


def _stack(*stacked):
    return keras.Sequential([keras.Input([4]), *stacked])


def penalised_and_constrained():
    limits = keras.constraints
    x = keras.Input([4])
    normalization = layers.Normalization()
    normalization.adapt(np.float32([[1, 2, 3, 4], [3, 0, 9, 5]]))
    hidden = layers.Dense(5, activity_regularizer="l2", kernel_constraint=limits.UnitNorm())(
        normalization(x)
    )
    hidden = layers.ActivityRegularization(l1=0.1)(layers.BatchNormalization()(hidden))
    head = layers.Dense(3, kernel_regularizer="l1", kernel_constraint=limits.NonNeg())
    model = keras.Model(x, layers.Flatten()(layers.Softmax()(head(hidden))))
    model.add_loss(0.5 * tf.reduce_mean(tf.square(layers.Dense(4)(hidden) - x)))  # a decoder
    return model


def attending():
    x = keras.Input([4, 1])
    steps = layers.Conv1D(4, 1, strides=2)(layers.Dense(3)(x))
    mixed = layers.LayerNormalization()(steps + layers.MultiHeadAttention(2, 3)(steps, steps))
    head = layers.Dense(3)
    model = keras.Model(x, tf.nn.softmax(head(layers.SimpleRNN(3)(mixed))))
    model.add_loss(lambda: tf.reduce_sum(head.kernel**2))
    return model


def many_layers():
    return _stack(
        *(layers.Dense(32, "gelu"), layers.Reshape((4, 4, 2)), layers.ZeroPadding2D()),
        *(layers.SeparableConv2D(4, 3), layers.GroupNormalization(2), layers.MaxPooling2D()),
        *(layers.Conv2DTranspose(2, 2), layers.DepthwiseConv2D(2), layers.Reshape((4, 2))),
        layers.Bidirectional(layers.GRU(2, return_sequences=True, recurrent_constraint="non_neg")),
        *(layers.TimeDistributed(layers.Dense(2)), layers.LSTM(3), layers.UnitNormalization()),
        layers.Lambda(lambda x: x + tf.constant([0.1, 0.2, 0.3])),
        layers.Dense(3, tf.nn.softmax),
    )


def ensemble_on_a_frozen_base():
    x = keras.Input([4])
    base = _stack(layers.Dense(5), layers.BatchNormalization())
    base.layers[0].trainable = False
    features = layers.PReLU()(base(x, training=False))
    return keras.Model(x, layers.Average()([layers.Dense(3, "softmax")(features) for _ in "ab"]))


def layer_shared_by_two_blocks():
    x, shared = keras.Input([4]), layers.Dense(4, "tanh")
    left, right = _stack(shared, layers.Dense(2)), _stack(layers.Dense(4), shared)
    return keras.Model(x, layers.Dense(3, "softmax")(tf.concat([left(x), right(x)], 1)))


class Joined(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.norm = layers.Dense(5), layers.BatchNormalization(momentum=0.5)
        self.last = layers.Dense(3)

    def call(self, x, training=True):
        return tf.nn.softmax(self.last(self.norm(self.hidden(x), training=training)))


class Branching(Joined):
    def __init__(self):
        super().__init__()
        self.scale = self.add_weight("scale", [], initializer="ones")

    def call(self, x, training=False):
        hidden = self.norm(self.hidden(x)) * self.scale
        self.add_loss(tf.reduce_mean(tf.abs(hidden)))
        if tf.reduce_max(hidden) > 0:  # only AutoGraph can trace this
            hidden = tf.tanh(hidden)
        return tf.nn.softmax(self.last(2 * hidden if training else hidden))


def one_sigmoid():
    return _stack(layers.Dense(5, "tanh"), layers.Dense(1, "sigmoid"))


def one_logit():
    return _stack(layers.Dense(5, "tanh"), layers.Dense(1))
