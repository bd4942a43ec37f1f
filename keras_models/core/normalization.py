"""Keras's `Normalization` computes with copies that `adapt` made, and not with its weights."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import keras
import tensorflow as tf

from keras_models.core.keras_compat import all_layers, patched


def is_adapted(layer: keras.layers.Layer) -> bool:
    return hasattr(layer, "adapt_mean")


def refresh(model: keras.Model) -> None:
    """Makes the copies anew. Call it after assigning to a model's weights."""
    for layer in filter(is_adapted, all_layers(model)):
        layer.finalize_state()


@contextlib.contextmanager
def reading_weights(layers: Iterable[keras.layers.Layer]) -> Iterator[None]:
    """Makes each `Normalization` among `layers` read its weights while it is traced."""
    with contextlib.ExitStack() as stack:
        for layer in filter(is_adapted, layers):
            stack.enter_context(patched(layer, call=partial(_call, layer, layer.call)))
        yield


def _call(layer: keras.layers.Layer, call: Callable, inputs: tf.Tensor) -> tf.Tensor:
    mean = tf.reshape(layer.adapt_mean, layer.mean.shape)
    with patched(layer, mean=mean, variance=tf.reshape(layer.adapt_variance, mean.shape)):
        return call(inputs)
