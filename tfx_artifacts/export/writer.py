"""Writes a servable as a SavedModel, with TF Serving's warm-up requests and a manifest."""

import errno
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from keras_models.base.errors import InputError
from keras_models.core.checks import PYTHON_OPS, all_nodes
from keras_models.experts.budgets import UNLIMITED
from tfx_artifacts.export.saved_model import EXTRA, WARMUP
from tfx_artifacts.store import folders

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.EIO)


def save(servable: Any, folder: Path, description: dict[str, Any]) -> None:
    """Fills `folder` with an export. Its manifest holds `description`."""
    functions = dict(servable.functions)
    for function in functions.values():
        if python_ops := {node.op for node in all_nodes(function)} & PYTHON_OPS:
            raise InputError(
                f"The model calls Python ({python_ops.pop()}), which a SavedModel can't hold. "
                "Write that step in TensorFlow ops."
            )
    try:
        tf.saved_model.save(servable, str(folder), functions)
        _write_warmup_requests(functions, folder)
    except tf.errors.OpError as error:
        for number in _DISK_ERRORS:  # TensorFlow ends its message with the system's
            if f"; {os.strerror(number)}" in error.message:
                raise OSError(number, os.strerror(number), str(folder)) from None
        raise
    manifest = {
        **description,
        "signatures": sorted(functions),
        "familiarity": ["is_familiar", "familiar"] if "is_familiar" in functions else None,
        # TensorFlow checks the variables itself.
        "sha256": folders.checksums(folder, [folder / "saved_model.pb"]),
    }
    folders.write_manifest(folder / EXTRA, "export", manifest)


def _write_warmup_requests(functions: Mapping[str, Any], folder: Path) -> None:
    """Writes a request for each signature. They leave with the model, so their row is made up."""
    specs = functions["serving_default"].structured_input_signature[1]
    row = {name: tf.zeros([1, *spec.shape[1:]], spec.dtype) for name, spec in specs.items()}
    route = functions["route"](**row) if "route" in functions else {}
    inputs = {"budget": tf.constant([UNLIMITED], tf.int64), **row, **route}
    (folder / EXTRA).mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(folder / WARMUP)) as writer:
        for signature, function in functions.items():
            log = prediction_log_pb2.PredictionLog()
            request = log.predict_log.request
            request.model_spec.signature_name = signature
            for name, spec in function.structured_input_signature[1].items():
                tensor = inputs.get(name, tf.zeros([1], spec.dtype))
                request.inputs[name].CopyFrom(tf.make_tensor_proto(tensor.numpy()))
            writer.write(log.SerializeToString(deterministic=True))
