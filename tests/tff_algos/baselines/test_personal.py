import numpy as np
import pytest
import tensorflow as tf
import tree
from scipy.special import log_softmax, softmax

from support import methods, models
from support.methods import DATA, descend, fit, run_round
from tff_algos.baselines.fedkd import truncated

X, Y = DATA[1]


def started(name, **options):
    own = {} if name == "finetune" else {"architectures": "mlp-6"}
    method = methods.build(name, **own, **options)
    return method, method.initialize(), {}


def parts_of(method, state, states, number=1):
    own = states.get(number) or method.new_client_state(number)
    parts = method.process.models.parts(0, state.model, own["weights"])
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
    for own, other in (("private", "shared"), ("shared", "private")):
        fixed = models.logits(before[other].trainable, X)

        def loss(w, fixed=fixed):
            logits = models.logits(w, X)
            mix = models.cross_entropy(Y, (logits + fixed) / 2)
            return fit(w, 1) + divergence(fixed, logits) + mix

        models.assert_close(after[own].trainable, descend(loss, before[own].trainable))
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

    def own(number):
        parts = parts_of(method, state, states, number)
        return [parts["private"].trainable, parts["projection"].trainable]

    means = np.stack([represent(own(1), X)[label == Y].mean(0) for label in range(3)])
    (row,), (label,) = DATA[3]
    means[label] = (means[label] + represent(own(3), row)) / 2
    models.assert_close(state.model["shared"]["means"].statistics, (means, np.ones(3)))
    assert metrics["bytes_up"] == 4 * (3 + 1) * models.HIDDEN

    nearest = ((represent(own(1), X)[:, None] - means) ** 2).sum(2).argmin(1)
    assert (method.process.predict(state, states[1], X)["probabilities"].argmax(1) == nearest).all()
    assert (method.process.predict(state, states[3], X)["probabilities"][:, label] == 1).all()
    expected = descend(lambda w: fit(w[0], 1) + ((represent(w, X) - means[Y]) ** 2).mean(), own(1))
    state, _ = run_round(method, state, [1], states)
    models.assert_close(own(1), expected)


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


@pytest.mark.parametrize(("energy", "rank"), [(0.5, 1), (0.9, 2), (0.99, 3)])
def test_truncation_keeps_the_fewest_values_that_hold_the_energy(energy, rank):
    kept, count = truncated(tf.constant(np.diag([4, 3, 1] + [0] * 17), tf.float32), energy)
    models.assert_close(np.diag(kept)[:3], np.array([4, 3, 1]) * (np.arange(3) < rank))
    assert count == rank * 41
