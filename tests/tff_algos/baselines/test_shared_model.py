import numpy as np
import pytest
import tensorflow as tf
from scipy.special import log_softmax, softmax

from keras_models.predictor_registry import build_predictor
from keras_models.predictors.base import Parameters
from keras_models.predictors.single import with_own_gate
from support import methods, models
from support.methods import DATA, RATE, descend, fit, run_round
from support.models import combine
from tff_algos.baselines.fedavg import greedy_mean


def started(name, **options):
    method = methods.build(name, **options)
    state = method.initialize()
    return method, state, method.setting.starts[method.setting.model].trainable


def plain(weights, number, **settings):
    return descend(lambda w: fit(w, number), weights, **settings)


def test_fedprox_pulls_towards_the_global_model():
    method, state, g = started("fedprox", epochs=3, mu=0.7)

    def loss(w):
        return fit(w, 0) + 0.35 * sum(((a - b) ** 2).sum() for a, b in zip(w, g, strict=True))

    models.assert_close(run_round(method, state, [0])[0].model.trainable, descend(loss, g, 3))


@pytest.mark.parametrize("kind", ["momentum", "adam", "yogi"])
def test_fedopt_steps_on_the_mean_update(kind):
    method, state, g = started(
        "fedopt", server_optimizer=kind, server_learning_rate=0.1, adaptivity=0.02
    )
    first, second = np.zeros(g[2].shape), 1e-6 * (kind == "yogi")
    for step in (1, 2):
        before = state.model.trainable
        delta = plain(before, 0)[2] - before[2]
        state, _ = run_round(method, state, [0])
        first = 0.9 * first + delta * (1 if kind == "momentum" else 0.1)
        towards = np.sign(delta**2 - second) * delta**2 if kind == "yogi" else delta**2 - second
        second = second + 0.01 * towards
        adaptive = np.sqrt(1 - 0.99**step) / (1 - 0.9**step) / (np.sqrt(second) + 0.02)
        expected = before[2] + 0.1 * first * (1 if kind == "momentum" else adaptive)
        models.assert_close(state.model.trainable[2], expected, 1e-4)


def test_swa_is_the_mean_of_checkpoints_along_one_run():
    method, state, g = started("swa", epochs=2, snapshots=3)
    state, metrics = run_round(method, state, [0, 2])
    expected = combine(*((1 / 3, plain(g, 0, steps=steps)) for steps in (2, 4, 6)))
    models.assert_close(state.model.trainable, expected)
    assert metrics["local_steps"] == 6


def test_a_uniform_soup_is_the_mean_of_runs_at_spread_rates():
    method, state, g = started("soups", epochs=2, ingredients=3, rate_spread=2)
    expected = combine(*((1 / 3, plain(g, 0, steps=2, rate=RATE * by)) for by in (0.5, 1, 2)))
    models.assert_close(run_round(method, state, [0, 2])[0].model.trainable, expected)


def test_a_greedy_soup_keeps_only_what_does_not_hurt_and_trains_without_the_holdout():
    vectors = tf.constant([[90.0], [13.0], [8.0], [12.5]])
    mean = greedy_mean(vectors, lambda v: -tf.cast(tf.floor(10 * tf.abs(v[0] - 10)), tf.float64))
    assert float(mean[0]) == 10.25
    method, state, g = started("soups", soup="greedy", ingredients=1, holdout_share=0.5)
    moved = run_round(method, state, [1, 2, 3])[0].model.trainable
    assert all(np.isfinite(array).all() for array in moved)
    assert not np.allclose(run_round(method, state, [1])[0].model.trainable[3], plain(g, 1)[3])


def test_scaffold_corrects_each_step_and_keeps_its_controls():
    method, state, g = started("scaffold", epochs=2)
    states, zeros = {}, combine((0, g))
    control, controls = zeros, {0: zeros, 1: zeros}
    for numbers in ([0, 1], [1], [0, 1]):
        state, metrics = run_round(method, state, [*numbers, 2], states)
        trained, changes = {}, []
        for n in numbers:
            w = g
            for _ in range(2):
                w = combine((1, plain(w, n)), (-RATE, control), (RATE, controls[n]))
            changes.append(combine((-1, control), (0.5 / RATE, g), (-0.5 / RATE, w)))
            trained[n], controls[n] = w, combine((1, controls[n]), (1, changes[-1]))
        rows = sum(len(DATA[n][1]) for n in numbers)
        g = combine(*((len(DATA[n][1]) / rows, w) for n, w in trained.items()))
        control = combine((1, control), *((1 / len(DATA), change) for change in changes))
    models.assert_close(state.model.trainable, g)
    models.assert_close(states[0]["control"], np.concatenate([a.ravel() for a in controls[0]]))
    assert not states[2]["control"].any()
    assert metrics["bytes_up"] == 3 * 2 * 4 * models.tiny().count_params()


def predicted(method, state, x):
    predictor = build_predictor(method.describe_model().predictor)
    parameters = Parameters(state.model, method.describe_model().fixed)
    return tf.function(predictor.zero_shot)(parameters, x)["probabilities"]


def member(state, index):
    return [np.asarray(array)[index] for array in state.model.stacked.trainable]


def test_an_ensemble_is_two_runs_with_their_own_cohorts_and_the_mean_of_their_probabilities():
    method, state, g = started("ensemble", clients_per_round=1)
    assert any(len(set(method.sample_cohort(number))) == 2 for number in range(1, 5))
    state, metrics = run_round(method, state, [0, 1])
    models.assert_close([member(state, 0), member(state, 1)], [plain(g, 0), plain(g, 1)])
    by_member = [softmax(models.logits(plain(g, n), DATA[0][0]), axis=1) for n in (0, 1)]
    models.assert_close(predicted(method, state, DATA[0][0]), np.mean(by_member, axis=0))
    assert metrics["bytes_down"] == 2 * 4 * models.tiny().count_params()


def test_an_ensemble_logs_each_client_once_even_if_two_members_drew_it():
    method, state, g = started("ensemble", training={"logged_clients": len(DATA)})
    table = run_round(method, state, [0, 1, 1, 3])[1]["by_client"]
    expected = [[1, len(y), fit(g, n)] if len(y) else [0, 0, 0] for n, (_, y) in enumerate(DATA)]
    models.assert_close(table[:, :3], np.array(expected))


def test_fedmix_agrees_with_numpy_and_moves_all_experts_to_every_client():
    method, state, g = started("fedmix", experts=2, damping=0.5, entropy_bonus=0.3)
    state, _ = run_round(method, state, [0, 1], states := {})  # so that experts and gates differ
    experts, results = [member(state, index) for index in range(2)], []
    for n in (0, 1):
        x, y = DATA[n]

        def joint(experts, gate, x=x, y=y):
            blend = zip(softmax(gate["blend"]), experts, strict=True)
            features = sum(share * models.hidden(w, x) for share, w in blend)
            fits = [log_softmax(models.logits(w, x), axis=1)[np.arange(len(y)), y] for w in experts]
            return log_softmax(features @ gate["kernel"] + gate["bias"], axis=1) + np.stack(fits, 1)

        table, gate = np.array(state.optimizer), dict(states[n])
        for label in set(y):
            table[label] += 0.5 * (
                softmax(joint(experts, gate)[y == label].mean(0) / 0.3) - table[label]
            )
        after = descend(
            lambda w, q=table[y], joint=joint: -(q * joint(*w)).sum(1).mean(), [experts, gate]
        )
        results.append((np.bincount(y, minlength=3)[:, None] * table, *after))
    state, metrics = run_round(method, state, [0, 1, 2], states)

    rows = results[0][0] + results[1][0]
    for index in range(2):
        shares = [
            (counts[:, index].sum() / rows[:, index].sum(), w[index]) for counts, w, _ in results
        ]
        models.assert_close(member(state, index), combine(*shares))
    models.assert_close(dict(states[1]), results[1][2])
    shares = np.array([0.5, 0.3, 0.2]) @ (rows / rows.sum(1, keepdims=True))
    models.assert_close(state.model.shares, shares)
    formula = 2 * 3 * 2 * sum(array.size for array in g)  # 2·N·M·P
    gates = 3 * sum(array.size for array in dict(states[1]).values())
    assert metrics["bytes_down"] + metrics["bytes_up"] == 4 * (formula + gates)

    x, experts = DATA[0][0], [member(state, index) for index in range(2)]
    by_expert = np.stack([softmax(models.logits(w, x), axis=1) for w in experts], 1)

    def by_gate(gate):
        features = np.average([models.hidden(w, x) for w in experts], 0, softmax(gate["blend"]))
        return (
            softmax(features @ gate["kernel"] + gate["bias"], axis=1)[..., None] * by_expert
        ).sum(1)

    state, _ = run_round(method, state, [2], states)  # an empty round keeps the gates
    gated = [by_gate(dict(states[n])) for n in (0, 1)]
    models.assert_close(predicted(method, state, x), np.average(gated, 0, [7, 12]))
    for number, expected in ((1, gated[1]), (2, np.average(gated, 0, [7, 12]))):
        model = with_own_gate(Parameters(state.model, {}), dict(states[number])).model
        models.assert_close(predicted(method, state._replace(model=model), x), expected)
