import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
import tree

from keras_models.core.random import derive_seed
from support import models
from tff_algos import LocalOptions, LssOptions, build_fedavg, build_lss, build_lss_client_work
from tff_algos.methods.lss import convex_weights, weighted_distances

RATE, EPOCHS = 0.3, 2
LOCAL = LocalOptions(learning_rate=RATE, local_epochs=EPOCHS)
X, Y = models.rows(9, 0)


def one_round(process, data=((X, Y),)):
    return process.next(process.initialize(), [process.client(rows, id=0) for rows in data])


def in_numpy(options):
    """The definition, with every gradient by finite differences."""
    g = models.tiny().get_weights()

    def fit(weights):
        return models.cross_entropy(Y, models.logits(weights, X))

    def distance(a, b):
        return np.sqrt(sum(((p - q) ** 2).sum() for p, q in zip(a, b, strict=True)))

    def mixed(pool, shares):
        return [
            sum(s * member[i] for s, member in zip(shares, pool, strict=True)) for i in range(4)
        ]

    scale = distance(models.gradient(fit, g), [0] * 4) if options.lambda_scale != "none" else 1
    pool = [tree.map_structure(np.float64, g)]
    for size in range(1, options.pool_size + 1):
        member = mixed(pool, [1 / size] * size)
        for epoch in range(EPOCHS):
            drawn = convex_weights(size + 1, derive_seed(0, 0, 0, size, epoch, 0)).numpy()
            shares = drawn if options.interpolation == "random" else np.eye(size + 1)[-1]

            def loss(own, shares=shares):
                apart = np.mean([distance(own, other) for other in pool])
                pulls = options.affinity * distance(own, pool[0]) - options.diversity * apart
                return fit(mixed([*pool, own], np.float64(shares))) + scale * pulls

            member = [
                w - RATE * s for w, s in zip(member, models.gradient(loss, member), strict=True)
            ]
        pool.append(member)
    return mixed(pool, [1 / len(pool)] * len(pool))


@pytest.mark.parametrize(
    "changes",
    [{}, {"interpolation": "off", "affinity": 0}, {"diversity": 0, "lambda_scale": "none"}],
)
def test_a_client_agrees_with_finite_differences_of_the_definition(changes):
    options = LssOptions(**{"pool_size": 3, "affinity": 0.2, "diversity": 0.1, **changes})
    output = one_round(
        build_lss(models.tiny, options=options, local=LOCAL), [(X, Y), (X[:0], Y[:0])]
    )
    models.assert_close(output.state.model.trainable, in_numpy(options))
    assert (output.metrics["local_steps"], output.metrics["empty_clients"]) == (3 * EPOCHS, 1)


def test_convex_weights_are_dirichlet_1():
    draws = np.array([convex_weights(4, tf.constant([n, 0], tf.int64)) for n in range(1500)])
    np.testing.assert_allclose(draws.sum(axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(draws.var(axis=0), 3 / 80, rtol=0.15)


def test_a_distance_of_zero_has_no_pull_and_no_nan():
    member = tf.constant([3.0, 4.0])
    with tf.GradientTape() as tape:
        tape.watch(member)
        total = weighted_distances(member, tf.stack([member, 0 * member]), tf.constant([7.0, 2.0]))
    models.assert_close((total, tape.gradient(total, member)), (10, np.array([1.2, 1.6])))


def test_at_a_rate_of_zero_a_client_returns_g_and_statistics_run_on_through_the_members():
    def model_fn():
        return models.tiny(extra=[keras.layers.BatchNormalization(momentum=0.5)])

    process = build_lss(model_fn, local=LocalOptions(learning_rate=0, optimizer="adam"))
    model = one_round(process).state.model
    models.assert_same(model.trainable, process.initial_model.trainable)
    features, kept = models.hidden(model.trainable, X), 0.5**4
    expected = ((1 - kept) * features.mean(0), kept + (1 - kept) * features.var(0))
    models.assert_close(model.statistics, expected)


def test_one_bare_member_goes_half_as_far_as_fedavg():
    bare = LssOptions(pool_size=1, interpolation="off", affinity=0, diversity=0)
    ours = one_round(build_lss(models.tiny, options=bare, local=LOCAL)).state.model.trainable
    plain = one_round(build_fedavg(models.tiny, local=LOCAL)).state.model.trainable
    halfway = [(a + b) / 2 for a, b in zip(plain, models.tiny().get_weights(), strict=True)]
    models.assert_close(ours, halfway)


def test_two_devices_take_the_loss_at_the_same_point():
    strategy = tf.distribute.MirroredStrategy(
        ["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()
    )
    options = LssOptions(pool_size=2)
    process = build_lss(models.tiny, options=options, local=LOCAL, strategy=strategy)
    models.assert_close(one_round(process).state.model.trainable, in_numpy(options))


def test_its_client_work_composes_with_tffs_own_parts():
    options = LssOptions(pool_size=2, interpolation="off", affinity=0.2, diversity=0.1)
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(4)
    work = build_lss_client_work(models.tiny, data.element_spec, options=options, local=LOCAL)
    templates, start = tff.learning.templates, models.tiny().get_weights()
    initial = tff.tensorflow.computation(
        lambda: tff.learning.models.ModelWeights([*map(tf.constant, start)], [])
    )
    weights_type = initial.type_signature.result
    process = templates.compose_learning_process(
        initial,
        templates.build_broadcast_process(weights_type),
        work,
        tff.aggregators.MeanFactory().create(weights_type.trainable, tff.TensorType(np.float32)),
        templates.build_apply_optimizer_finalizer(
            tff.learning.optimizers.build_sgdm(1.0), weights_type
        ),
    )
    output = process.next(process.initialize(), [data, data.take(0)])
    models.assert_close(process.get_model_weights(output.state).trainable, in_numpy(options))
    assert output.metrics["client_work"]["train"]["examples"] == 9
