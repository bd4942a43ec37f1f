import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_models.core.network import Network
from keras_models.core.random import derive_seed
from support import models
from tff_algos.client import clipping
from tff_algos.client.loop import cross_entropy

CLIP = 1.5


def summed_by(network, loss_of=cross_entropy):
    start = network.get_weights()

    def loss(weights, row, seed):
        return loss_of(row[1], network(start._replace(trainable=weights), row[0], seed).logits)

    sizes_spec = tf.TensorSpec([None], tf.int32)

    @tf.function(input_signature=[*network.rows_spec, sizes_spec], autograph=False)
    def summed(x, y, sizes):
        weights, rows = tuple(map(tf.constant, start.trainable)), tf.range(tf.reduce_sum(sizes))
        return clipping.clipped_sum(loss, weights, (x, y), rows, sizes, CLIP, derive_seed(0))

    return summed


def in_numpy(logits, weights, x, y, sizes):
    terms, ends = [], np.cumsum(sizes)[:-1]
    for rows, labels in zip(np.split(x, ends), np.split(y, ends), strict=False):
        gradient = models.gradient(
            lambda w, x=rows, y=labels: models.cross_entropy(y, logits(w, x)), weights
        )
        terms.append((min(1, CLIP / norm(gradient)), gradient))
    assert min(share for share, _ in terms) < max(share for share, _ in terms) == 1
    return models.combine(*terms)


def norm(tensors):
    return np.sqrt(sum(np.square(np.float64(tensor)).sum() for tensor in tensors))


@pytest.fixture(scope="module")
def dense():
    network = Network(models.tiny())
    return network.get_weights().trainable, summed_by(network)


@pytest.mark.parametrize("sizes", [[1] * 20, [1, 3, 1, 200, 70, 600, *[2, 1, 3] * 6]])
def test_dense_layers_give_the_sum_of_peoples_clipped_gradients(dense, sizes):
    (weights, summed), (x, y) = dense, models.rows(sum(sizes), 0)
    x[-500:] *= 3  # so that the largest person is clipped too
    y[-500:-100] = 0
    expected = in_numpy(models.logits, weights, x, y, sizes)
    models.assert_close(summed(x, y, sizes), expected, 5e-4)


def test_dense_layers_make_no_gradient_for_each_row(dense):
    graph = dense[1].get_concrete_function().graph.as_graph_def()
    ops = {node.op for function in graph.library.function for node in function.node_def}
    assert "MatMul" in ops and not any(op.startswith("BatchMatMul") for op in ops)


def test_an_empty_batch_gives_zeros(dense):
    assert norm(dense[1](*models.rows(3, 0), np.zeros(0, np.int32))) == 0


@pytest.mark.parametrize("rows", [1, 2, 300])
def test_no_rows_of_one_person_move_the_sum_by_more_than_the_clip(dense, rows):
    x, y = models.rows(6 + rows, 1)
    others = dense[1](x, y, [2, 1, 3])
    for factor in (1e2, 1e8, 1e17, 1e30, np.inf, np.nan):
        wild = np.concatenate([x[:6], np.float32(factor) * x[6:]])
        change = models.combine((1, dense[1](wild, y, [2, 1, 3, rows])), (-1, others))
        assert norm(change) <= CLIP * 1.00001


@pytest.mark.parametrize("vectorised", [True, False])
def test_other_layers_give_the_same_sum_whatever_the_loss_does_to_a_batch(vectorised, monkeypatch):
    def refuse(*_):
        raise clipping.CannotVectorize

    def logits(weights, x):
        hidden = np.tanh(x.reshape(-1, 2, 2) @ weights[0][0] + weights[1]).reshape(len(x), -1)
        return hidden @ weights[2] + weights[3]

    if not vectorised:
        monkeypatch.setattr(clipping, "vectorize_any", refuse)
    layers, first = keras.layers, keras.initializers.GlorotUniform(0)
    convolution = layers.Conv1D(3, 1, activation="tanh", kernel_initializer=first)
    head = layers.Dense(models.CLASSES, kernel_initializer=first)
    stack = [keras.Input([4]), layers.Reshape([2, 2]), convolution, layers.Flatten(), head]
    network, sizes = Network(keras.Sequential(stack)), [1, 4, 1, 1, 9, 1]
    x, y = models.rows(sum(sizes), 0)
    summed = summed_by(network, lambda y, z: cross_entropy(y, z + z - tf.reduce_mean(z, 0)))
    expected = in_numpy(logits, network.get_weights().trainable, x, y, sizes)
    models.assert_close(summed(x, y, sizes), expected, 5e-4)
