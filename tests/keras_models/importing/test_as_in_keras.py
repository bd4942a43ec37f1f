import dataclasses
import json
import pkgutil

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
import tf_keras
from keras import layers

from keras_models.architectures.spec import ModelSpec
from keras_models.base.errors import InputError
from keras_models.core import checks
from keras_models.core.keras_compat import building_keras_2
from keras_models.core.network import Network
from keras_models.core.topology import library_of
from keras_models.importing import keras_config, surgery
from keras_models.predictors.base import Parameters
from keras_models.predictors.single import SingleModel
from pipelines.loading.models import load_model
from pipelines.options.training import TrainOptions
from support import keras2_styles, keras_styles, models
from tff_algos import LocalOptions
from tff_algos.client.context import RoundConfig
from tff_algos.core.types import client_spec
from tff_algos.templates.averaging import supervised_update
from tfx_artifacts.store.upgrade import upgraded_rebuild

RATE = 0.3


def stack(*stacked, shape=(4,), **settings):
    keras = library_of(stacked[0])
    return keras.Sequential([keras.Input(shape, **settings), *stacked])


def as_stored(spec):
    return ModelSpec.from_json(json.loads(json.dumps(dataclasses.asdict(spec))))


def saved(predictor, parameters, folder):
    """Returns the predictor's rows function, from a SavedModel that holds no Keras object."""
    module, rows = tf.Module(), [predictor.network.input_spec]
    module.each_row = tf.function(lambda x: predictor.each_row(parameters, x), rows, False)
    tf.saved_model.save(module, str(folder))
    return tf.saved_model.load(str(folder)).each_row


IN_BOTH = ["penalised_and_constrained", "attending", "many_layers", "ensemble_on_a_frozen_base"]
IN_BOTH += ["layer_shared_by_two_blocks", "Joined", "Branching", "one_sigmoid", "one_logit"]
IN_KERAS_3 = ["normed_images", "block_called_twice", "named_ends", "with_lora"]


@pytest.mark.parametrize(
    ("module", "style"),
    [("keras2_styles", one) for one in IN_BOTH]
    + [("keras_styles", one) for one in IN_BOTH + IN_KERAS_3],
)
def test_a_client_steps_as_train_on_batch_does_and_an_export_predicts_as_keras(
    module, style, tmp_path
):
    name, classes = f"support.{module}:{style}", 2 if style.startswith("one_") else 3
    spec, model = load_model(ModelSpec(name, (4,), classes), TrainOptions())
    network, (x, y) = Network(model), models.rows(8, 0)
    start, y = network.get_weights(), y % classes
    theirs = pkgutil.resolve_name(name)()
    rows = {"attending": x[..., None], "named_ends": {"row": x[..., None]}}.get(style, x)
    theirs(rows, training=False)
    surgery.copy_weights(model, theirs, name) if style != "Branching" else theirs.set_weights(
        model.get_weights()
    )
    library = library_of(theirs)
    loss = "sparse_categorical_crossentropy"
    if classes == 2:
        loss = library.losses.BinaryCrossentropy(from_logits=style == "one_logit")
    optimizers = keras.optimizers if library is keras else library.optimizers.legacy
    theirs.compile(optimizers.SGD(RATE), loss, run_eagerly=True)
    labels = {"class": y} if style == "named_ends" else y
    their_loss = theirs.train_on_batch(rows, labels, return_dict=True)["loss"]

    @tff.tensorflow.computation(network.weight_spec, client_spec(network))
    def step(weights, client):
        training = RoundConfig(LocalOptions(learning_rate=RATE, local_epochs=1), 0)
        return supervised_update(network, weights, training.client_context(client, 0, network.task))

    done = step(start, {"id": tf.constant(0, tf.int64), "x": x, "y": y})
    models.assert_close(done.loss, their_loss)
    network.set_weights(done.weights)
    ours = sorted(model.get_weights(), key=lambda one: (one.shape, round(float(one.sum()), 3)))
    models.assert_close(
        ours, sorted(theirs.get_weights(), key=lambda one: (one.shape, round(float(one.sum()), 3)))
    )

    (expected,) = tf.nest.flatten(theirs.predict(rows, verbose=0))
    if classes == 2:
        second = tf.sigmoid(expected) if style == "one_logit" else expected
        expected = np.hstack([1 - second, second])
    predictor = SingleModel(Network(as_stored(spec).build(1)), adapt=False)
    exported = saved(predictor, Parameters(done.weights, {"label_mix": None}), tmp_path)
    models.assert_close(exported(x)["probabilities"].numpy(), expected)


@pytest.mark.parametrize("module", ["keras_styles", "keras2_styles"])
def test_a_subclassed_model_of_built_in_layers_is_stored_as_a_config_and_can_be_split(module):
    spec, model = load_model(ModelSpec(f"support.{module}:Joined", (4,), 3), TrainOptions())
    assert spec.config["class_name"] == "Functional"
    assert Network(model).split()[0].width == 5


def test_a_kernel_that_keras_3s_lora_froze_is_never_uploaded():
    assert [len(kind) for kind in Network(keras_styles.with_lora()).weight_spec] == [5, 0, 1]


def of_first_release(model, config=None):
    """Stores a spec as the first release did, and builds its network as a run of today does."""
    shape, classes = tuple(model.inputs[0].shape[1:]), model.outputs[0].shape[-1]
    spec = ModelSpec("old:model", shape, classes, config=config or keras_config.to_config(model))
    stored = {"predictor": {"kind": "single", "model": dataclasses.asdict(spec)}}
    network = Network(ModelSpec.from_json(upgraded_rebuild(stored)["predictor"]["model"]).build())
    network.model.set_weights(model.get_weights())
    return network


def test_a_lookup_layer_of_the_first_release_still_opens_unless_it_names_a_file():
    old, x = tf_keras.layers, np.float32([[5, 7, 9, 5]])
    lookup = old.IntegerLookup(vocabulary=[5, 7])
    model = stack(lookup, old.Embedding(3, 2), old.Flatten(), old.Dense(3))
    network = of_first_release(model)
    models.assert_close(network(network.get_weights(), x).logits, model(x).numpy())
    config = keras_config.to_config(model)
    config["config"]["layers"][1]["config"]["vocabulary"] = "words.txt"
    with pytest.raises(InputError, match="has a IntegerLookup"):
        of_first_release(model, config)


def test_spectral_normalization_of_the_first_release_still_predicts_and_trains(
    tmp_path, monkeypatch
):
    (tmp_path / "old.py").write_text(
        "import keras\n"
        "def model():\n"
        "    hidden = keras.layers.SpectralNormalization(keras.layers.Dense(5))\n"
        "    return keras.Sequential([keras.Input([4]), hidden, keras.layers.Dense(3)])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    old, x = tf_keras.layers, np.float32([[1, 2, 3, 4]])
    with building_keras_2():
        model = stack(old.SpectralNormalization(old.Dense(5)), old.Dense(3))
    # Keras 2 can't read this layer's config, so only the weights' shapes were stored.
    network = of_first_release(model, {"shapes": [list(weight.shape) for weight in model.weights]})
    weights = network.get_weights()
    models.assert_close(network(weights, x).logits, model(x).numpy())
    in_training = network(weights, x, tf.constant([0, 0], tf.int64)).logits
    models.assert_close(in_training, model(x, training=True).numpy())


def test_the_first_releases_stored_training_flag_no_longer_makes_predictions_random():
    x, layers = tf_keras.Input([4]), tf_keras.layers
    model = tf_keras.Model(x, layers.Dropout(0.5)(layers.Dense(99)(x), training=True))
    network = of_first_release(model)
    logits = network(network.get_weights(), np.float32([[9, 8, 7, 6]] * 2)).logits
    models.assert_same(logits[0], logits[1])


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        (lambda: layers.Rescaling(1 / 255), "raw"),
        (lambda: stack(layers.Rescaling(1 / 127.5, -1), layers.Dense(2), shape=(4, 4, 3)), "raw"),
        (lambda: layers.Lambda(keras.applications.resnet.preprocess_input), "raw"),
        (lambda: layers.Rescaling(2, -1), "unit"),
        (lambda: layers.Normalization(mean=0.45, variance=0.05), "unit"),
        (lambda: layers.Conv2D(2, 1, trainable=False), "unit"),
    ],
)
def test_the_pixel_range_follows_from_what_the_model_does_to_pixels(first, expected):
    model = stack(first(), layers.Flatten(), layers.Dense(2), shape=(4, 4, 3))
    assert surgery.usual_pixels(model, (4, 4, 3)) == expected


@pytest.mark.parametrize("layers", [layers, tf_keras.layers])
def test_a_strided_pointwise_convolution_on_few_channels_has_the_right_gradient(layers, random):
    network = Network(stack(layers.Conv2D(8, 1, 2, use_bias=False), shape=(8, 8, 5)), headless=True)
    weights = tf.nest.map_structure(tf.constant, network.get_weights())
    x = tf.constant(random.normal(size=(6, 8, 8, 5)), tf.float32)

    @tf.function
    def gradients():
        return tf.gradients(tf.reduce_sum(network(weights, x).features), [*weights.trainable, x])

    ops = gradients.get_concrete_function().graph.get_operations()
    assert {max(op.get_attr("strides")) for op in ops if op.type.startswith("Conv2D")} == {1}
    expected = x.numpy()[:, ::2, ::2].mean(axis=(1, 2)).sum(axis=0)
    models.assert_close(gradients()[0][0, 0].numpy(), np.tile(expected[:, None], 8))


def _calling(layers, function):
    class _Calling(layers.Layer):
        def call(self, x):
            return function(x)

    return _Calling(name="mine")


def _outside_variable(layers):
    scale = tf.Variable(1.0, name="scale")
    return stack(layers.Dense(3), _calling(layers, lambda x: x * scale))


def _assigning(layers):
    dense = layers.Dense(3)
    return stack(dense, _calling(layers, lambda x: x + dense.bias.assign_add(tf.ones(3))))


def _calling_python(layers):
    def absolute(x):
        return tf.reshape(tf.numpy_function(abs, [x], x.dtype), [-1, 4])

    return stack(_calling(layers, absolute), layers.Dense(3))


@pytest.mark.parametrize("layers", [layers, tf_keras.layers])
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda L: stack(L.GRU(3, stateful=True), shape=(4, 1), batch_size=2), "GRU.*stateful"),
        (lambda L: stack(L.Dense(3, dtype="mixed_bfloat16")), "Dense.*computes in bfloat16"),
        (lambda L: stack(L.IntegerLookup(vocabulary=[1]), L.Dense(3)), "IntegerLookup"),
        (_assigning, r"weight \S*dense.*bias(:0)? assigned"),
        (_outside_variable, "variable 'scale:0'"),
        (_calling_python, "calls Python at a _Calling layer"),
    ],
)
def test_what_cannot_work_as_in_keras_is_refused_by_name(build, message, layers):
    with pytest.raises(InputError, match=message):
        Network(build(layers))


def test_spectral_normalization_and_a_quantized_model_are_refused():
    with pytest.raises(InputError, match="overwrites a kernel"):
        Network(stack(layers.SpectralNormalization(layers.Dense(3))))
    model = keras_styles.one_logit()
    model.quantize("int8")
    with pytest.raises(InputError, match=r"Dense.*is quantized"):
        Network(model)


@pytest.mark.parametrize("styles", [keras_styles, keras2_styles])
def test_what_is_ignored_or_unrepeatable_is_said(styles, caplog):
    class Stepping(styles.Joined):
        def train_step(self, data):
            return {}

    checks.warn_once.cache_clear()
    model = stack(_calling(styles.layers, lambda x: tf.nn.dropout(x, 0.5)), Stepping())
    model.compile(loss="hinge")
    Network(model)
    for said in ("loss and optimizer are not used", "Stepping.train_step", "can't be repeated"):
        assert said in caplog.text
