"""Converts a slim model to a TFLite file that uses only built-in ops."""

import re
import tempfile
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_models.base.errors import InputError
from keras_models.core.network import without_batching
from keras_models.core.tensorflow_compat import ConverterError
from keras_models.predictors.base import Parameters, Predictor
from keras_models.preprocessing.encoders import Encoder


def convert(
    features: list[dict[str, Any]],
    predictor: Predictor,
    parameters: Parameters,
    classes: Sequence[str],
) -> bytes:
    """Returns the file's content.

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
        return predictor.network.task.export_outputs(prediction, tf.constant(list(classes)))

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
