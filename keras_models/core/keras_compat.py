"""Every use of Keras's private API. Check each one when the pinned version changes."""

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_models.core.tensorflow_compat import check_version, variable_as_tensor

check_version("keras", keras.__version__)
# Held while a model's variables or layers are patched. That happens only while a graph is traced,
# so finished graphs still run in parallel. There is one lock because models can share layers.
LOCK = threading.RLock()


def all_layers(model: keras.Model) -> list[keras.layers.Layer]:
    """Returns the model and every layer in it, at any depth."""
    return list(model._flatten_layers())


def own_weights(layer: keras.layers.Layer, *, trainable_only: bool = False) -> list[tf.Variable]:
    """Returns a layer's weights without its sublayers', in an order that freezing keeps."""
    return [*layer._trainable_weights, *(() if trainable_only else layer._non_trainable_weights)]


def all_outputs(layer: keras.layers.Layer) -> list[Any]:
    """Returns the symbolic outputs of every call of `layer`."""
    return tf.nest.flatten([node.outputs for node in layer._inbound_nodes])


def logits_of(outputs: tf.Tensor) -> tf.Tensor:
    """Returns the input of the softmax activation that made `outputs`, or else `outputs`."""
    return getattr(outputs, "_keras_logits", outputs)


@contextlib.contextmanager
def using_weights(pairs: Iterable[tuple[tf.Variable, Any]]) -> Iterator[None]:
    """Makes each variable stand for its value while a model is traced. Keras 2 has no stateless
    call, and TFF's `functional_model_from_keras` refuses batch norm."""
    with LOCK, contextlib.ExitStack() as stack:
        for variable, value in pairs:
            stack.enter_context(variable_as_tensor(variable, tf.convert_to_tensor(value)))
        yield


@contextlib.contextmanager
def using_seeds(model: keras.Model, seed_of: Callable[[int], tf.Tensor]) -> Iterator[None]:
    """Gives the model's n-th random draw `seed_of(n)`. Keras's stateless mode repeats one mask."""
    draws = itertools.count()
    stateless = {
        "_rng_type": "stateless",
        "_built": True,
        "make_seed_for_stateless_op": lambda: seed_of(next(draws)),
    }
    with contextlib.ExitStack() as stack:
        for layer in all_layers(model):
            if hasattr(layer, "_random_generator"):
                stack.enter_context(patched(layer._random_generator, **stateless))
        yield


@contextlib.contextmanager
def without_keras_seed() -> Iterator[None]:
    """Hides the generator that `keras.utils.set_random_seed` made, so that unseeded initializers
    draw their seeds from Python's."""
    with contextlib.ExitStack() as stack:
        for library in ("keras", "tf_keras"):
            if backend := sys.modules.get(f"{library}.src.backend"):
                stack.enter_context(patched(backend._SEED_GENERATOR, generator=None))
        yield


def computing_in(
    layer: keras.layers.Layer, dtype: tf.DType, **attributes: object
) -> contextlib.AbstractContextManager[None]:
    """Patches `attributes` into a layer, and makes it accept inputs of `dtype`."""
    return patched(layer, _compute_dtype_object=dtype, **attributes)


@contextlib.contextmanager
def patched(target: object, **attributes: object) -> Iterator[None]:
    """Sets attributes for the length of the block, bypassing Keras's attribute tracking."""
    current = vars(target)
    original = {name: current[name] for name in attributes if name in current}
    current.update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - original.keys():
            del current[name]
        current.update(original)
