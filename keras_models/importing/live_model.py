"""Turns a Keras model that a Python caller holds into a named function that copies it."""

from typing import Any

import keras

from keras_models.base import live
from keras_models.core import checks
from keras_models.core.keras_compat import all_layers
from keras_models.core.topology import is_subclassed, library_of


def named_model(model: keras.Model) -> str:
    """Returns a `live` name. Training starts from the weights of now, and never changes `model`."""
    checks.warn_of_own_training(model, "The model")
    weights = model.get_weights() if model.built else []

    def copy(input_shape: tuple[int, ...]) -> keras.Model:
        if is_subclassed(model) and not hasattr(model, "add"):  # an unbuilt Sequential has `add`
            twin = type(model).from_config(model.get_config())
        else:
            twin = library_of(model).models.clone_model(model)
        if weights and not twin.built:
            twin(keras.ops.zeros([1, *input_shape]))
        if weights:
            twin.set_weights(weights)
        return twin

    layers = [(type(layer).__name__, _settings(layer)) for layer in all_layers(model)[1:]]
    architecture = live.digest_of([layers, [array.shape for array in weights]])
    return live.named(copy, "model", f"{architecture}.{live.digest_of(weights)}")


def _settings(layer: keras.layers.Layer) -> dict[str, Any]:
    """Leaves out the names that Keras makes up, which differ each time that a model is built."""
    is_container = hasattr(layer, "layers")
    config = {} if is_container else layer.get_config()
    return {key: value for key, value in config.items() if key != "name" and key != "layer"}
