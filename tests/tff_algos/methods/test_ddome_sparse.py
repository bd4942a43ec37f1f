"""DDOME's sparse round: mixed architectures, two levels, and the cache."""

import numpy as np
import pytest
import tensorflow as tf
import tree
from scipy.special import log_softmax, softmax

from keras_models.experts.routing import CommonExpert
from support import models
from tff_algos import LocalOptions, runtime
from tff_algos.aggregators.factory import Aggregation
from tff_algos.client.context import RoundConfig
from tff_algos.methods.ddome.extensions.groups import GroupedRound
from tff_algos.methods.ddome.extensions.options import ExtendedOptions
from tff_algos.methods.ddome.extensions.sparse import SparseProcess, SparseRound, empty_cache
from tff_algos.methods.ddome.process import DdomeProcess, initial_mixture
from tff_algos.methods.ddome.round import DdomeRound
from tff_algos.options.rounds import AggregationOptions
from tff_algos.runtime.engine import intrinsics, placed

RATE, GATE_RATE, GATE_WIDTH = 0.3, 0.2, 4


def build(experts, top_k, hidden=(models.HIDDEN,), rule="mean", **changes):
    options = ExtendedOptions(gate_learning_rate=GATE_RATE, gate_width=GATE_WIDTH, **changes)
    options = options.resolved(adjusts=False, experts=experts, top_k=top_k)
    aggregation = Aggregation(AggregationOptions(aggregation=rule))
    training = RoundConfig(LocalOptions(learning_rate=RATE), 0, aggregation=aggregation)
    starts = [models.tiny(key + 1, hidden=hidden[key % len(hidden)]) for key in range(experts)]
    predictor, model = initial_mixture(starts, models.tiny(), options, training, len(hidden))
    common = CommonExpert.fit(predictor.common, models.rows(50, 99)[0])
    if not options.sparse_flag:
        return DdomeProcess(DdomeRound(predictor, model, options), training, common)
    round_class = GroupedRound if options.groups else SparseRound
    return SparseProcess(round_class(predictor, model, options), training, common)


def member(process, size, number, **arguments):
    return process.client(models.rows(size, number), id=number, **arguments)


def expert(process, model, key):
    bank = process.predictor.bank
    stack = bank.stacks(model.experts)[key % len(bank.networks)]
    return [rows[key // len(bank.networks)] for rows in stack.trainable]


def arrays(client):
    return (client[name].numpy() for name in ("x", "y", "embedding"))


def mean_step(weights, slopes, rate):
    """`slopes` has a pair of a gradient and a weight for each client."""
    total = sum(size for _, size in slopes)
    return models.combine((1, weights), *((-rate * size / total, slope) for slope, size in slopes))


@pytest.fixture(scope="module")
def passed():
    """Counts the bytes of weights that reach a client or leave it, in every later computation."""
    counts, patch = {"down": 0, "up": 0}, pytest.MonkeyPatch()

    def counted(way, node):
        def count(value):
            floats = (t for t in tree.flatten(value) if t.dtype == tf.float32 and t.shape.rank)
            counts[way] += sum(tensor.numpy().nbytes for tensor in floats)
            return value

        return placed.PerClient(count, node)

    def tap(uri, wrap):
        original = intrinsics._INTRINSICS[uri]
        patch.setitem(intrinsics._INTRINSICS, uri, lambda *args: wrap(original, *args))

    for uri in ("federated_broadcast", "federated_select"):
        tap(uri, lambda run, s, value: counted("down", run(s, value)))
    tap("federated_sum", lambda run, s, value: run(s, counted("up", value)))
    for uri in ("federated_aggregate", "federated_weighted_mean"):
        tap(uri, lambda run, s, value: run(s, (counted("up", value[0]), *value[1:])))
    with runtime.using(runtime.LocalRuntime(1)):
        yield counts
    patch.undo()


@pytest.fixture
def run(passed):
    """Runs a round on a copy of the state, and checks its count of bytes against those that pass."""

    def run(process, state, cohort, caches=None):
        passed.update(down=0, up=0)
        arguments = tree.map_structure(np.array, state), cohort, *([[*caches]] if caches else [])
        sink = caches.__setitem__ if caches else None
        state, metrics = runtime.stream(sink, process.run_round, *arguments)
        assert {"down": metrics["bytes_down"], "up": metrics["bytes_up"]} == passed
        return state, metrics

    return run


def test_mixed_experts_within_budgets_agree_with_numpy(run):
    process = build(5, 2, hidden=(6, 2), expert_models=("mlp-6", "mlp-2"))
    before, needs = process.initialize(), process.predictor.needs
    before.model.gate[3][1:3] = 2  # so that most clients take an expert of each architecture
    # Only the small experts, 1 and 3, fit the second client's budget.
    cases = [(6, {"anchor": 4}), (9, {"budget": needs[1]}), (4, {}), (5, {}), (7, {})]
    cohort = [member(process, size, number, **extra) for number, (size, extra) in enumerate(cases)]
    after = run(process, before, cohort)[0].model

    gate, for_gate, for_experts, chosen = [*before.model.gate], [], {}, []
    for client, (size, extra) in zip(cohort, cases, strict=True):
        x, y, embedding = arrays(client)
        mask = np.where(needs <= extra.get("budget", np.inf), 0, -np.inf)
        pooled = softmax(models.logits(gate, embedding) + mask, axis=1).sum(0)
        chosen.append(keys := [4] if "anchor" in extra else sorted(np.argsort(-pooled)[:2]))

        def loss(weights, x=x, y=y, embedding=embedding, keys=keys):
            scores = models.logits(weights[0], embedding)
            shares = softmax(scores[:, keys], axis=1).T[:, :, None]
            mixed = sum(s * models.logits(w, x) for s, w in zip(shares, weights[1:], strict=True))
            tie = models.cross_entropy(np.full(len(y), 4), scores) if keys == [4] else 0
            return models.cross_entropy(y, mixed) + tie

        slopes = models.gradient(loss, [gate, *(expert(process, before.model, k) for k in keys)])
        for_gate.append((slopes[0], size))
        for key, slope in zip(keys, slopes[1:], strict=True):
            for_experts.setdefault(key, []).append((slope, size))
    assert chosen[1:3] == [[1, 3], [1, 2]]
    models.assert_close(after.gate, mean_step(gate, for_gate, GATE_RATE))
    for key in range(5):
        expected = mean_step(expert(process, before.model, key), for_experts.get(key, []), RATE)
        models.assert_close(expert(process, after, key), expected)

    for rows in (9, 0):  # without rows every expert ties, and the budget must still hold
        metrics = run(process, before, [member(process, rows, 1, budget=needs[1])])[1]
        assert metrics["bytes_down"] == needs[1] - sum(
            t.numpy().nbytes for t in tree.flatten(process.common)
        )


def two_level_loss(client, group, place):
    x, y, embedding = arrays(client)

    def loss(weights):
        first, (kernel, bias), model = weights
        groups = log_softmax(models.logits(first, embedding), axis=1)
        within = log_softmax(embedding @ kernel + bias, axis=1)
        chance = groups[:, group] + within[:, place]
        return models.cross_entropy(y, models.logits(model, x)) - chance.mean()

    return loss


def test_two_levels_agree_with_numpy_and_send_one_groups_layer(run):
    process = build(6, 1, commitment=1.0, groups=3)
    before = process.initialize()
    cohort = [member(process, 6, 0, anchor=5), member(process, 9, 1), member(process, 4, 2)]
    after, metrics = run(process, before, cohort)

    *first, kernels, biases = before.model.gate
    for_first, for_layers, for_experts = [], {}, {}
    for client in cohort:
        _, y, embedding = arrays(client)
        group = softmax(models.logits(first, embedding), axis=1).sum(0).argmax()
        place = softmax(embedding @ kernels[group] + biases[group], axis=1).sum(0).argmax()
        group, place = (2, 1) if client["anchor"] == 5 else (group, place)
        held = expert(process, before.model, key := 2 * group + place)
        point = [first, [kernels[group], biases[group]], held]
        slopes = models.gradient(two_level_loss(client, group, place), point)
        for_first.append((slopes[0], len(y)))
        for_layers.setdefault(group, []).append((slopes[1], len(y)))
        for_experts.setdefault(key, []).append((slopes[2], len(y)))
    models.assert_close(after.model.gate[:4], mean_step(first, for_first, GATE_RATE))
    for group in range(3):
        expected = mean_step([kernels[group], biases[group]], for_layers.get(group, []), GATE_RATE)
        models.assert_close([rows[group] for rows in after.model.gate[4:]], expected)
    for key in range(6):
        expected = mean_step(expert(process, before.model, key), for_experts.get(key, []), RATE)
        models.assert_close(expert(process, after.model, key), expected)
    per_client = sum(w.nbytes for w in (*first, kernels[0], biases[0], *held))
    assert metrics["bytes_down"] == 3 * per_client
    assert sum(metrics[f"group_load_{group}"] for group in range(3)) == 2


def test_groups_train_their_own_trunks_until_they_exchange(run):
    process = build(4, 1, expert_layers=1, groups=2, group_rounds=2)
    start = process.initialize()
    cohort = [member(process, 6, 0, anchor=0), member(process, 9, 1, anchor=3)]
    between = run(process, start, cohort)[0]
    after = run(process, between, cohort)[0]
    models.assert_same(between.model.trunk, start.model.trunk)
    models.assert_same(between.model.gate[:4], start.model.gate[:4])

    trunks = []
    for client, key in zip(cohort, (0, 3), strict=True):
        x, y, _ = arrays(client)
        weights = [*start.model.trunk.trainable, *expert(process, start.model, key)]
        for _ in range(2):
            slope = models.gradient(
                lambda w, x=x, y=y: models.cross_entropy(y, models.logits(w, x)), weights
            )
            weights = models.combine((1, weights), (-RATE, slope))
        models.assert_close(expert(process, after.model, key), weights[2:])
        trunks.append(weights[:2])
    models.assert_close(
        after.model.trunk.trainable, models.combine(*zip((0.4, 0.6), trunks, strict=True))
    )
    assert not any(sums.any() for sums in tree.flatten(after.optimizer["gate"]["pending"]))


def test_a_kept_expert_is_used_until_enough_rounds_have_changed_it(run):
    process = build(4, 1, rule="median", cached_experts=2, cache_rounds=1)
    state, caches = process.initialize(), [empty_cache(process.predictor.bank)]
    size, start = process.predictor.bank.sizes[0], expert(process, state.model, 0)
    downloads, (x, y) = [], models.rows(6, 0)
    for number, key in enumerate([0, 0, 0, 1, 0, 2, 3, 2, 0]):
        state, metrics = run(process, state, [member(process, 6, 0, anchor=key)], caches)
        downloads.append(int(metrics["bytes_down"] - metrics["bytes_up"] + size) // size)
        if number == 1:  # the same step again, from a copy that is one round stale
            slope = models.gradient(lambda w: models.cross_entropy(y, models.logits(w, x)), start)
            twice = models.combine((1, start), (-(1 + 2**-0.5) * RATE, slope))
            models.assert_close(expert(process, state.model, 0), twice)
    assert downloads == [1, 0, 1, 1, 0, 1, 1, 0, 1]
    assert caches[0]["keys"].tolist() == [0, 2]
    assert state.optimizer["versions"].tolist() == [5, 1, 2, 1]


def test_a_cache_that_is_never_stale_gives_the_plain_rounds_bits_and_copies_no_other_expert():
    plain, sparse = build(5, 2), build(5, 2, cached_experts=3, cache_rounds=0)
    expected, actual = plain.initialize(), sparse.initialize()
    caches = [empty_cache(sparse.predictor.bank)] * 3
    for anchor in (0, 1, 0):
        cohort = [member(plain, 6, 0, anchor=anchor), member(plain, 9, 1), member(plain, 4, 2)]
        expected, earlier = plain.next(expected, cohort).state, actual
        actual = runtime.stream(caches.__setitem__, sparse.run_round, actual, cohort, [*caches])[0]
    models.assert_same(actual.model, expected.model)
    assert actual.model.experts.trainable[0] is earlier.model.experts.trainable[0]
