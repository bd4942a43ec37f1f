import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
import tree
from scipy.special import expit, log_softmax, softmax

from keras_models.base.errors import InputError
from keras_models.core.network import Network
from keras_models.core.random import derive_seed
from keras_models.core.structures import Update, Weights
from keras_models.personalized.baselines import _NOISE_WIDTH, LocalLayers, find_layers, generate
from keras_models.tasks.classification import Classification
from support import methods, models
from support.adam import adam
from support.methods import DATA, descend, fit, run_round
from tff_algos import LocalOptions
from tff_algos.baselines.class_features import FedGen, FedGenOptions
from tff_algos.baselines.mutual import FedKd, FedKdOptions, truncated
from tff_algos.client.context import RoundConfig

X, Y = DATA[1]


def started(name, **options):
    private = {} if name in ("finetune", "pflmoe", "fedbn") else {"architectures": "mlp-6"}
    method = methods.build(name, **private, **options)
    return method, method.initialize(), {}


def parts_of(method, state, states, number=1):
    client_state = states.get(number) or method.new_client_state(number)
    parts = method.process.models.parts(0, state.model, client_state["weights"])
    return tree.map_structure(np.asarray, parts)


def divergence(teacher, logits):
    target = log_softmax(teacher, axis=1)
    return (np.exp(target) * (target - log_softmax(logits, axis=1))).sum(1).mean()


def test_standalone_trains_alone_and_sends_nothing():
    method, state, states = started("standalone")
    start = parts_of(method, state, states)["private"].trainable
    for _ in range(2):
        state, metrics = run_round(method, state, [0, 1, 2], states)
    expected = descend(lambda w: fit(w, 1), start, steps=2)
    models.assert_close(parts_of(method, state, states)["private"].trainable, expected)
    assert metrics["bytes_up"] == metrics["bytes_down"] == 0


def test_finetune_is_fedavg_and_then_each_clients_own_steps():
    method, state, states = started("finetune", finetune_epochs=2)
    shared = descend(lambda w: fit(w, 0), state.model["shared"]["shared"].trainable)
    state, _ = run_round(method, state, [0], states)
    assert not states
    with methods.serving(method):
        method.before_evaluation(state, lambda: methods.cohort(method, [0, 1], states))
    expected = softmax(models.logits(descend(lambda w: fit(w, 1), shared, 2), X), axis=1)
    models.assert_close(method.process.predict(state, states[1], X)["probabilities"], expected)


def test_fedapen_trains_both_models_and_their_mix():
    method, state, states = started("fedapen", holdout_share=0)
    before = parts_of(method, state, states)
    state, _ = run_round(method, state, [1, 2], states)
    after = parts_of(method, state, states)
    for name, other in (("private", "shared"), ("shared", "private")):
        fixed = models.logits(before[other].trainable, X)

        def loss(w, fixed=fixed):
            logits = models.logits(w, X)
            mix = models.cross_entropy(Y, (logits + fixed) / 2)
            return fit(w, 1) + divergence(fixed, logits) + mix

        models.assert_close(after[name].trainable, descend(loss, before[name].trainable))
    mix = sum(models.logits(after[name].trainable, X) for name in ("private", "shared")) / 2
    predicted = method.process.predict(state, states[1], X)["probabilities"]
    models.assert_close(predicted, softmax(mix, axis=1))


def test_fedapens_balance_moves_to_the_better_model_and_stays_within_0_and_1():
    method, state, states = started("fedapen", holdout_share=0.99, balance_learning_rate=100)
    shared = state.model["shared"]["shared"]
    good = tree.map_structure(np.float32, descend(lambda w: fit(w, 1), shared.trainable, 30))
    state.model["shared"]["shared"] = shared._replace(trainable=good)
    run_round(method, state, [1], states)
    assert parts_of(method, state, states)["balance"].statistics == (0,)


def test_fedproto_shares_class_means_pulls_towards_them_and_predicts_the_nearest():
    method, state, states = started("fedproto")
    state, metrics = run_round(method, state, [1, 2, 3], states)

    def represent(parts, x):
        return models.hidden(parts[0], x) @ parts[1][0]

    def private(number):
        parts = parts_of(method, state, states, number)
        return [parts["private"].trainable, parts["projection"].trainable]

    means = np.stack([represent(private(1), X)[label == Y].mean(0) for label in range(3)])
    (row,), (label,) = DATA[3]
    means[label] = (means[label] + represent(private(3), row)) / 2
    models.assert_close(state.model["shared"]["means"].statistics, (means, np.ones(3)))
    assert metrics["bytes_up"] == 4 * (3 + 1) * models.HIDDEN

    nearest = ((represent(private(1), X)[:, None] - means) ** 2).sum(2).argmin(1)
    assert (method.process.predict(state, states[1], X)["probabilities"].argmax(1) == nearest).all()
    assert (method.process.predict(state, states[3], X)["probabilities"][:, label] == 1).all()
    expected = descend(
        lambda w: fit(w[0], 1) + ((represent(w, X) - means[Y]) ** 2).mean(), private(1)
    )
    state, _ = run_round(method, state, [1], states)
    models.assert_close(private(1), expected)


def test_fedkd_trains_teacher_and_student_and_sends_a_truncated_update():
    method, state, states = started("fedkd", first_energy=0.5)
    before = parts_of(method, state, states)
    names = ("private", "shared", "projection")
    start = [before[name].trainable for name in names]
    fixed, errors = [models.logits(w, X) for w in start[:2]], fit(start[0], 1) + fit(start[1], 1)

    def loss(weights):
        teacher, student, (projection,) = weights
        gap = ((models.hidden(teacher, X) - models.hidden(student, X) @ projection) ** 2).mean()
        gap += divergence(fixed[1], models.logits(teacher, X))
        gap += divergence(fixed[0], models.logits(student, X))
        return fit(teacher, 1) + fit(student, 1) + gap / errors

    teacher, student, projection = descend(loss, start)
    state, metrics = run_round(method, state, [1], states)
    after = parts_of(method, state, states)
    models.assert_close([after[n].trainable for n in names[::2]], [teacher, projection])
    left, values, right = np.linalg.svd(student[0] - start[1][0])
    assert values[0] ** 2 > 0.5 * (values**2).sum()
    models.assert_close(
        after["shared"].trainable[:2],
        (start[1][0] + values[0] * np.outer(left[:, 0], right[0]), student[1]),
    )
    assert metrics["bytes_up"] == 4 * ((4 + 5 + 1) + 5 + (5 + 3 + 1) + 3) < metrics["bytes_down"]


def test_fedkds_energy_rises_linearly_to_last_energy_over_energy_rounds():
    options = FedKdOptions(first_energy=0.2, last_energy=0.9, energy_rounds=4)
    values = np.sqrt(np.float32([0.25, 0.2, 0.15, 0.14, 0.13, 0.08, 0.05] + [0] * 23))
    before, after = ({"shared": Weights((np.diag(v),), (), ())} for v in (0 * values, values))
    training, ranks = RoundConfig(LocalOptions(), 0), []
    for done in (0, 1, 2, 3, 4, 9):
        context = training.client_context({"id": 0, "x": X, "y": Y}, done, Classification(3))
        (sent,) = FedKd.upload(options, before, after, context)[0]["shared"].trainable
        energy = np.interp(done, [0, 4], [0.2, 0.9])
        ranks.append(1 + np.searchsorted(np.cumsum(values**2), energy))
        models.assert_close(sent, np.diag(values * (np.arange(30) < ranks[-1])))
    assert ranks == [1, 2, 3, 4, 6, 6]


@pytest.mark.parametrize(("energy", "rank"), [(0.5, 1), (0.9, 2), (0.99, 3)])
def test_truncation_keeps_the_fewest_values_that_hold_the_energy(energy, rank):
    kept, count = truncated(tf.constant(np.diag([4, 3, 1] + [0] * 17), tf.float32), energy)
    models.assert_close(np.diag(kept)[:3], np.array([4, 3, 1]) * (np.arange(3) < rank))
    assert count == rank * 41


def test_fedbn_averages_every_layer_but_the_named_ones():
    method, state, states = started("fedbn", local_layers="head")
    start = method.setting.starts[method.setting.model].trainable
    state, metrics = run_round(method, state, [0, 1], states)
    trained = [descend(lambda w, n=n: fit(w, n), start) for n in (0, 1)]
    shared = models.combine((7 / 19, trained[0][:2]), (12 / 19, trained[1][:2]))
    expected = softmax(models.logits([*shared, *trained[1][2:]], X), axis=1)
    models.assert_close(method.process.predict(state, states[1], X)["probabilities"], expected)
    assert metrics["bytes_up"] == 2 * 4 * sum(array.size for array in shared)
    assert not method.warnings([])


def test_batch_norm_stays_local_with_its_statistics_and_layers_are_found_by_any_name():
    network = Network(models.tiny(extra=[keras.layers.BatchNormalization(name="norm")]))
    for name in ("BatchNormalization", "norm", "2"):
        assert find_layers(network, [name]) == [1]
    with pytest.raises(InputError, match="Did you mean 'norm'"):
        find_layers(network, ["nrom"])
    model = LocalLayers(network, network, 0, [1])
    assert [[*map(len, part)] for part in model.start.values()] == [[2, 2, 0], [4, 0, 0]]
    models.assert_same(model.join(model.start), network.get_weights())


def test_pflmoe_fine_tunes_on_some_rows_and_fits_its_gate_on_the_others():
    options = {"finetune_epochs": 1, "gate_epochs": 1, "gate_learning_rate": 0.1}
    method, state, states = started("pflmoe", **options)
    shared = descend(lambda w: fit(w, 0), state.model["shared"]["shared"].trainable)
    state, _ = run_round(method, state, [0], states)
    with methods.serving(method):
        method.before_evaluation(state, lambda: methods.cohort(method, [1], states))
    client = method.process.client(DATA[1], id=1)
    context = method.setting.training.client_context(client, 0, method.process.network.task)
    held = np.isin(X[:, 0], context.hold_out(0.25)[1][0][:, 0])
    private = descend(lambda w: models.cross_entropy(Y[~held], models.logits(w, X[~held])), shared)

    def mixed(gate, x):
        weight = expit(models.hidden(shared, x) @ gate[0] + gate[1])
        return weight * models.logits(shared, x) + (1 - weight) * models.logits(private, x)

    zeros = [np.zeros([models.HIDDEN, 1]), np.zeros(1)]
    slopes = models.gradient(lambda g: models.cross_entropy(Y[held], mixed(g, X[held])), zeros)
    gate = [-0.1 * g / (abs(g) + 1e-7 / 0.001**0.5) for g in slopes]  # Adam's first step
    models.assert_close(parts_of(method, state, states)["gate"].trainable, gate, 1e-3)
    result = method.process.predict(state, states[1], X)["probabilities"]
    models.assert_close(result, softmax(mixed(gate, X), axis=1), 1e-4)


def same_draws(generator, rows, seed):
    return generate(generator, rows, derive_seed(0))


@pytest.mark.parametrize(("steps", "rate"), [(0, 0.1), (1, 0.02), (3, 0.1)])
def test_fedgens_generator_takes_its_steps_of_adam_against_the_mean_head(
    steps, rate, monkeypatch, random
):
    monkeypatch.setattr("tff_algos.baselines.class_features.generate", same_draws)
    width = _NOISE_WIDTH + models.CLASSES
    shapes = (width, 2), (2, 4), (4, 3), (3,), (4, 3), (3,)
    first, second, kernel, bias, *change = (np.float32(random.normal(size=s)) for s in shapes)
    # A generator of identity matrices returns its own inputs: the noise and the one-hot class.
    labels, inputs = map(np.asarray, same_draws([tf.eye(width)] * 2, 64, None))

    def loss(weights):
        features = np.maximum(inputs @ weights[0], 0) @ weights[1]
        return models.cross_entropy(labels, features @ (kernel + change[0]) + bias + change[1])

    options = FedGenOptions(generator_steps=steps, generator_learning_rate=rate)
    shared = {
        "shared": Weights((kernel, bias), (), ()),
        "generator": Weights((first, second), (), ()),
    }
    after = tf.function(functools.partial(FedGen.apply, options), autograph=False)(
        shared, {"shared": Update(change, ())}
    )
    models.assert_close(
        after["generator"].trainable, adam(loss, [first, second], steps, rate), 1e-4
    )


def test_fedgen_shares_the_head_and_trains_it_on_generated_features(monkeypatch):
    monkeypatch.setattr("tff_algos.baselines.class_features.generate", same_draws)
    method, state, states = started("fedgen", generated_weight=0.5)
    for weight in (0, 0.5):  # the first round has no trained generator
        before = parts_of(method, state, states)
        labels, features = map(np.asarray, same_draws(before["generator"].trainable, len(X), None))

        def loss(w, weight=weight, labels=labels, features=features):
            extractor, (projection,), (kernel, bias) = w
            real = models.cross_entropy(Y, models.hidden(extractor, X) @ projection @ kernel + bias)
            return real + weight * models.cross_entropy(labels, features @ kernel + bias)

        names = ("private", "projection", "shared")
        expected = descend(loss, [before[name].trainable for name in names])
        state, metrics = run_round(method, state, [1], states)
        after = parts_of(method, state, states)
        models.assert_close([after[name].trainable for name in names], expected)
    kernel, bias = after["shared"].trainable
    assert metrics["bytes_up"] == 4 * (kernel.size + bias.size)
    labels, features = generate(after["generator"].trainable, 200, derive_seed(1))
    assert np.mean((features.numpy() @ kernel + bias).argmax(1) == labels) > 0.95
