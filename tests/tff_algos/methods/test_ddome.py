import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
import tree
from scipy.special import softmax

from keras_models.base.errors import InputError
from keras_models.experts import routing
from support import models
from tff_algos import DdomeOptions, LocalOptions, build_ddome, build_fedavg, runtime
from tff_algos.core.types import REPORTED_COUNTS
from tff_algos.runtime.engine import intrinsics, placed

M, K, RATE, GATE_RATE = 7, 2, 0.3, 0.2
SERVER_X = models.rows(50, 99)[0]
EXPERT_SIZE = models.tiny().count_params()
GATE_SIZE = (models.HIDDEN + 1) * 64 + 65 * M


def build(experts=M, top_k=K, local=None, changes=None, common=None, **settings):
    seeds = itertools.count(1)
    options = DdomeOptions(
        experts=experts, top_k=top_k, gate_learning_rate=GATE_RATE, **changes or {}
    )
    local = LocalOptions(learning_rate=RATE, **local or {})
    return build_ddome(
        lambda: models.tiny(next(seeds)),
        common or models.tiny(),
        SERVER_X,
        options=options,
        local=local,
        **settings,
    )


@pytest.fixture(scope="module")
def process():
    return build()


def cohort_of(process, sizes=(6, 9, 4), anchors=(5, None, None)):
    pairs = enumerate(zip(sizes, anchors, strict=True))
    return [
        process.client(models.rows(size, number), id=number, anchor=anchor)
        for number, (size, anchor) in pairs
    ]


def expert(model, index):
    return [array[index] for array in model.experts.trainable]


@pytest.mark.parametrize("adjusts", [False, True])
def test_a_round_agrees_with_numpy(adjusts):
    process = build(local={"logit_adjustment": adjusts})
    before = process.initialize()
    after = process.next(before, cohort_of(process)).state.model
    gate, common = list(before.model.gate), models.tiny().get_weights()
    reference = models.hidden(common, SERVER_X)
    scale = np.sqrt(reference.var(0) + 0.01 * reference.var(0).mean())

    gate_slopes, expert_slopes = [], {}
    for number, (size, anchor) in enumerate([(6, 5), (9, None), (4, None)]):
        x, y = models.rows(size, number)
        embedding = (models.hidden(common, x) - reference.mean(0)) / scale
        offset = np.log((np.bincount(y, minlength=3) + 1) / (size + 3)) * adjusts
        pooled = softmax(models.logits(gate, embedding), axis=1).sum(0)
        keys = [anchor] if anchor else list(np.argsort(-pooled)[:K])

        def loss(weights, x=x, y=y, embedding=embedding, keys=keys, anchor=anchor, offset=offset):
            scores = models.logits(weights[0], embedding)
            shares = softmax(scores[:, keys], axis=1)
            mixed = sum(
                shares[:, [slot]] * models.logits(held, x) for slot, held in enumerate(weights[1:])
            )
            tie = models.cross_entropy(np.full(len(y), anchor), scores) if anchor else 0
            return models.cross_entropy(y, mixed + offset) + tie

        slopes = models.gradient(loss, [gate, *(expert(before.model, key) for key in keys)])
        gate_slopes.append((slopes[0], size))
        for key, slope in zip(keys, slopes[1:], strict=True):
            expert_slopes.setdefault(key, []).append((slope, size))

    def stepped(weights, slopes, rate):
        total = sum(size for _, size in slopes)
        return [
            w - rate * sum(slope[number] * size / total for slope, size in slopes)
            for number, w in enumerate(weights)
        ]

    models.assert_close(after.gate, stepped(gate, gate_slopes, GATE_RATE))
    assert 3 <= len(expert_slopes) < M
    for key in range(M):
        models.assert_close(
            expert(after, key), stepped(expert(before.model, key), expert_slopes.get(key, []), RATE)
        )


def test_one_expert_without_anchors_is_fedavg():
    def model_fn():
        return models.tiny(extra=[keras.layers.BatchNormalization()])

    local = LocalOptions(batch_size=4, local_epochs=2, momentum=0.9)
    routed = build_ddome(
        model_fn, models.tiny(), SERVER_X, options=DdomeOptions(experts=1), local=local
    )
    results = []
    for process in (routed, build_fedavg(model_fn, local=local)):
        state = process.initialize()
        for _ in range(3):
            state = process.next(
                state, [process.client(models.rows(n, n), id=n) for n in (11, 6)]
            ).state
        results.append(state.model)
    models.assert_close(
        tree.map_structure(lambda stacked: stacked[0], results[0].experts), results[1]
    )


@pytest.mark.parametrize(
    "optimizer",
    [tff.learning.optimizers.build_sgdm(1.0, 0.9), tff.learning.optimizers.build_adam(0.1)],
)
def test_an_expert_that_nobody_held_keeps_every_bit_under_server_momentum(optimizer):
    process = build(server_optimizer=optimizer)
    first = process.next(process.initialize(), cohort_of(process, (5, 5), (0, 1))).state
    second = process.next(first, cohort_of(process, (5, 0), (1, 0))).state
    models.assert_same(expert(second.model, 0), expert(first.model, 0))
    assert not np.array_equal(expert(second.model, 1)[0], expert(first.model, 1)[0])
    third = process.next(second, cohort_of(process, (0, 0), (None, 0))).state
    models.assert_same(third.model, second.model)


def test_no_value_with_all_experts_travels(process):
    calls = {}

    def context(block):
        if isinstance(block, tff.framework.Intrinsic):
            calls.setdefault(block.uri, []).append(block.type_signature)
        return block, False

    tff.framework.transform_postorder(process.next.to_building_block(), context)

    def size(spec):
        return sum(np.prod(leaf.shape, dtype=int) for leaf in tff.structure.flatten(spec))

    (select,), (aggregate,) = calls["federated_select"], calls["federated_aggregate"]
    assert select.parameter[0].member.shape == (K,)
    assert size(select.result.member.element) == EXPERT_SIZE
    assert size(aggregate.parameter[0].member) == K * EXPERT_SIZE + K + 1  # with keys and weight
    broadcast = sorted(size(call.parameter.member) for call in calls["federated_broadcast"])
    assert broadcast == [1, GATE_SIZE]  # the round's number, and the gate
    assert sorted(size(call.parameter.member) for call in calls["federated_sum"]) == [
        1,
        M,
        len(REPORTED_COUNTS) + 1,
    ]
    (mean,) = calls["federated_weighted_mean"]
    assert [size(operand.member) for operand in mean.parameter] == [GATE_SIZE, 1]
    local = ("federated_zip", "federated_value", "federated_map", "federated_apply", "sequence")
    moving = {uri.removeprefix("federated_") for uri in calls if not uri.startswith(local)}
    assert moving == {"select", "aggregate", "broadcast", "sum", "weighted_mean"}


def test_counted_traffic_is_the_formula_and_the_bytes_that_pass(monkeypatch):
    passed = {"down": 0, "up": 0}

    def count(way, value):
        passed[way] += sum(
            t.numpy().nbytes for t in tree.flatten(value) if t.dtype == tf.float32 and t.shape.rank
        )
        return value

    def tap(uri, wrap):
        original = intrinsics._INTRINSICS[uri]
        monkeypatch.setitem(
            intrinsics._INTRINSICS, uri, lambda signature, value: wrap(original, signature, value)
        )

    def counted(way, node):
        return placed.PerClient(lambda value: count(way, value), node)

    tap("federated_broadcast", lambda run, s, value: counted("down", run(s, value)))
    tap("federated_select", lambda run, s, value: counted("down", run(s, value)))
    tap("federated_sum", lambda run, s, value: run(s, counted("up", value)))
    for uri in ("federated_aggregate", "federated_weighted_mean"):
        tap(uri, lambda run, s, value: run(s, (counted("up", value[0]), *value[1:])))
    process = build()
    with runtime.using(runtime.LocalRuntime(1)):
        metrics = process.next(process.initialize(), cohort_of(process)).metrics

    anchors, ordinary = 1, 2
    formula = 4 * (3 * GATE_SIZE + (anchors + K * ordinary) * EXPERT_SIZE)
    assert metrics["bytes_down"] == metrics["bytes_up"] == formula
    padding = 4 * anchors * (K - 1) * EXPERT_SIZE
    assert passed == {"down": formula + padding, "up": formula + padding}


def test_an_inner_sum_gives_the_same_model_and_is_counted_m_wide(process):
    dense = build(sum_factory=tff.aggregators.SumFactory())
    output = dense.next(dense.initialize(), cohort_of(dense))
    models.assert_close(
        output.state.model, process.next(process.initialize(), cohort_of(process)).state.model
    )
    assert output.metrics["bytes_up"] == 4 * 3 * (GATE_SIZE + M * EXPERT_SIZE)


def test_ties_go_to_the_lower_experts_in_training_and_in_prediction(process):
    state = process.initialize()
    state = state._replace(
        model=state.model._replace(gate=tree.map_structure(np.zeros_like, state.model.gate))
    )
    after = process.next(state, cohort_of(process, [8], [None])).state
    changed = [
        key
        for key in range(M)
        if (expert(after.model, key)[0] != expert(state.model, key)[0]).any()
    ]
    assert changed == [0, 1]
    assert set(process.zero_shot(state, SERVER_X)["expert"]) == {0}


def test_two_devices_give_the_one_device_result(process):
    strategy = tf.distribute.MirroredStrategy(
        ["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()
    )
    states = [
        built.next(built.initialize(), cohort_of(built)).state
        for built in (process, build(strategy=strategy))
    ]
    models.assert_close(*states)


def test_impossible_settings_are_refused(process):
    with pytest.raises(InputError, match=r"K = 3.*M = 2"):
        build(experts=2, top_k=3)
    with pytest.raises(InputError, match="0 to 6"):
        cohort_of(process, [3], [M])


def has_changed(after, before):
    return any(
        (a != b).any() for a, b in zip(tree.flatten(after), tree.flatten(before), strict=True)
    )


def test_each_experts_load_and_the_entropy_count_ordinary_clients(process):
    state = process.initialize()
    state = state._replace(model=state.model._replace(gate=models.combine((0, state.model.gate))))
    metrics = process.next(state, cohort_of(process, (6, 9, 4, 0), (5, None, None, None))).metrics
    assert [metrics[f"load_{index}"] for index in range(M)] == [2, 2, 0, 0, 0, 0, 0]
    assert metrics["routing_entropy"] == pytest.approx(np.log(2))


def test_balance_pushes_the_gate_from_the_experts_in_demand(process):
    balanced = build(changes={"balance": 0.5})
    demand = np.eye(M, dtype=np.float32)[3]
    state = balanced.initialize()
    state = state._replace(optimizer={**state.optimizer, "demand": demand})
    (client,) = cohort = cohort_of(process, [9], [None])
    after, metrics = balanced.next(state, cohort)
    plain = process.next(process.initialize(), cohort).state.model.gate

    def loss(gate):
        return (
            0.5 * M * softmax(models.logits(gate, client["embedding"].numpy()), axis=1)[:, 3].mean()
        )

    slopes = models.gradient(loss, state.model.gate)
    models.assert_close(after.model.gate, models.combine((1, plain), (-GATE_RATE, slopes)))
    load = np.array([metrics[f"load_{index}"] for index in range(M)])
    models.assert_close(after.optimizer["demand"], 0.9 * demand + 0.1 * load / K)


def test_disjoint_training_takes_turns_and_the_gates_rate_decays(process):
    turns = build(changes={"order": "experts_first", "switch_round": 2, "gate_decay": 0.5})
    state, cohort = turns.initialize(), cohort_of(process)
    early, late = (
        turns.next(state._replace(round=np.int32(n)), cohort).state.model for n in (1, 2)
    )
    assert has_changed(early.experts, state.model.experts) and not has_changed(
        early.gate, state.model.gate
    )
    assert not has_changed(late.experts, state.model.experts)
    joint = process.next(state, cohort).state.model.gate
    models.assert_close(late.gate, models.combine((0.75, state.model.gate), (0.25, joint)))


def test_a_trunk_is_averaged_over_everyone_and_travels_once():
    process = build(changes={"expert_layers": 1})
    state = process.initialize()
    after, metrics = process.next(state, cohort_of(process, (6, 9), (5, 2)))
    trained = []
    for number, (size, key) in enumerate([(6, 5), (9, 2)]):
        x, y = models.rows(size, number)
        start = [*state.model.trunk.trainable, *expert(state.model, key)]
        slopes = models.gradient(
            lambda w, x=x, y=y: models.cross_entropy(y, models.logits(w, x)), start
        )
        trained.append(models.combine((1, start), (-RATE, slopes)))
        models.assert_close(expert(after.model, key), trained[-1][2:])
    trunk = models.combine((0.4, trained[0][:2]), (0.6, trained[1][:2]))
    models.assert_close(after.model.trunk.trainable, trunk)
    assert metrics["bytes_up"] == 2 * 4 * (GATE_SIZE + EXPERT_SIZE)
    answer = process.zero_shot(after, x)
    chosen = [[*trunk, *expert(after.model, key)] for key in answer["expert"]]
    expected = [softmax(models.logits(w, row)) for w, row in zip(chosen, x, strict=True)]
    models.assert_close(answer["probabilities"], np.array(expected))


def test_covering_takes_the_expert_for_the_rows_that_are_left():
    logits = np.log(np.float32([[0.5, 0.45, 0.05]] * 3 + [[0.05, 0.05, 0.9]]))
    assert list(routing.top_experts(logits, 2)[0]) == [0, 1]
    experts, gains = routing.covering_experts(logits, 3)
    assert list(experts) == [0, 2, 1]
    models.assert_close(gains, np.array([1.55, 0.85, 0]) / 4)


def test_a_common_expert_without_a_head_gives_its_output_as_the_embedding():
    encoder = keras.Sequential([keras.Input([models.WIDTH]), keras.layers.Dense(6)])
    (client,) = cohort_of(build(common=encoder), [5], [None])
    reference = encoder(SERVER_X).numpy()
    scale = np.sqrt(reference.var(0) + 0.01 * reference.var(0).mean())
    models.assert_close(client["embedding"], (encoder(client["x"]) - reference.mean(0)) / scale)


def test_from_7_to_50_experts_traffic_grows_only_by_the_gates_last_layer(process):
    wide = build(experts=50)
    few, many = (
        built.next(built.initialize(), cohort_of(built)).metrics for built in (process, wide)
    )
    for way in ("bytes_down", "bytes_up"):
        assert many[way] - few[way] == 3 * 4 * 65 * (50 - M)


def test_selection_decides_which_experts_a_client_trains_and_predicts_with(process):
    covering, trained, used = build(changes={"selection": "cover"}), [], []
    x, y = models.rows(12, 0)
    embedding = process.client((x, y), id=0)["embedding"].numpy()
    # Most rows like experts 0 and 1 almost equally. The two with the largest feature need expert 2.
    feature = embedding.std(0).argmax()
    threshold = np.sort(embedding[:, feature])[-3]
    state = process.initialize()
    kernel, bias, output, output_bias = gate = tree.map_structure(np.zeros_like, state.model.gate)
    kernel[feature, 0], bias[0], output[0, 2] = 1, -threshold, 1e4
    output_bias[:2] = 8.1, 8
    state = state._replace(model=state.model._replace(gate=gate))
    for built in (process, covering):
        metrics = built.next(state, [built.client((x, y), id=0)]).metrics
        trained.append({key for key in range(M) if metrics[f"load_{key}"]})
        used.append(set(built.zero_shot(state, x)["expert"]))
    assert trained == [{0, 1}, {0, 2}]
    assert used == [{0}, {0, 2}]


def test_with_adapt_a_script_predicts_with_the_label_mix_of_the_new_clients_rows(process):
    adapting = build(local={"adapt": True}, changes={"mix": False})
    state = process.initialize()
    plain = process.zero_shot(state, SERVER_X)["probabilities"]
    mostly_first = SERVER_X[np.argsort(-plain[:, 0])[:15]]
    unadapted, adapted = (
        built.zero_shot(state, mostly_first)["probabilities"][:, 0] for built in (process, adapting)
    )
    assert (adapted > unadapted).all()
