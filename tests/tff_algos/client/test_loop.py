import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.architectures.spec import ModelSpec
from keras_models.core.random import derive_seed
from support import models
from tff_algos import LocalOptions, build_fedavg
from tff_algos.client import loop

sgd = tff.learning.optimizers.build_sgdm


def fit_means(data, seed=0, **settings):
    def loss(groups, statistics, batch, _):
        return tf.reduce_mean(
            (groups["a"] - batch["u"]) ** 2 + (groups["b"] - batch["v"]) ** 2
        ), statistics

    groups = {"a": tf.constant(0.0), "b": tf.constant(0.0)}
    return loop.train(loss, groups, (), data, seed=derive_seed(seed), **settings)


def test_each_group_follows_its_own_optimizer_after_the_gradient_hook():
    trained = fit_means(
        {"u": tf.constant([1.0, 3.0]), "v": tf.constant([4.0, 6.0])},
        optimizers={"a": sgd(0.1, momentum=0.5), "b": sgd(0.25)},
        epochs=3,
        batch_size=2,
        adjust_gradients=lambda gradients: {**gradients, "b": gradients["b"] + 1},
    )
    a = b = velocity = 0.0
    for _ in range(3):
        velocity = 0.5 * velocity + 2 * (a - 2)
        a, b = a - 0.1 * velocity, b - 0.25 * (2 * (b - 5) + 1)
    models.assert_close(trained.weights.groups, {"a": a, "b": b})


def test_a_group_that_is_clipped_apart_takes_nothing_from_the_others_step():
    settings = {"optimizers": dict.fromkeys("ab", sgd(1.0)), "epochs": 1, "batch_size": 1}
    data = {"u": tf.constant([100.0]), "v": tf.constant([0.2])}
    trained = fit_means(data, **settings, clip=1.0, clipped_apart=["a"])
    models.assert_close(trained.weights.groups, {"a": 1.0, "b": 0.4})


def test_an_epoch_shows_every_row_once_in_a_new_order():
    def loss(groups, seen, batch, _):
        seen = tf.ensure_shape(tf.concat([seen, batch], 0)[-22:], [22])
        return groups["w"] * 0.0, seen

    def orders(seed):
        settings = {
            "optimizers": {"w": sgd(0.0)},
            "epochs": 2,
            "batch_size": 4,
            "seed": derive_seed(seed),
        }
        trained = loop.train(loss, {"w": tf.zeros([])}, -tf.ones([22]), tf.range(11.0), **settings)
        return trained.weights.statistics.numpy().reshape(2, 11).tolist()

    first, second = orders(0)
    assert sorted(first) == sorted(second) == list(range(11))
    assert first != second
    assert orders(0) == [first, second] != orders(1)


def test_no_rows_change_nothing():
    empty = {"u": tf.zeros([0]), "v": tf.zeros([0])}
    trained = fit_means(empty, optimizers={"a": sgd(1.0), "b": sgd(1.0)}, epochs=2, batch_size=4)
    models.assert_same((trained.weights.groups, trained.loss), ({"a": 0, "b": 0}, 0))


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_two_devices_give_the_one_device_result_with_uneven_last_batches(name, random):
    mirrored = tf.distribute.MirroredStrategy(
        ["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()
    )
    data = [(random.random((n, 16, 16, 1)), random.integers(3, size=n)) for n in (19, 17, 1, 0)]
    results = []
    for strategy in (None, mirrored):
        local = LocalOptions(batch_size=8, local_epochs=2, learning_rate=0.02, momentum=0.9)
        process = build_fedavg(
            ModelSpec(name, (16, 16, 1), 3).build, local=local, strategy=strategy
        )
        output = process.next(
            process.initialize(), [process.client(d, id=at) for at, d in enumerate(data)]
        )
        results.append((output.state.model, output.metrics["loss"]))
    assert b"/device:CPU:1" in process.next.to_building_block().proto.SerializeToString()
    assert not np.allclose(results[0][0].trainable[0], process.initial_model.trainable[0])
    models.assert_close(*results)


@pytest.mark.parametrize(("name", "apart"), [("mlp", False), ("cnn", True)])
def test_only_a_step_with_max_pooling_stays_a_function_of_its_own(name, apart):
    process = build_fedavg(ModelSpec(name, (16, 16, 1), 3).build)
    assert (b"_noinline" in process.next.to_building_block().proto.SerializeToString()) == apart


def test_even_batches_leave_no_row_alone_and_take_as_many_steps():
    def loss(groups, seen, batch, _):
        sizes = tf.concat([seen[0][1:], tf.shape(batch)], 0)
        return groups["w"] * 0.0, (tf.ensure_shape(sizes, [4]), seen[1] + tf.reduce_sum(2**batch))

    trained = loop.train(
        loss,
        {"w": tf.constant(0.0)},
        (tf.zeros([4], tf.int32), 0),
        tf.range(11),
        optimizers={"w": sgd(0.1)},
        epochs=1,
        batch_size=5,
        seed=derive_seed(0),
        even_batches=True,
    )
    models.assert_same(
        (trained.weights.statistics, trained.steps), ((np.int32([0, 4, 4, 3]), 2047), 3)
    )
