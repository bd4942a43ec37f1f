"""Writes a run's single model as a `.keras` file, which holds only built-in layers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_models.base.errors import InputError
from keras_models.core.network import Network
from keras_models.core.structures import Weights
from keras_models.core.topology import library_of, replay, rewire
from keras_models.importing import keras_config
from tfx_artifacts.store import keras_files


def write(network: Network, weights: Weights, description: Mapping[str, Any], path: Path) -> None:
    """Writes a model that takes pixels from 0 to 255, or a table's encoded rows, and that gives
    probabilities, or numbers in the targets' units. `description` goes into its metadata.json."""
    network.set_weights(weights)
    model = _with_raw_inputs_and_outputs(network, weights)
    try:
        config = keras_config.to_config(model)
        keras_config.from_config(config, library_of(model), "the model")
    except (InputError, NotImplementedError, TypeError, ValueError):
        raise InputError(
            "The model has layers that are not built into Keras, which could not load it from a "
            ".keras file. Pass a folder for --out, to get a SavedModel."
        ) from None
    keras_files.save(model, config, path, {"fedweave": description})


def _with_raw_inputs_and_outputs(network: Network, weights: Weights) -> keras.Model:
    inner, task, library = network.model, network.task, library_of(network.model)
    shape = network.input_spec.shape[1:]
    x = inputs = library.Input(tuple(shape), name="pixels" if shape.rank == 3 else "rows")
    if shape.rank == 3:
        x = library.layers.Rescaling(1 / 255, -0.5, name="centred_pixels")(x)
    outputs = replay(inner, x)
    rows = network.example_rows()
    logits = network(weights, rows).logits
    direct = np.asarray(inner(rows, training=False))
    gives_logits = direct.shape == logits.shape and np.allclose(direct, logits, atol=1e-4)
    if task.activation is None or gives_logits:
        outputs = task.output_layer(library.layers)(outputs)
    return rewire(inner, inputs, outputs)
