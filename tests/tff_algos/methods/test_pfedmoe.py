import keras
import numpy as np
import pytest
import tensorflow_federated as tff
import tree
from scipy.special import expit, softmax

from keras_models.base.errors import InputError
from support import methods, models
from support.methods import DATA, RATE
from tff_algos import LocalOptions, PfedmoeOptions, build_pfedmoe

PRIVATE = [lambda: models.tiny(1, hidden=7), lambda: models.tiny(2, [keras.layers.Dense(5)], 11)]
SHARED_SIZE = (models.WIDTH + 1) * models.HIDDEN


@pytest.fixture(scope="module")
def process():
    options = PfedmoeOptions(gate_width=2, gate_rate_share=0.5)
    return build_pfedmoe(
        models.tiny, PRIVATE, options=options, local=LocalOptions(learning_rate=RATE)
    )


def one_round(process, numbers, architectures, state=None):
    cohort = [process.client(DATA[n], id=n) for n in numbers]
    states = [process.new_client_state(index) for index in architectures]
    return process.next(state or process.initialize(), cohort, states)


def parts_of(process, state, client_state):
    parts = process.models.parts(
        int(client_state["architecture"]), state.model, client_state["weights"]
    )
    return tree.map_structure(np.asarray, parts)


def mixture(weights, x, statistics=None):
    """Logits and the shared expert's weight. With `statistics`, as in inference."""
    switch, first, second, *affine = weights["gate"]

    def normalise(rows, layer):
        mean, variance = (
            (statistics[layer], statistics[3 + layer])
            if statistics
            else (rows.mean(0), rows.var(0))
        )
        if layer == 0:
            shares = softmax(switch, axis=1)
            mean = shares[0, 0] * mean + shares[0, 1] * rows.mean(1, keepdims=True)
            variance = shares[1, 0] * variance + shares[1, 1] * rows.var(1, keepdims=True)
        return (rows - mean) / np.sqrt(variance + 1e-5) * affine[layer] + affine[3 + layer]

    gate = softmax(normalise(expit(normalise(normalise(x, 0) @ first, 1)) @ second, 2), axis=1)
    shared = models.hidden(weights["shared"], x) @ weights["projection"][0]
    mixed = gate[:, :1] * shared + gate[:, 1:] * models.hidden(weights["private"], x)
    return mixed @ weights["head"][0] + weights["head"][1], gate[:, 0]


def test_a_round_and_a_prediction_agree_with_numpy(process):
    before = parts_of(process, process.initialize(), process.new_client_state(0))
    start = {name: part.trainable for name, part in before.items()}
    state, states, metrics = one_round(process, [0, 1], [0, 0])
    trained = []
    for x, y in DATA[:2]:
        slopes = models.gradient(
            lambda w, x=x, y=y: models.cross_entropy(y, mixture(w, x)[0]), start
        )
        rates = {name: RATE * (0.5 if name == "gate" else 1) for name in start}
        trained.append({n: models.combine((1, start[n]), (-rates[n], slopes[n])) for n in start})
    shared = models.combine((7 / 19, trained[0]["shared"]), (12 / 19, trained[1]["shared"]))
    after, expected = parts_of(process, state, states[1]), {**trained[1], "shared": shared}
    models.assert_close({name: part.trainable for name, part in after.items()}, expected, 1e-4)
    assert metrics["bytes_up"] == metrics["bytes_down"] == 2 * 4 * SHARED_SIZE

    x = DATA[1][0]
    models.assert_close(after["gate"].statistics[0], 0.1 * x.mean(0))
    logits, weight = mixture(expected, x, after["gate"].statistics)
    expected = {"probabilities": softmax(logits, axis=1), "shared_weight": weight}
    models.assert_close(process.predict(state, states[1], x), expected, 1e-4)


def test_through_a_projection_every_head_starts_as_the_shared_models(process):
    parts = parts_of(process, process.initialize(), process.new_client_state(0))
    through = parts["projection"].trainable[0] @ parts["head"].trainable[0]
    models.assert_close(through, models.tiny().get_weights()[2])


def test_architectures_mix_in_one_round_and_a_batch_of_one_or_none_does_no_harm(process):
    state, states, metrics = one_round(process, [0, 3, 2], [0, 1, 1])
    assert [int(client["architecture"]) for client in states] == [0, 1, 1]
    assert all(np.isfinite(array).all() for array in tree.flatten((state, states, metrics)))
    new = process.new_client_state(1)
    models.assert_same(dict(states[2]), new)
    single, start = parts_of(process, state, states[1]), parts_of(process, state, new)
    models.assert_same(single["gate"].statistics, start["gate"].statistics)
    assert not np.array_equal(single["gate"].trainable[1], start["gate"].trainable[1])
    models.assert_same(one_round(process, [2], [0], state).state.model, state.model)


def test_no_private_weight_is_in_any_value_that_reaches_the_server(process):
    uploads = []

    def context(block):
        if isinstance(block, tff.framework.Intrinsic):
            parameter, result = (
                str(t) for t in (block.type_signature.parameter, block.type_signature.result)
            )
            if "@CLIENTS" in parameter and "@SERVER" in result:
                uploads.extend(
                    p.member for p in tff.structure.flatten(block.type_signature.parameter)
                )
        return block, False

    tff.framework.transform_postorder(process.next.to_building_block(), context)
    shapes = [
        leaf.shape for upload in uploads for leaf in tff.structure.flatten(upload) if leaf.shape
    ]
    assert shapes == [(models.WIDTH, models.HIDDEN), (models.HIDDEN,)]


def test_a_gate_fixed_on_the_private_expert_is_standalone():
    predictions = []
    for name, options in (("pfedmoe", {"shared_weight": 0}), ("standalone", {})):
        method, states = methods.build(name, epochs=2, architectures="mlp-9-6", **options), {}
        state = method.initialize()
        for _ in range(2):
            state, _ = methods.run_round(method, state, [0, 1], states)
        predictions.append(method.process.predict(state, states[1], DATA[0][0])["probabilities"])
    models.assert_close(*predictions)


def test_without_averaging_nothing_travels_and_other_clients_do_not_matter():
    method = methods.build("pfedmoe", architectures="mlp-5", sharing="none", shared_weight=0.5)
    alone, together, state = {}, {}, method.initialize()
    for _ in range(2):
        methods.run_round(method, state, [1], alone)
        state, metrics = methods.run_round(method, state, [0, 1], together)
    models.assert_same(alone[1], together[1])
    assert metrics["bytes_up"] == metrics["bytes_down"] == 0


def test_impossible_settings_are_refused(process):
    with pytest.raises(InputError, match="0 to 1"):
        process.new_client_state(2)
    with pytest.raises(InputError, match="same input shape"):
        build_pfedmoe(
            models.tiny, [lambda: keras.Sequential([keras.Input([2]), keras.layers.Dense(3)])]
        )
