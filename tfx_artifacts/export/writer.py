"""Writes a model as a SavedModel, a TFLite file or a `.keras` file."""

import errno
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from keras_models.adaptation.calibration import calibrated
from keras_models.base.errors import InputError
from keras_models.core.checks import PYTHON_OPS, all_nodes
from keras_models.core.network import Network, without_batching
from keras_models.core.structures import Weights
from keras_models.core.tensorflow_compat import ConverterError
from keras_models.core.topology import library_of, replay, rewire
from keras_models.experts.budgets import UNLIMITED
from keras_models.importing import keras_config
from keras_models.predictors.base import Parameters, Predictor
from keras_models.preprocessing.encoders import Encoder
from tfx_artifacts.export.saved_model import EXTRA, REBUILD, WARMUP
from tfx_artifacts.export.widening import widen
from tfx_artifacts.store import folders, keras_files

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.EIO)


def write_saved_model(
    servable: Any, folder: Path, description: dict[str, Any], rebuild: dict[str, Any] | None = None
) -> None:
    """Fills `folder` with a SavedModel, its warm-up requests and a manifest of `description`.
    `rebuild` is what a real site needs to build the model from its own code."""
    functions = dict(servable.functions)
    for function in functions.values():
        if python_ops := {node.op for node in all_nodes(function)} & PYTHON_OPS:
            raise InputError(
                f"The model calls Python ({python_ops.pop()}), which a SavedModel can't hold. "
                "Write that step in TensorFlow ops."
            )
    try:
        tf.saved_model.save(servable, str(folder), functions)
        widen(folder, servable.columns)
        _write_warmup_requests(functions, servable.columns.groups, folder)
    except tf.errors.OpError as error:
        for number in _DISK_ERRORS:  # TensorFlow ends its message with the system's
            if f"; {os.strerror(number)}" in error.message:
                raise OSError(number, os.strerror(number), str(folder)) from None
        raise
    checked = [folder / "saved_model.pb"]  # TensorFlow checks the variables itself
    if rebuild:
        checked.append(folder / REBUILD)
        folders.write_json(checked[-1], rebuild)
    manifest = {
        **description,
        "signatures": sorted(functions),
        "familiarity": ["is_familiar", "familiar"] if "is_familiar" in functions else None,
        "sha256": folders.checksums(folder, checked),
    }
    folders.write_manifest(folder / EXTRA, "export", manifest)


def _write_warmup_requests(
    functions: Mapping[str, Any], groups: Mapping[str, list[str]], folder: Path
) -> None:
    """Writes a request for each signature. They leave with the model, so their row is made up."""
    specs = functions["serving_default"].structured_input_signature[1]
    row = {name: tf.zeros([1, *spec.shape[1:]], spec.dtype) for name, spec in specs.items()}
    route = functions["route"](**row) if "route" in functions else {}
    inputs = {**row, **route}
    (folder / EXTRA).mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(folder / WARMUP)) as writer:
        for signature, function in functions.items():
            log = prediction_log_pb2.PredictionLog()
            request = log.predict_log.request
            request.model_spec.signature_name = signature
            for name, spec in function.structured_input_signature[1].items():
                tensor = inputs.get(name)
                # A column of text may be named like an input of `generate`, such as `tokens`.
                if tensor is None or tensor.dtype != spec.dtype:
                    is_budget = spec.dtype == tf.int64  # no other input has this type
                    tensor = np.array([UNLIMITED]) if is_budget else tf.zeros([1], spec.dtype)
                cells = np.asarray(tensor)
                proto = tf.make_tensor_proto(cells[:, 0] if name in groups else cells)
                for column in groups.get(name, [name]):
                    request.inputs[column].CopyFrom(proto)
            writer.write(log.SerializeToString(deterministic=True))


def to_tflite(
    features: list[dict[str, Any]],
    predictor: Predictor,
    parameters: Parameters,
    classes: Sequence[str],
) -> bytes:
    """Converts a slim model to a TFLite file that uses only built-in ops.

    TFLite can't trim or lower-case text, so a category is given as its index in the `vocabulary`,
    or as -1 if it is not there. The other inputs are those of the SavedModel.
    """
    categories = {
        feature["input"]: len(feature["vocabulary"])
        for feature in features
        if feature["type"] == "category"
    }
    others = [feature for feature in features if feature["type"] != "category"]
    encoder = Encoder(others) if others else None
    specs = {name: tf.TensorSpec([None], tf.int32, name) for name in categories}

    def serve(**inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        hot = [tf.one_hot(inputs.pop(name), size) for name, size in categories.items()]
        x = tf.concat([encoder.encode(inputs), *hot] if encoder else hot, axis=1)
        prediction = predictor.each_row(tf.nest.map_structure(tf.constant, parameters), x)
        prediction = predictor.task.with_inputs(prediction, inputs)
        return predictor.task.export_outputs(calibrated(prediction, {}), tf.constant(list(classes)))

    with without_batching():  # TFLite has no op for the tensor list that collects the batches
        traced = tf.function(serve, autograph=False)
        function = traced.get_concrete_function(**specs, **(encoder.input_spec if encoder else {}))
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(tf.Module(), folder, function)
        try:
            return tf.lite.TFLiteConverter.from_saved_model(folder).convert()
        except ConverterError as error:
            ops = ", ".join(sorted(set(re.findall(r"'tf\.(\w+)' op", str(error))))) or "its graph"
            raise InputError(
                f"TFLite's built-in ops can't express this model ({ops}). Export it without --slim."
            ) from None


def write_keras_file(
    network: Network, weights: Weights, description: Mapping[str, Any], path: Path
) -> None:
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
    notes = {"fedweave": description, keras_files.SITES: description.get("sites")}
    keras_files.save(model, config, path, notes)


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
