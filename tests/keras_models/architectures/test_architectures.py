import json
from pathlib import Path
from random import seed as seed_python

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from keras_models.architectures.layers import GroupNorm
from keras_models.architectures.spec import ModelSpec
from keras_models.core.network import Network
from keras_models.core.random import seeded
from support import keras2_styles, models, weight_order


@pytest.mark.parametrize(
    ("name", "shape", "parameters"),
    [  # trainable, of the ImageNet models as their authors count them
        ("resnet18", (224, 224, 3), 11_689_512),
        ("shufflenetv2", (224, 224, 3), 2_278_604),
    ],
)
def test_an_architecture_has_its_published_size(name, shape, parameters):
    network = Network(ModelSpec(name, shape, 1000).build())
    assert sum(one.shape.num_elements() for one in network.weight_spec.trainable) == parameters
    assert network.batch < 100  # a thousand such images at once would take gigabytes


@pytest.mark.parametrize("name", ["resnet8-2+gn", "vit-1-4"])
def test_the_seed_alone_decides_the_start(name):
    def start(seed):
        return Network(ModelSpec(name, (8, 8, 1), 3).build(seed)).get_weights()

    first = start(1)
    seed_python(5)  # as keras.utils.set_random_seed does
    models.assert_same(first, start(1))
    assert (first.trainable[0] != start(2).trainable[0]).any()
    assert not first.statistics


def test_the_seed_alone_decides_the_start_in_keras_2_too(monkeypatch):
    def start(seed):
        with seeded(seed):
            return keras2_styles.one_logit().get_weights()

    first = start(1)
    own = np.random.RandomState(5)  # as after tf_keras.utils.set_random_seed
    monkeypatch.setattr(tf_keras.src.backend._SEED_GENERATOR, "generator", own, raising=False)
    models.assert_same(first, start(1))
    assert (first[0] != start(2)[0]).any()


@pytest.mark.parametrize("name", ["bag-4", "bert-1-4"])
def test_padding_and_other_rows_change_nothing(name):
    model = ModelSpec(name, (6,), 2, tokens=9).build()
    rows = tf.constant([[3, 4, 0, 0, 0, 0], [1, 2, 3, 4, 5, 6], [0] * 6])
    together = model(rows)
    models.assert_close(together, np.concatenate([model(row[None]) for row in rows]))
    assert np.isfinite(together).all()


@pytest.mark.parametrize(("groups", "offset"), [(1, 0), (2, 0), (2, 300)])
@pytest.mark.parametrize("training", [False, True])
def test_group_norm_agrees_with_keras_in_value_and_gradient(groups, offset, training, random):
    x, pull = (tf.constant(random.normal(at, size=(3, 5, 4, 6)), tf.float32) for at in (offset, 0))
    weights, found = random.normal(size=(2, 6)), []
    for kind in (GroupNorm, keras.layers.GroupNormalization):
        layer = kind(groups)
        layer.build(x.shape)
        layer.set_weights(weights)
        with tf.GradientTape() as tape:
            tape.watch(x)
            # Keras's own loses digits to a large mean, and a norm ignores the mean.
            y = layer(x, training=training) if kind is GroupNorm else layer(x - offset)
        found.append([y, *tape.gradient(y, [x, *layer.weights], pull)])
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=5e-4)


def test_a_narrow_resnets_shortcut_has_the_right_gradient(random):
    layers = ModelSpec("resnet8-4", (32, 32, 3), 2).build().layers
    layer = next(one for one in layers if getattr(one, "kernel_size", None) == (1, 1))
    x, pull = (np.float32(random.normal(size=s)) for s in ((16, 32, 32, 4), (16, 16, 16, 8)))
    with tf.GradientTape() as tape:
        y = layer(x)
    expected = np.einsum("nhwi,nhwo->io", x[:, ::2, ::2], pull)
    np.testing.assert_allclose(tape.gradient(y, layer.kernel, pull)[0, 0], expected, atol=0.01)


@pytest.mark.parametrize("spec", weight_order.SPECS, ids=lambda spec: spec.name)
def test_weights_that_were_stored_under_keras_2_give_the_same_logits(spec):
    stored = json.loads(Path(weight_order.__file__).with_suffix(".json").read_text())
    models.assert_close(weight_order.logits(spec), np.float32(stored[spec.name]), 1e-4)
