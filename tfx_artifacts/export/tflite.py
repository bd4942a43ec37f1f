"""A slim model as a TFLite file that uses only built-in ops."""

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
    """TFLite can't trim or lower-case text, so a category is given as its place in the
    `vocabulary`, or as -1 if it is not there. Other inputs are the SavedModel's."""
    categories = [feature for feature in features if feature["type"] == "category"]
    others = [feature for feature in features if feature["type"] != "category"]
    encoder = Encoder(others) if others else None
    specs = {one["input"]: tf.TensorSpec([None], tf.int32, one["input"]) for one in categories}

    def serve(**inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        hot = [tf.one_hot(inputs.pop(one["input"]), len(one["vocabulary"])) for one in categories]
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
