"""An export takes each column as an input, although it was traced with matrices."""

import numpy as np
import pytest
import tensorflow as tf

from keras_models.preprocessing.columns import Unstacked
from keras_models.preprocessing.encoders import Encoder
from tfx_artifacts.export.session import Session
from tfx_artifacts.export.signatures import StoredParameters
from tfx_artifacts.export.writer import write_saved_model

NUMBER = {"type": "number", "mean": 0.0, "scale": 1.0, "flag_missing": False}
CATEGORY = {"type": "category", "vocabulary": ["a", "b"]}
# The columns are not in the order of their names, most of which TensorFlow gives to nodes too.
COLUMNS = {
    "stack": (NUMBER, np.float32([1, 2])),
    "unknown": (CATEGORY, np.array(["a", "b"])),
    "identity": (NUMBER, np.float32([3, 4])),
    "concat": (CATEGORY, np.array(["b", "c"])),
    "default_stack": (NUMBER, np.float32([5, 6])),
}


def write(folder, features):
    """Exports signatures that return the encoded rows times 2, and the last column as it came."""
    encoder = Encoder(features)
    servable = StoredParameters(encoder, [np.float32(2)])

    def answer(weights, stacked):
        last = Unstacked(encoder.columns, stacked)[features[-1]["input"]]
        return {"x": weights[0] * encoder.encode_stacked(stacked), "last": last}

    for name in ("serving_default", "serving"):
        servable.add(name, answer, encode=lambda stacked: stacked)
    write_saved_model(servable, folder, {})
    return tf.saved_model.load(str(folder))


def as_tf_serving(folder, name, inputs):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        signature = tf.compat.v1.saved_model.load(session, ["serve"], folder).signature_def[name]
        feeds = {tensor.name: inputs[key] for key, tensor in signature.inputs.items()}
        return session.run({key: tensor.name for key, tensor in signature.outputs.items()}, feeds)


def test_each_column_reaches_its_place_however_the_export_is_run(tmp_path):
    loaded = write(tmp_path, [{"input": name, **kind} for name, (kind, _) in COLUMNS.items()])
    inputs = {name: cells for name, (_, cells) in COLUMNS.items()}
    session, signature = Session(tmp_path), loaded.signatures["serving"]
    for found in (
        signature(**inputs),
        session.run("serving", inputs),
        as_tf_serving(str(tmp_path), "serving", inputs),
    ):
        assert np.array(found["x"]).tolist() == [[2, 6, 10, 2, 0, 0, 2], [4, 8, 12, 0, 2, 0, 0]]
        assert np.array(found["last"]).tolist() == [5, 6]
    assert signature.structured_input_signature[1] == {
        name: tf.TensorSpec([None], tf.constant(cells).dtype, name)
        for name, cells in inputs.items()
    }
    assert session.definitions["serving_default"].inputs["stack"].name == "serving_default_stack:0"
    for name in ("identity", "concat"):
        with pytest.raises(tf.errors.InvalidArgumentError, match="the same number of rows"):
            signature(**{**inputs, name: inputs[name][:1]})


def test_a_lone_column_needs_no_name_and_the_loaded_model_can_be_saved_again(tmp_path):
    loaded = write(tmp_path, [{"input": "dose", **NUMBER}])
    tf.saved_model.save(loaded, again := str(tmp_path / "again"), loaded.signatures)
    for model in (loaded, tf.saved_model.load(again)):
        assert model.signatures["serving"](tf.constant([3.0]))["x"].numpy().tolist() == [[6]]
