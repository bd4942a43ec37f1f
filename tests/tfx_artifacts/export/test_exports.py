import re

import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import config_pb2
from tensorflow_serving.apis import prediction_log_pb2
from tensorflow_serving.config import model_server_config_pb2

import pipelines
from keras_models.base.errors import InputError
from pipelines.reports.model_card import model_card
from support import files, processes
from support.serving import ROWS
from tfx_artifacts.export import saved_model, writer


def test_there_is_a_warm_up_request_without_real_rows_for_each_signature(routed_model):
    records = tf.data.TFRecordDataset(
        str(routed_model / "1/assets.extra/tf_serving_warmup_requests")
    )
    logs = [prediction_log_pb2.PredictionLog.FromString(one.numpy()) for one in records]
    requests = {
        log.predict_log.request.model_spec.signature_name: log.predict_log.request for log in logs
    }
    assert sorted(requests) == saved_model.Export(routed_model).manifest["signatures"]
    for request in requests.values():
        assert [tf.make_ndarray(request.inputs[name]).tolist() for name in ROWS] == [
            [0],
            [0],
            [b""],
        ]


def test_the_graph_checks_shapes_that_tf_serving_does_not(routed_model):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        graph = tf.compat.v1.saved_model.load(session, ["serve"], str(routed_model / "1"))
        signature = graph.signature_def["serving_default"]
        feeds = [signature.inputs[name].name for name in ROWS]
        options = config_pb2.CallableOptions(feed=feeds, fetch=[signature.outputs["label"].name])
        run = session._make_callable_from_options(options)  # past Python's own checks
        age, dose, ward = ROWS.values()
        assert len(run(age, dose, ward)[0]) == 4
        for inputs in (
            (age, dose, ward[:1]),
            (age[:, None], dose[:, None], ward[:, None]),
            (age, dose, ward[0, ...]),
        ):
            with pytest.raises(tf.errors.InvalidArgumentError, match=r"the shape \[rows\], with"):
                run(*inputs)


def test_a_model_that_calls_python_is_refused(tmp_path):
    servable = tf.Module()
    function = tf.function(lambda x: tf.numpy_function(abs, [x], tf.float32), autograph=False)
    servable.functions = {"serving_default": function.get_concrete_function(tf.TensorSpec([None]))}
    with pytest.raises(InputError, match="calls Python"):
        writer.write_saved_model(servable, tmp_path, {})


def test_the_model_card_has_the_figures_and_no_client_or_path_leaves(routed_model, routed_run):
    card = (routed_model / "1" / saved_model.MODEL_CARD).read_text()
    assert re.findall(r"^## (\w+)", card, re.MULTILINE) == [
        "Data",
        "Method",
        "Figures",
        "Privacy",
        "Limits",
    ]
    assert re.search(
        rf"unseen_clients .* {pipelines.inspect(routed_run)['summary']['accuracy']:.1%}", card
    )
    everything = b"".join(files.snapshot(routed_model / "1").values())
    assert not any(one.encode() in everything for one in ("Zürich", "a/b", str(routed_run.parent)))


def test_users_words_stay_text_in_the_model_card(routed_model, routed_run):
    export = {**saved_model.Export(routed_model).manifest, "label": "<b>[a](b)|\n# c"}
    assert r"predicts \<b\>\[a\](b)\| # c:" in model_card(
        export, pipelines.inspect(routed_run), None, None
    )


def test_the_config_for_tf_serving_is_one():
    text = (processes.ROOT / "examples" / "tf_serving" / "models.config").read_text()
    (model,) = text_format.Parse(
        text, model_server_config_pb2.ModelServerConfig()
    ).model_config_list.config
    assert model.model_version_policy.latest.num_versions == 1
