"""Finds the parts of a Sequential or functional model, and builds models from its layers."""

import importlib
import logging
from types import ModuleType
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from keras_models.base.errors import InputError
from keras_models.core import keras_compat

_log = logging.getLogger("fedweave")
Symbolic: TypeAlias = Any  # a `KerasTensor` of either library


def require_one_input(model: keras.Model) -> None:
    require_one_output(model)
    if len(model.inputs) != 1:
        raise InputError("Here the model must have one input. Join its inputs into one.")


def require_one_output(model: keras.Model) -> None:
    if not has_inputs(model) or len(model.outputs) != 1 or not model.weights:
        raise InputError(
            "The model must be a Keras Sequential or functional model with one output and some "
            "weights. Start it with keras.Input(shape)."
        )


def library_of(model: keras.Model) -> ModuleType:
    """Returns the module that the model was built with: `keras` or `tf_keras`."""
    return named_library("tf_keras" if keras_compat.is_keras_2(model) else "keras")


def named_library(name: str) -> ModuleType:
    """Returns the module `keras` or `tf_keras`. It imports no other, whatever a file names."""
    return keras if name == "keras" else importlib.import_module("tf_keras")


def has_inputs(model: keras.Model) -> bool:
    """Says whether the model has inputs. A subclassed one, or an unbuilt `Sequential`, has none."""
    return bool(getattr(model, "inputs", None))


def is_subclassed(layer: keras.layers.Layer) -> bool:
    """Says whether `layer` is a model whose layers are joined by its own `call`."""
    return hasattr(layer, "train_step") and not has_inputs(layer)


def row_shape(x: Symbolic) -> tuple[Any, ...]:
    """Returns a shape without its first axis. An unknown size is None."""
    return tuple(x.shape[1:])


def replay(model: keras.Model, *inputs: Symbolic) -> Symbolic:
    """Calls a model's layers on new inputs. Unlike `model(x)`, this keeps the layers apart."""
    graph = keras_compat.functional(model)
    return tf.nest.flatten(graph.call(tf.nest.pack_sequence_as(graph.input, inputs)))[0]


def head_of(model: keras.Model) -> keras.layers.Layer:
    """Returns the last layer with weights on the way to the output, or the one marked as head."""
    if head := getattr(model, "fedweave_head", None):
        return head
    if keras_compat.symbolic_losses(model):  # a loss may have layers
        model = library_of(model).Model(model.inputs[0], model.outputs[0])
    return [layer for layer in model.layers if layer.weights][-1]


def rewire(source: keras.Model, inputs: Symbolic, outputs: Symbolic) -> keras.Model:
    """Builds a model on the latest call of `source`'s layers. Unlike `keras.Model`, it keeps the
    losses from Keras 2's `source.add_loss`."""
    model = library_of(source).Model(inputs, outputs)
    for loss in keras_compat.callable_losses(source):
        model.add_loss(loss)
    for layer in keras_compat.symbolic_losses(source):
        same_graph = inputs is source.inputs[0]
        model.add_loss(
            keras_compat.input_in(source, layer) if same_graph else layer.get_input_at(-1)
        )
    return model


def without_head(source: keras.Model, outputs: Symbolic) -> keras.Model:
    """Builds a model from `source`'s input to `outputs`, which don't depend on its head."""
    model, head = rewire(source, source.inputs[0], outputs), head_of(source)
    if head not in model.layers and not keras_compat.callable_losses(model):
        return model
    bare = library_of(source).Model(source.inputs[0], outputs)
    if head in bare.layers:
        return model
    _log.warning(
        "%s is used without its head, %r, so the losses from its add_loss are left out.",
        source.name,
        head.name,
    )
    return bare


def with_architecture(model: keras.Model, architecture: str | None) -> keras.Model:
    """Names a model's architecture. Models with the same name differ only in their weights."""
    model.fedweave_architecture = architecture
    return model


def architecture_of(model: keras.Model) -> str | None:
    """Returns the name that `with_architecture` gave, or None for a user's model."""
    return getattr(model, "fedweave_architecture", None)
