import numpy as np
import pytest
import tensorflow as tf
import tree

import pipelines
from keras_models.architectures.spec import ModelSpec
from keras_models.core.network import Network
from keras_models.core.structures import size_in_bytes
from keras_models.experts.routing import Routing
from keras_models.predictors.routed import RoutedExperts
from keras_models.predictors.single import SingleModel
from keras_models.predictors.slim import slim
from keras_models.preprocessing.encoders import Encoder
from pipelines.data.dataset import raw_inputs
from pipelines.data.unlabelled import read_unlabelled
from support import files, models
from tfx_artifacts.export import saved_model, writer

IMAGES = [{"input": "inputs", "type": "image", "shape": [8, 8, 1]}]


def built_in_only(content):
    interpreter = tf.lite.Interpreter(model_content=content)
    assert not any(op["op_name"].startswith("Flex") for op in interpreter._get_ops_details())
    return interpreter.get_signature_runner("serving_default")


def test_a_slim_export_answers_its_device_as_the_whole_one_does(routed_run, routed_model, tmp_path):
    rows = files.clinic_rows()
    device = files.write_csv(tmp_path / "device.csv", [rows[0], *rows[12::12]])
    whole = saved_model.Export(routed_model)
    cut = saved_model.Export(pipelines.export(routed_run, tmp_path / "slim", slim=device))
    inputs = raw_inputs(read_unlabelled(device, whole.manifest)[0], whole.manifest["features"])
    loaded, small = whole.load(), cut.load()
    expected = tree.map_structure(np.asarray, loaded.signatures["zero_shot"](**inputs))
    assert (
        cut.manifest["slim"]["experts"]
        == loaded.signatures["route"](**inputs)["experts"][0].numpy().tolist()
    )
    assert size_in_bytes(list(small.weights)) < size_in_bytes(list(loaded.weights))

    vocabulary = cut.manifest["features"][2]["vocabulary"]
    places = np.int32(
        [vocabulary.index(one) if one in vocabulary else -1 for one in inputs["ward"]]
    )
    lite = built_in_only((cut.path / saved_model.TFLITE).read_bytes())
    for found in (
        small.signatures["serving_default"](**inputs),
        lite(**{**inputs, "ward": places}),
    ):
        models.assert_close(np.array(found["probabilities"]), expected["probabilities"])
        for name in ("label", "class_id", "expert"):
            assert np.array(found[name]).tolist() == expected[name].tolist()


@pytest.mark.parametrize("top_k", [None, 1, 3])
def test_slim_image_models_agree_with_zero_shot_in_tflite(top_k, random):
    network = Network(ModelSpec("cnn-2-2-8", (8, 8, 1), 3).build())
    whole = SingleModel(network, adapt=True)
    if top_k:
        how = Routing(5, top_k, mix=False, gate_width=8, expert_layers=2 if top_k > 1 else None)
        whole = RoutedExperts(network, network, how, adapt=True)
    parameters = tree.map_structure(
        lambda spec: random.normal(0, 0.4, spec.shape).astype(np.float32), whole.parameter_spec
    )
    parameters.fixed["label_mix"] = np.float32([0.6, 0.3, 0.1])
    images = random.integers(256, size=[30, 8, 8, 1], dtype=np.uint8)
    x = Encoder(IMAGES).encode({"inputs": images})
    expected = tf.function(whole.zero_shot, autograph=False)(parameters, x)
    lite = built_in_only(writer.to_tflite(IMAGES, *slim(whole, parameters, x), ["a", "b", "c"]))
    for rows in (1, 30):
        found = lite(inputs=images[:rows])
        for name, tensor in expected.items():
            models.assert_close(found[name], tensor.numpy()[:rows], 1e-4)
