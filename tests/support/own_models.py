"""Models as a user would write them."""

import keras
import tensorflow as tf
import tf_keras

WIDTH = 6


def legacy(input_shape, num_classes):
    layers = tf_keras.layers
    return tf_keras.Sequential(
        [
            tf_keras.Input(input_shape),
            layers.Flatten(),
            layers.Dense(32, trainable=False),
            layers.BatchNormalization(momentum=0.5),
            layers.Dropout(0.1),
            layers.Dense(num_classes, "softmax", kernel_regularizer="l2"),
        ]
    )


class _Squash(keras.layers.Layer):
    def call(self, x):
        return tf.tanh(x)


class Subclassed(keras.Model):
    def __init__(self, classes):
        super().__init__()
        self.parts = [keras.layers.Dense(WIDTH), _Squash(), keras.layers.Dense(classes)]

    def call(self, x):
        return self.parts[2](self.parts[1](self.parts[0](x)))


def few_words(input_shape):
    layers = [keras.layers.Embedding(100, 2), keras.layers.GlobalAveragePooling1D()]
    return keras.Sequential([keras.Input(input_shape), *layers])


def broken():
    return 1 / 0
