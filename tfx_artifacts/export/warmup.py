"""TF Serving's warm-up requests. They leave with the model, so their rows are made up."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2

from keras_models.experts.budgets import UNLIMITED
from tfx_artifacts.export.saved_model import EXTRA

_FILE = f"{EXTRA}/tf_serving_warmup_requests"


def write(functions: Mapping[str, Any], version: Path) -> None:
    """One request for each signature, with one row of zeros and empty strings."""
    specs = functions["serving_default"].structured_input_signature[1]
    row = {name: tf.zeros([1, *spec.shape[1:]], spec.dtype) for name, spec in specs.items()}
    (version / EXTRA).mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(version / _FILE)) as writer:
        known = {**row, **functions["route"](**row)} if "route" in functions else row
        known = {"budget": tf.constant([UNLIMITED], tf.int64), **known}
        for signature, function in functions.items():
            log = prediction_log_pb2.PredictionLog()
            request = log.predict_log.request
            request.model_spec.signature_name = signature
            for name, spec in function.structured_input_signature[1].items():
                tensor = known.get(name, tf.zeros([1], spec.dtype))
                request.inputs[name].CopyFrom(tf.make_tensor_proto(tensor.numpy()))
            writer.write(log.SerializeToString(deterministic=True))


def read(version: Path) -> Iterator[predict_pb2.PredictRequest]:
    if (version / _FILE).exists():
        for record in tf.data.TFRecordDataset(str(version / _FILE)).as_numpy_iterator():
            yield prediction_log_pb2.PredictionLog.FromString(record).predict_log.request
