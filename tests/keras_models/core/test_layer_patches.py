import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_models.core.network import Network
from keras_models.core.random import derive_seed


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("shape", "settings", "is_fused"),
    [
        ((2, 3, 2, 4), {}, True),
        ((1, 1, 1, 4), {}, True),  # Bessel's correction divides by zero
        ((2, 3, 2, 4), {"scale": False, "center": False, "epsilon": 1e-7}, True),
        ((2, 3, 2, 4), {"trainable": False}, True),
        ((2, 3, 2, 4), {"axis": 1}, False),
        ((2, 3, 4), {}, False),
    ],
)
def test_the_fused_kernel_gives_what_keras_gives(shape, settings, is_fused, training, random):
    norm = keras.layers.BatchNormalization(momentum=0.6, **settings)
    model = keras.Sequential([keras.Input(shape[1:]), norm, keras.layers.Flatten()])
    model.set_weights([random.uniform(0.5, 2, one.shape) for one in model.weights])
    network, x = Network(model, headless=True), tf.constant(random.normal(size=shape), tf.float32)
    weights = tf.nest.map_structure(tf.constant, network.get_weights())

    @tf.function
    def ours():
        done = network(weights, x, derive_seed(0) if training else None)
        slopes = tf.gradients(tf.reduce_sum(tf.sin(done.features)), [x, *weights.trainable])
        return done.features, slopes, done.statistics

    found = tf.nest.map_structure(np.asarray, ours())
    with tf.GradientTape() as tape:
        tape.watch(x)
        outputs = model(x, training=training)
        loss = tf.reduce_sum(tf.sin(outputs))
    slopes = tape.gradient(loss, [x, *model.trainable_weights])
    expected = outputs, slopes, network.get_weights().statistics
    for one, theirs in zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(one, theirs, rtol=1e-4, atol=1e-5)
    ops = {op.type for op in ours.get_concrete_function().graph.get_operations()}
    assert ("FusedBatchNormV3" in ops) == is_fused
