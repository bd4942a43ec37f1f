"""Users' Keras 3 models in many styles, for rows of four numbers and three classes."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops


def _stack(*stacked):
    return keras.Sequential([keras.Input([4]), *stacked])


class _Decoder(layers.Layer):
    def __init__(self):
        super().__init__()
        self.back, self.error = layers.Dense(4), keras.metrics.Mean()

    def call(self, hidden, x):
        error = ops.mean(ops.square(self.back(hidden) - x))
        self.add_loss(0.5 * error)
        self.error.update_state(error)
        return hidden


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
    return keras.Model(x, layers.Flatten()(layers.Softmax()(head(_Decoder()(hidden, x)))))


def attending():
    x = keras.Input([4, 1])
    steps = layers.Conv1D(4, 1, strides=2)(layers.Dense(3)(x))
    mixed = layers.LayerNormalization()(steps + layers.MultiHeadAttention(2, 3)(steps, steps))
    head = layers.Dense(3, kernel_regularizer="l2")
    return keras.Model(x, ops.softmax(head(layers.SimpleRNN(3)(0.5 * mixed))))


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


def normed_images():
    return _stack(
        *(layers.Dense(32, "hard_sigmoid"), layers.Reshape((4, 4, 2)), layers.Conv2D(3, 2)),
        *(layers.BatchNormalization(momentum=0.5), layers.Conv2D(2, 1, 2)),
        *(layers.BatchNormalization(trainable=False), layers.BatchNormalization(scale=False)),
        *(layers.Flatten(), layers.RMSNormalization(), layers.Dense(3, "softmax")),
    )


def ensemble_on_a_frozen_base():
    x, base = keras.Input([4]), _stack(layers.Dense(5), layers.BatchNormalization())
    base.layers[0].trainable = False
    features = layers.PReLU()(base(x, training=False))
    return keras.Model(x, layers.Average()([layers.Dense(3, "softmax")(features) for _ in "ab"]))


def block_called_twice():
    x, step = keras.Input([4]), keras.Input([4])
    block = keras.Model(step, layers.BatchNormalization()(layers.Dense(4, "tanh")(step)))
    return keras.Model(x, layers.Dense(3, "softmax")(block(block(x))))


def layer_shared_by_two_blocks():
    x, shared = keras.Input([4]), layers.Dense(4, "tanh")
    left, right = _stack(shared, layers.Dense(2)), _stack(layers.Dense(4), shared)
    return keras.Model(x, layers.Dense(3, "softmax")(ops.concatenate([left(x), right(x)], 1)))


def named_ends():
    x = keras.Input([4, 1], name="row")
    masked = layers.GRU(3)(layers.Masking()(ops.relu(x)))
    return keras.Model({"row": x}, {"class": layers.Dense(3, "softmax")(masked)})


def with_lora():
    model = _stack(layers.Dense(5, "tanh"), layers.Dense(3, "softmax"))
    model.layers[0].enable_lora(2, b_initializer="glorot_uniform")
    return model


class Joined(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.norm = layers.Dense(5), layers.BatchNormalization(momentum=0.5)
        self.last = layers.Dense(3)

    def call(self, x, training=True):
        return ops.softmax(self.last(self.norm(self.hidden(x), training=training)))


class Branching(Joined):
    def __init__(self):
        super().__init__()
        self.scale = self.add_weight((), "ones")

    def call(self, x, training=False):
        hidden = self.norm(self.hidden(x)) * self.scale
        self.add_loss(tf.reduce_mean(tf.abs(hidden)))
        hidden = ops.cond(ops.max(hidden) > 0, lambda: ops.tanh(hidden), lambda: hidden)
        return tf.nn.softmax(self.last(2 * hidden if training else hidden))


def one_sigmoid():
    return _stack(layers.Dense(5, "tanh"), layers.Dense(1, "sigmoid"))


def one_logit():
    return _stack(layers.Dense(5, "tanh"), layers.Dense(1))


def unit_columns():
    unit = keras.constraints.UnitNorm()
    return _stack(layers.Dense(5, kernel_constraint=unit), layers.Dense(3, kernel_constraint=unit))
