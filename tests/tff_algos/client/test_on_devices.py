"""The paths that are meant for GPUs, on two logical CPU devices."""

import collections
import functools
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_models.architectures.layers import GroupNorm
from keras_models.core.network import Network
from keras_models.core.random import derive_seed
from support import models, profiles
from tff_algos import (
    DdomeOptions,
    LocalOptions,
    LssOptions,
    build_ddome,
    build_fedavg,
    build_lss,
    runtime,
)
from tff_algos.baselines.fedavg import proximal_update
from tff_algos.client.context import RoundConfig
from tff_algos.core import compiling
from tff_algos.rounds.process import Process
from tff_algos.templates.averaging import AveragingRound

MIRRORED = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())


def cohort_of(process, sizes, rows=models.rows):
    return [process.client(rows(size, number), id=number) for number, size in enumerate(sizes)]


def assert_as_plain(build, sizes, rows=models.rows, **local):
    results = []
    for compile in ("off", "on"):
        process = build(local=LocalOptions(batch_size=4, compile=compile, **local))
        results.append(process.next(process.initialize(), cohort_of(process, sizes, rows)))
    models.assert_close(*results, 2e-5)
    assert profiles.used_blocks(process)


def test_a_compiled_block_with_convolutions_norms_and_dropout_equals_the_plain_step():
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input([6, 6, 2]),
            layers.Conv2D(4, 2, padding="same", use_bias=False),  # a product of patches
            layers.BatchNormalization(momentum=0.5),
            layers.Conv2D(4, 3, 2, "same", activation="relu"),  # a grouped convolution
            GroupNorm(2),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.3),
            layers.Dense(3),
        ]
    )

    def images(count, seed):
        return np.random.default_rng(seed).normal(size=(count, 6, 6, 2)), np.arange(count) % 3

    build = functools.partial(build_fedavg, lambda: model)
    local = {"local_epochs": 2, "momentum": 0.5, "augment": ("flip", "shift")}
    assert_as_plain(build, [11, 0, 6, 4, 2], images, **local)


def test_lss_and_ddome_compile_as_they_are():
    pools = LssOptions(pool_size=2, affinity=0.3, diversity=0.2)
    assert_as_plain(functools.partial(build_lss, models.tiny, options=pools), [9, 3, 5])

    def ddome(local):
        seeds, options = itertools.count(), DdomeOptions(experts=3, top_k=2, gate_width=3)
        given = lambda: models.tiny(next(seeds)), models.tiny(), models.rows(30, 9)[0]
        return build_ddome(*given, options=options, local=local)

    assert_as_plain(ddome, [9, 3, 5])


@pytest.mark.parametrize("in_blocks", [True, False])
def test_unequal_clients_compile_once(in_blocks, tmp_path):
    round = AveragingRound(
        Network(models.tiny(hidden=7)), **({} if in_blocks else {"blocks": None})
    )
    process = Process(round, RoundConfig(LocalOptions(batch_size=16, compile="on"), 0))
    state, random = process.initialize(), np.random.default_rng(0)
    cohorts = [cohort_of(process, random.integers(1, 49, count)) for count in (10, 9, 10, 10)]

    def run():
        with runtime.using(runtime.LocalRuntime(1)):
            return [process.next(state, cohort) for cohort in cohorts]

    # A block's shuffles are a program too.
    assert profiles.compilations(run, tmp_path) == (2 if in_blocks else 1)


def test_blocks_of_any_size_need_few_widths_and_little_padding():
    clients = np.arange(1, 1025)
    widths = np.array([*map(tf.function(compiling.padded_width), tf.constant(clients, tf.int32))])
    assert len(set(widths)) == 33 and np.all(widths >= clients)
    assert np.all(widths <= np.maximum(clients * 1.25, clients + 1))


def test_a_step_that_xla_lacks_an_op_for_runs_as_it_is(caplog):
    def resized(x):
        return tf.image.resize(x, [2, 2], antialias=True)

    traced = compiling.trace(resized, tf.TensorSpec([1, 4, 4, 1]))
    assert compiling.program(traced) is traced and "ScaleAndTranslate" in caplog.text


def test_compiled_draws_are_tensorflows_own():
    def draw(seed):
        seed, uniform = derive_seed(seed, -5), tf.random.stateless_uniform
        return seed, uniform([7], seed), uniform([2, 3], seed, -3, 9, tf.int32)

    seeds = tf.stack([derive_seed(3, number, 2**40) for number in range(3)])
    drawn = tf.function(lambda seeds: compiling.map_in_program(draw, seeds))(seeds)
    models.assert_same(drawn, [*map(np.stack, zip(*map(draw, seeds), strict=True))])


@pytest.mark.parametrize("compile", ["off", "on"])
def test_only_a_batch_and_gradients_cross_in_a_mirrored_step(compile):
    """The proximal term refers to the server's weights, and momentum doubles the state."""
    round = AveragingRound(Network(models.tiny()), functools.partial(proximal_update, mu=1.0))
    local = LocalOptions(batch_size=14, momentum=0.9, compile=compile)
    results, sent = [], []
    for strategy, rows in ((None, 45), (MIRRORED, 45), (MIRRORED, 45 + 14)):
        process = Process(round, RoundConfig(local, 0, strategy))
        with profiles.graph_calls() as calls:
            results.append(process.next(process.initialize(), cohort_of(process, [rows])))
        steps = (call for call in calls if b"CPU:1" in call[0].SerializeToString())
        sent += [profiles.crossings(*step) for step in steps]
    models.assert_close(*results[:2])
    weights = [weight.size for weight in process.initial_model.trainable]
    in_a_step = {size: count for size, count in (sent[1] - sent[0]).items() if size > 1}
    assert in_a_step == collections.Counter([7 * models.WIDTH, *weights, *weights])


def test_a_clients_rows_and_weights_move_to_its_device_before_its_loop():
    process = build_fedavg(models.tiny)
    cohort, state = cohort_of(process, [9]), process.initialize()
    with runtime.using(runtime.LocalRuntime(1)), profiles.graph_inputs() as inputs:
        runtime.current().spread_over(["CPU:1"])
        process.next(state, cohort)
    (of_step,) = (given for given in inputs if any(t.shape == (9, models.WIDTH) for t in given))
    assert {tensor.device[-5:] for tensor in of_step if tensor.dtype.is_floating} == {"CPU:1"}
