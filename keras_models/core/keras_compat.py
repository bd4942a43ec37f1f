"""Reads the structure of a Keras 3 or Keras 2 model, where neither has a public way to."""

import contextlib
import importlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_models.base.errors import InputError
from keras_models.base.tff_compat import tensorflow_with_keras_2

if keras.backend.backend() != "tensorflow":
    raise InputError(
        f"Keras runs on {keras.backend.backend()}, and fedweave needs it on TensorFlow. Set "
        "KERAS_BACKEND=tensorflow before Keras is imported."
    )
# Held while a model's variables or layers are patched. That happens only while a graph is traced,
# so finished graphs still run in parallel. There is one lock because models can share layers.
LOCK = threading.RLock()


def is_keras_2(layer: object) -> bool:
    """Says whether a layer or a model is one of `tf_keras`, without importing that."""
    return any(base.__module__.startswith("tf_keras.") for base in type(layer).__mro__)


def all_layers(model: keras.Model) -> list[keras.layers.Layer]:
    """Returns the model and every layer in it, depth first and in order."""
    if is_keras_2(model):
        return list(model._flatten_layers())
    inner = itertools.chain(*map(all_layers, model._layers))  # Keras 3's own list is reversed
    return list({id(layer): layer for layer in (model, *inner)}.values())


def bare_operations(model: keras.Model) -> list[keras.Operation]:
    """Returns the steps of a Keras 3 model that are no layers, such as `x + y`."""
    steps = (op for layer in all_layers(model) for op in getattr(layer, "operations", ()))
    bare = (op for op in steps if not isinstance(op, keras.layers.Layer))
    return [op for op in bare if type(op).__name__ != "ConvertToTensor"]  # `replay` adds these


def operation_named(name: str) -> type[keras.Operation] | None:
    """Finds the class behind one of `keras.ops`' functions of NumPy or of neural networks."""
    kind = getattr(keras.src.ops.numpy, name, None) or getattr(keras.src.ops.nn, name, None)
    return kind if isinstance(kind, type) and issubclass(kind, keras.Operation) else None


def own_weights(layer: keras.layers.Layer, *, trainable_only: bool = False) -> list[Any]:
    """Returns a layer's weights without its sublayers'. Freezing changes neither their order nor
    which count as trainable here."""
    if is_keras_2(layer):
        trainable, others = layer._trainable_weights, layer._non_trainable_weights
    else:
        trainable, others = layer._trainable_variables, layer._non_trainable_variables
    return [*trainable, *(() if trainable_only else others)]


def all_outputs(layer: keras.layers.Layer) -> list[Any]:
    """Returns the symbolic outputs of every call of `layer`."""
    return tf.nest.flatten([node.outputs for node in layer._inbound_nodes])


def functional(model: keras.Model) -> keras.Model:
    """Returns the functional model that a Keras 3 `Sequential` wraps, or else `model`."""
    return getattr(model, "_functional", model)


def input_in(model: keras.Model, layer: keras.layers.Layer) -> Any:
    """Returns the symbolic input of `layer`'s last call in `model`, not in any other model."""
    nodes_in_model = {
        id(node) for nodes in functional(model)._nodes_by_depth.values() for node in nodes
    }
    last = [node for node in layer._inbound_nodes if id(node) in nodes_in_model][-1]
    return (
        last.input_tensors if is_keras_2(layer) else (last.arguments.args or last.input_tensors)[0]
    )


def inherit_training(model: keras.Model) -> None:
    """Makes the calls that were recorded with `training=None` follow the model's `training`. Keras
    2 does that by itself, and Keras 3 would take None for the answer."""
    for node in itertools.chain(*model._nodes_by_depth.values()):
        if not is_keras_2(model) and node.arguments.kwargs.get("training", False) is None:
            del node.arguments.kwargs["training"]


def output_layer(model: keras.Model) -> keras.layers.Layer:
    return model.outputs[0]._keras_history[0]


def symbolic_losses(model: keras.Model) -> list[keras.layers.Layer]:
    """Returns the layers that Keras 2's `model.add_loss(tensor)` made. Each one's input is a
    loss."""
    return [
        layer for layer in model.layers if is_keras_2(layer) and type(layer).__name__ == "AddLoss"
    ]


def callable_losses(layer: keras.layers.Layer) -> list[Callable[[], tf.Tensor | None]]:
    """Returns a Keras 2 layer's weight regularizers and `add_loss` functions, without its
    sublayers'. Keras 3 keeps a regularizer on its weight, and takes no functions."""
    return list(layer._callable_losses) if is_keras_2(layer) else []


def logits_of(outputs: tf.Tensor) -> tf.Tensor:
    """Returns the input of the softmax activation that made `outputs`, or else `outputs`."""
    return getattr(outputs, "_keras_logits", outputs)


def sharing_objects(library: Any) -> contextlib.AbstractContextManager[object]:
    """Keeps a layer that two nested models share as one layer, while a config is made or read."""
    return library.src.saving.serialization_lib.ObjectSharingScope()


def building_keras_2() -> contextlib.AbstractContextManager[None]:
    """Lets `tf_keras` build its `SpectralNormalization`, which takes `tf.keras` for Keras 2."""
    module = importlib.import_module("tf_keras.src.layers.normalization.spectral_normalization")
    return patched(module, tf=tensorflow_with_keras_2())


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
