from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from keras_models.architectures.spec import ModelSpec
from keras_models.base.errors import InputError
from keras_models.core.network import Network
from keras_models.core.random import derive_seed
from support import models


def busy_model(library):
    layers = library.layers
    return library.Sequential(
        [
            library.Input([3], dtype="int32"),
            layers.Embedding(9, 4),
            layers.Flatten(),
            layers.Dense(6, trainable=False),
            layers.BatchNormalization(),
            layers.Dense(5, kernel_regularizer=library.regularizers.L2(0.1)),
            layers.BatchNormalization(trainable=False),
            layers.Dense(3, "softmax"),
        ]
    )


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_it_computes_what_keras_does_with_the_weights_given(library, random):
    network, twin = Network(busy_model(library)), Network(busy_model(library))
    own = network.get_weights()
    weights = tf.nest.map_structure(
        lambda a: random.uniform(0.1, 0.5, a.shape).astype(a.dtype), own
    )
    twin.set_weights(weights)
    models.assert_same(twin.get_weights(), weights)
    assert [len(kind) for kind in weights] == [7, 2, 6]

    x = tf.constant(random.integers(9, size=(8, 3)), tf.int32)
    output = network(weights, x, derive_seed(0))
    models.assert_close(tf.nn.softmax(output.logits).numpy(), twin.model(x, training=True).numpy())
    models.assert_close(output.statistics, twin.get_weights().statistics)
    models.assert_close(output.penalty, 0.1 * np.sum(weights.trainable[3] ** 2))
    models.assert_same(network.get_weights(), own)


def test_features_are_the_input_of_the_head_for_any_number_of_rows():
    network = Network(models.tiny())
    infer = tf.function(network.infer)
    for count in (0, 3, 2500):
        x, weights = models.rows(count, 0)[0], network.get_weights()
        models.assert_close(
            infer(weights, x, "features").numpy(), models.hidden(weights.trainable, x)
        )
        models.assert_close(infer(weights, x).numpy(), models.logits(weights.trainable, x))


class _Unseeded(keras.layers.Layer):
    def call(self, x, training=False):
        return keras.random.dropout(x, 0.5) if training else x


@pytest.mark.parametrize(
    ("library", "dropout"),
    [
        (keras, lambda: keras.layers.Dropout(0.5)),
        (keras, _Unseeded),
        (tf_keras, lambda: tf_keras.layers.Dropout(0.5)),
    ],
)
def test_each_dropout_layer_draws_its_own_mask_from_the_seed(library, dropout):
    layers = [library.Input([4000]), dropout(), dropout(), library.layers.Dense(2)]
    network = Network(library.Sequential(layers))

    def kept(seed):
        return network(network.get_weights(), tf.ones([1, 4000]), seed).features.numpy() > 0

    assert kept(derive_seed(1)).mean() == pytest.approx(0.25, abs=0.03)
    assert (kept(derive_seed(1)) == kept(derive_seed(1))).all()
    assert (kept(derive_seed(1)) != kept(derive_seed(2))).any()
    assert kept(None).all()


def test_threads_that_call_one_network_each_get_their_own_answer():
    network, x = Network(models.tiny()), models.rows(5, 0)[0]
    own = network.get_weights()
    given = [tf.nest.map_structure(lambda array, n=n: array + n, own) for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda weights: network(weights, x), given))
    for weights, output in zip(given, outputs, strict=True):
        models.assert_close(output.logits.numpy(), models.logits(weights.trainable, x))
    models.assert_same(network.get_weights(), own)


def test_the_named_models_have_the_stated_layers():
    assert ModelSpec("mlp", (28, 28, 1), 10).build().count_params() == 785 * 200 + 201 * 10
    cnn = 26 * 16 + (25 * 16 + 1) * 32 + (4 * 4 * 32 + 1) * 128 + 129 * 10
    assert ModelSpec("cnn", (28, 28, 1), 10).build().count_params() == cnn
    assert ModelSpec("cnn", (8, 8, 3), 2).build().output_shape == (None, 2)


def test_a_model_without_an_input_is_refused():
    with pytest.raises(InputError, match=r"keras\.Input"):
        Network(keras.Sequential([keras.layers.Dense(2)]))
