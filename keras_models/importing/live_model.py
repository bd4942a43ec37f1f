"""Turns a Keras model that a Python caller holds into a named function that copies it."""

import json
import re

import keras

from keras_models.base import live
from keras_models.core import checks
from keras_models.core.keras_compat import all_layers
from keras_models.core.topology import is_subclassed, library_of

_TOKEN = r'"(?:[^"\\]|\\.)*"|\d+'  # of JSON: a string or a whole number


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

    classes = [type(layer) for layer in all_layers(model)]
    architecture = live.digest_of([_configuration(model), classes])
    return live.named(copy, "model", f"{architecture}.{live.digest_of(weights)}")


def _configuration(model: keras.Model) -> str:
    """Numbers the names and ids that Keras makes up, which differ each time a model is built."""
    text = json.dumps(model.get_config(), default=str)
    made_up = re.findall(rf'"(?:name|shared_object_id)": ({_TOKEN})', text)
    numbers = {token: f"#{number}" for number, token in enumerate(dict.fromkeys(made_up))}
    return re.sub(_TOKEN, lambda token: numbers.get(token[0], token[0]), text)
