import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
import tf_keras

from keras_models.base.errors import InputError
from support import models
from tff_algos import MergeRule, TaskVectorFactory

VALUE = tff.to_type((tff.TensorType(np.float32, [40, 50]), tff.TensorType(np.float32, [1000])))
WEIGHTS = [1.0, 3.0, 0.0, 2.5]
VECTORS = np.random.default_rng(0).normal(size=(4, 3000)).astype(np.float32)


def aggregate(rule, vectors=VECTORS, weights=WEIGHTS, rounds=1, **settings):
    process = TaskVectorFactory(rule, **settings).create(VALUE, tff.TensorType(np.float32))
    state = process.initialize()
    for _ in range(rounds):
        output = process.next(
            state, [(v[:2000].reshape(40, 50), v[2000:]) for v in vectors], weights
        )
        state = output.state
    return np.concatenate([output.result[0].ravel(), output.result[1]])


def test_task_arithmetic_is_the_scaled_weighted_mean():
    models.assert_close(aggregate(MergeRule(scale=1.5)), 1.5 * np.average(VECTORS, 0, WEIGHTS))


def test_ties_agrees_with_numpy():
    largest = np.argsort(np.argsort(-np.abs(VECTORS), axis=1), axis=1) < 900
    trimmed, weights = VECTORS * largest, np.array(WEIGHTS)[:, None]
    agrees = (np.sign(trimmed) == np.sign((weights * trimmed).sum(0))) & largest
    expected = (weights * trimmed * agrees).sum(0) / np.maximum((weights * agrees).sum(0), 1e-9)
    models.assert_close(aggregate(MergeRule.named("ties", trim_rate=0.7)), expected)


def test_dare_drops_and_rescales_with_a_new_mask_for_each_client_and_round():
    rule = MergeRule.named("dare", drop_rate=0.75)
    alone = [aggregate(rule, [vector], [1.0]) for vector in VECTORS[:2]]
    kept = [vector != 0 for vector in alone]
    models.assert_close(alone[0], np.where(kept[0], 4 * VECTORS[0], 0))
    assert kept[0].mean() == pytest.approx(0.25, abs=0.03)
    assert (kept[0] & kept[1]).mean() == pytest.approx(0.25**2, abs=0.02)
    models.assert_close(aggregate(rule, VECTORS[:2], [1.0, 3.0]), np.average(alone, 0, [1, 3]))
    assert ((aggregate(rule, VECTORS[:1], [1.0], rounds=2) != 0) != kept[0]).any()


def test_dare_that_drops_nothing_changes_nothing():
    models.assert_same(aggregate(MergeRule.named("dare", drop_rate=0)), aggregate(MergeRule()))


def test_an_unknown_rule_is_refused_with_the_known_ones():
    with pytest.raises(InputError, match="ties"):
        TaskVectorFactory("average")


@pytest.mark.parametrize("count", [1, 3, 4, 6])
def test_a_pairwise_merge_has_the_bits_of_the_aggregator(count, random):
    vectors, weights = (
        np.float32(random.normal(size=(count, 3000))),
        np.float32(random.random(count)),
    )
    merge = tff.tensorflow.computation(lambda v, w: MergeRule().merge(v, w, pairwise=True))
    models.assert_same(
        merge(tuple(vectors), weights), aggregate(MergeRule(), vectors, list(weights))
    )


def test_an_inner_factory_does_the_summing():
    clipping = tff.aggregators.clipping_factory(1.0, tff.aggregators.SumFactory())
    result = aggregate(MergeRule(), VECTORS[:1], [1.0], value_sum_factory=clipping)
    models.assert_close(result, VECTORS[0] / np.linalg.norm(VECTORS[0]))


def test_it_is_a_model_aggregator_for_tffs_fed_avg():
    cohort = [tf.data.Dataset.from_tensor_slices(models.rows(n, n)).batch(4) for n in (9, 4)]
    loss = tf_keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    trained = []
    for aggregator in (None, TaskVectorFactory(), TaskVectorFactory("ties")):
        process = tff.learning.algorithms.build_weighted_fed_avg(
            lambda: tff.learning.models.from_keras_model(
                models.tiny(keras=tf_keras), loss, cohort[0].element_spec
            ),
            tff.learning.optimizers.build_sgdm(0.1),
            model_aggregator=aggregator,
        )
        trained.append(
            process.get_model_weights(process.next(process.initialize(), cohort).state).trainable
        )
    models.assert_close(trained[0], trained[1])
    moved = np.concatenate(
        [
            np.ravel(a != b)
            for a, b in zip(trained[2], models.tiny(keras=tf_keras).get_weights(), strict=True)
        ]
    )
    assert 0.15 < moved.mean() < 0.45  # a fifth of the entries from each of two clients
