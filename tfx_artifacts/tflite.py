"""A slim model as a TFLite file that uses only built-in ops."""

import tempfile
from collections.abc import Sequence
from typing import Any
from unittest import mock

import tensorflow as tf

from keras_models.encoders import Encoder
from keras_models.inference import Parameters, Predictor
from keras_models.network import Network, Weights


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
        class_id = tf.argmax(prediction["probabilities"], axis=1)
        return {**prediction, "class_id": class_id, "label": tf.gather(list(classes), class_id)}

    with mock.patch.object(Network, "infer", _at_once), tempfile.TemporaryDirectory() as folder:
        traced = tf.function(serve, autograph=False)
        function = traced.get_concrete_function(**specs, **(encoder.input_spec if encoder else {}))
        tf.saved_model.save(tf.Module(), folder, function)
        return tf.lite.TFLiteConverter.from_saved_model(folder).convert()


def _at_once(network: Network, weights: Weights, x: tf.Tensor, part: str = "logits") -> tf.Tensor:
    """`Network.infer` collects batches in a list of tensors, for which TFLite has no op."""
    return getattr(network(weights, x), part)
