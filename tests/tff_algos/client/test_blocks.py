import functools

import keras
import numpy as np
import pytest

import pipelines
from keras_models.core.network import Network
from pipelines.runs.run import Run
from support import models
from tff_algos import LocalOptions, build_fedavg, runtime
from tff_algos.baselines.fedprox import proximal_update
from tff_algos.client import blocks
from tff_algos.client.context import RoundConfig
from tff_algos.options.rounds import FaultOptions
from tff_algos.templates.averaging import build_averaging


def with_one_bad_client(process, sizes):
    data = [models.rows(size, seed) for seed, size in enumerate(sizes)]
    data[1][0][0, 0] = np.nan
    return [process.client(rows, id=number) for number, rows in enumerate(data)]


def assert_as_one_at_a_time(process, cohort):
    state = process.initialize()
    found = process.next(state, cohort)
    assert process.next.block_form.build.cache_info().currsize
    with runtime.allowing_blocks(False):
        models.assert_close(found, process.next(state, cohort))
    with runtime.using(runtime.LocalRuntime(1)):
        models.assert_same(found, process.next(state, cohort))
    return found


def test_clients_of_one_step_are_pooled_unless_one_is_not_finite():
    process = build_fedavg(models.tiny, local=LocalOptions(batch_size=8, learning_rate=0.3))
    data = [models.rows(seed % 9, seed) for seed in range(20)]
    cohort = [process.client(rows, id=number) for number, rows in enumerate(data)]
    x, y = map(np.concatenate, zip(*data, strict=True))
    start = process.initial_model.trainable
    slope = models.gradient(lambda own: models.cross_entropy(y, models.logits(own, x)), start)
    found = assert_as_one_at_a_time(process, cohort).state.model.trainable
    models.assert_close(found, models.combine((1, start), (-0.3, slope)))

    for sizes in ([3, 8] * 9, [*range(0, 40, 2), *[5] * 70]):
        found = assert_as_one_at_a_time(process, with_one_bad_client(process, sizes))
        assert found.metrics["rejected_updates"] == 1


def test_stacked_clients_get_their_own_batches_moments_and_penalty():
    local = LocalOptions(
        optimizer="adam",
        learning_rate=0.01,
        local_epochs=2,
        batch_size=4,
        steps_per_epoch=3,
        gradient_clip=0.5,
        weight_decay=0.1,
        class_weights=(1, 2, 3),
    )
    update = functools.partial(proximal_update, mu=1.0)
    process = build_averaging(Network(models.tiny()), update, RoundConfig(local, 3), in_blocks=True)
    assert_as_one_at_a_time(process, with_one_bad_client(process, range(18)))


@pytest.mark.parametrize(
    ("layers", "settings"),
    [
        ([keras.layers.BatchNormalization], {}),
        ([lambda: keras.layers.Dropout(0.5)], {}),
        ([lambda: keras.layers.Dense(2, activity_regularizer="l2")], {}),
        ([lambda: keras.layers.Activation(lambda x: x - x[:1])], {}),
        ([], {"local": LocalOptions(adapt=True)}),
        ([], {"faults": FaultOptions(stragglers=0.5)}),
    ],
)
def test_whatever_sees_a_client_as_a_whole_keeps_the_loop(layers, settings):
    network, plain = Network(models.tiny(extra=[make() for make in layers])), LocalOptions()
    assert blocks.suits(Network(models.tiny()), RoundConfig(plain, 0))
    assert not blocks.suits(network, RoundConfig(plain, 0)._replace(**settings))


def test_a_run_that_began_without_blocks_goes_on_without_them(clinics, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(blocks, "group", lambda sizes, **_: asked.append(sizes) or [])
    pipelines.train(clinics, tmp_path, method="fedavg", model="mlp-3", rounds=1, pretrain_steps=0)
    run = Run(tmp_path)
    del run.manifest["client_blocks"]
    run.amend({})
    assert pipelines.train(clinics, tmp_path, resume=True, rounds=2)["rounds"] == 2
    assert len(asked) == 1
