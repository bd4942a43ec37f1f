import contextlib
import functools
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import pipelines
from keras_models.core.network import Network
from pipelines.runs.checkpoint import load_state
from pipelines.runs.run import Run
from support import methods, models, profiles
from tff_algos import (
    DdomeOptions,
    LocalOptions,
    LssOptions,
    PfedmoeOptions,
    TakflOptions,
    build_ddome,
    build_fedavg,
    build_lss,
    build_pfedmoe,
    build_takfl,
    runtime,
)
from tff_algos.baselines.fedavg import proximal_update
from tff_algos.client.context import RoundConfig
from tff_algos.core.types import ClientResult
from tff_algos.options.rounds import FaultOptions
from tff_algos.rounds import blocks
from tff_algos.rounds.process import Process
from tff_algos.rounds.round import Blocks
from tff_algos.templates.averaging import AveragingRound


def with_one_bad_client(process, sizes):
    data = [models.rows(size, seed) for seed, size in enumerate(sizes)]
    data[1][0][0, 0] = np.nan
    return [process.client(rows, id=number) for number, rows in enumerate(data)]


@contextlib.contextmanager
def one_at_a_time():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "MIN_COHORT", 10**9)
        yield


def assert_as_one_at_a_time(process, *clients):
    state = process.initialize()
    found = process.next(state, *clients)
    assert profiles.used_blocks(process)
    with one_at_a_time():
        models.assert_close(found, process.next(state, *clients))
    with runtime.using(runtime.LocalRuntime(1)):
        models.assert_same(found, process.next(state, *clients))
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
    process = Process(AveragingRound(Network(models.tiny()), update), RoundConfig(local, 3))
    assert_as_one_at_a_time(process, with_one_bad_client(process, range(18)))


SIZES, SMALL_BATCHES = range(18), {"batch_size": 4, "local_epochs": 2, "learning_rate": 0.1}


def test_an_extra_input_that_a_client_computes_stays_its_own():
    def update(network, weights, context):
        def loss(groups, statistics, batch, seed):
            x, y, scale = batch
            logits = network(weights._replace(trainable=groups["model"]), x, seed).logits
            return context.loss(y, logits * scale), statistics

        scale = tf.ones_like(context.client["x"][:, :1]) / context.examples
        done = context.train(loss, {"model": weights.trainable}, (), extra_inputs=(scale,))
        return ClientResult.of(done, weights)

    round = AveragingRound(Network(models.tiny()), update, Blocks(padded=True))
    process = Process(round, RoundConfig(LocalOptions(batch_size=8), 0))
    cohort = with_one_bad_client(process, range(3, 19))
    found = process.next(state := process.initialize(), cohort)
    with one_at_a_time():
        models.assert_close(found, process.next(state, cohort))


def test_each_client_of_a_block_has_its_own_logit_adjustment():
    process = build_fedavg(models.tiny, local=LocalOptions(batch_size=8, logit_adjustment=True))
    cohort = [process.client(models.rows(n % 9, n), id=n) for n in SIZES]
    assert_as_one_at_a_time(process, cohort)  # pooled
    assert_as_one_at_a_time(process, with_one_bad_client(process, SIZES))


def test_lss_gives_each_client_of_a_block_its_own_pool():
    options = LssOptions(pool_size=2, affinity=0.3, diversity=0.2)
    process = build_lss(models.tiny, options=options, local=LocalOptions(**SMALL_BATCHES))
    assert_as_one_at_a_time(process, with_one_bad_client(process, SIZES))


def test_ddome_gives_anchors_and_other_clients_of_a_block_their_own_experts():
    options = DdomeOptions(experts=4, top_k=2, commitment=0.5, balance=0.3, gate_width=3)
    seeds = itertools.count()
    given = lambda: models.tiny(next(seeds)), models.tiny(), models.rows(30, 9)[0]
    process = build_ddome(*given, options=options, local=LocalOptions(**SMALL_BATCHES))
    cohort = with_one_bad_client(process, SIZES)
    for anchor, number in enumerate((3, 9, 16)):
        cohort[number]["anchor"] = tf.constant(anchor)
    metrics = assert_as_one_at_a_time(process, cohort).metrics
    assert np.count_nonzero([metrics[f"load_{expert}"] for expert in range(4)]) > 2


def test_pfedmoe_keeps_each_clients_state_and_leaves_padding_out_of_its_gate():
    privates = [models.tiny, lambda: models.tiny(hidden=models.HIDDEN + 2)]
    options, local = PfedmoeOptions(gate_rate_share=1, gate_width=3), LocalOptions(**SMALL_BATCHES)
    process = build_pfedmoe(models.tiny, privates, options=options, local=local)
    states = [process.new_client_state(number % 2) for number in range(32)]
    cohort = with_one_bad_client(process, [number % 14 for number in range(32)])
    found = assert_as_one_at_a_time(process, cohort, states).client_states
    models.assert_same(found[1], states[1])
    saved = {}
    runtime.stream(saved.__setitem__, process.next, process.initialize(), cohort, states)
    models.assert_same([saved[number] for number in range(32)], found)


def test_takfl_distils_from_each_client_of_a_block(monkeypatch):
    options = TakflOptions(lambdas="1", distill_epochs=1)
    local, public = LocalOptions(**SMALL_BATCHES), models.rows(20, 99)[0]
    process = build_takfl({"only": models.tiny}, public, options=options, local=local)
    teachers, transfer = [], process.transfer
    monkeypatch.setattr(process, "transfer", lambda a, n: teachers.append(a) or transfer(a, n))
    given = process.initialize(), {"only": with_one_bad_client(process, SIZES)}
    found = process.next(*given)
    assert profiles.used_blocks(process.averaging["only"])
    with one_at_a_time():
        models.assert_close(found.metrics, process.next(*given).metrics)
    # Blocks put the largest clients first, and the order of teachers has no effect.
    models.assert_close(
        *(run[0]._replace(teachers=np.sort(run[0].teachers, 1)) for run in teachers)
    )
    assert teachers[0][0].teachers.shape[1] == len(SIZES) - 2  # one is empty, and one not finite


@pytest.mark.parametrize(
    ("layers", "settings"),
    [
        ([keras.layers.BatchNormalization], {}),
        ([lambda: keras.layers.Dropout(0.5)], {}),
        ([lambda: keras.layers.Dense(2, activity_regularizer="l2")], {}),
        ([lambda: keras.layers.Activation(lambda x: x - x[:1])], {}),
        ([], {"faults": FaultOptions(stragglers=0.5)}),
    ],
)
def test_whatever_sees_a_client_as_a_whole_keeps_the_loop(layers, settings):
    network, plain = Network(models.tiny(extra=[make() for make in layers])), LocalOptions()
    assert blocks.are_possible(AveragingRound(Network(models.tiny())), RoundConfig(plain, 0))
    assert not blocks.are_possible(
        AveragingRound(network), RoundConfig(plain, 0)._replace(**settings)
    )


def test_stored_states_go_through_blocks_as_they_do_one_at_a_time(
    digits_file, tmp_path, monkeypatch
):
    data = pipelines.partition(digits_file, tmp_path / "data", scheme="iid", clients=16)
    options = {"method": "standalone", "architectures": "mlp-3", "model": "mlp-3", "rounds": 2}
    options |= {"clients_per_round": 16, "pretrain_steps": 0}
    found, formed, group = [], [], blocks.group
    monkeypatch.setattr(
        blocks, "group", lambda *a, **k: formed.append(group(*a, **k)) or formed[-1]
    )
    for least in (16, 17):
        monkeypatch.setattr(blocks, "MIN_COHORT", least)
        pipelines.train(data, tmp_path / str(least), **options)
        states = Run(tmp_path / str(least)).last_checkpoint().client_states
        found.append({n: load_state(states.folder, own) for n, own in states.entries.items()})
    assert [*map(bool, formed)] == [True, True, False, False]
    models.assert_close(*found)


@pytest.mark.parametrize("name", ["scaffold", "swa"])
def test_any_client_step_runs_in_blocks_of_equal_size(name):
    method = methods.build(name, epochs=2)
    process, sizes = method.process, [0, 3, 5, 5] * 16
    states = [[method.new_client_state(0)] * len(sizes)] * method.keeps_client_state
    assert_as_one_at_a_time(process, with_one_bad_client(process, [3, *sizes[1:]]), *states)


def test_a_damaged_client_ends_the_round_and_no_state_is_saved_twice():
    local = LocalOptions(**SMALL_BATCHES)
    process = build_pfedmoe(models.tiny, [models.tiny], local=local)
    cohort = [process.client(models.rows(200 - n, n), id=n) for n in range(42)]
    cohort[-1] = {**cohort[-1], "x": cohort[-1]["x"][:, :1]}  # it is in the last block
    saved, states = [], [process.new_client_state(0)] * len(cohort)
    with runtime.using(runtime.LocalRuntime(1)), pytest.raises(TypeError, match="shape"):
        runtime.stream(
            lambda at, _: saved.append(at), process.next, process.initialize(), cohort, states
        )
    assert saved and len(saved) == len(set(saved))
