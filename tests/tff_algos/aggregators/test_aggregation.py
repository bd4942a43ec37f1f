import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
import tree

from keras_models.base.errors import InputError
from keras_models.core.network import Network
from keras_models.core.structures import flatten, specs_of
from keras_models.experts.routing import CommonExpert
from support import models
from tff_algos import DdomeOptions, ExpertUpdates, LocalOptions, MergeRule, TaskVectorFactory
from tff_algos.aggregators.factory import Aggregation
from tff_algos.client.context import RoundConfig
from tff_algos.core.types import at_clients
from tff_algos.methods.ddome.extensions.privacy import PrivateRound
from tff_algos.methods.ddome.process import DdomeProcess, initial_mixture
from tff_algos.methods.ddome.round import DdomeRound
from tff_algos.options.rounds import AggregationOptions
from tff_algos.rounds.process import Process
from tff_algos.runtime.engine import intrinsics, placed
from tff_algos.templates.averaging import AveragingRound

CLIP, COHORT = 0.05, 4


def aggregation(**options):
    return Aggregation(AggregationOptions(**options), COHORT, max_examples=20)


def private(noise_multiplier, **options):
    return aggregation(noise_multiplier=noise_multiplier, update_clip=CLIP, **options)


def aggregate(factory, values, weights):
    value_type = tff.types.tensorflow_to_type(specs_of(values[0]))
    process = factory.create(value_type, tff.TensorType(np.float32))
    return process.next(process.initialize(), values, weights).result


def ddome(chosen):
    training = RoundConfig(LocalOptions(learning_rate=0.3), 0, aggregation=chosen)
    options = DdomeOptions(experts=4, top_k=2, mix=False)
    predictor, model = initial_mixture([models.tiny()] * 4, models.tiny(), options, training)
    round = (PrivateRound if chosen.private else DdomeRound)(predictor, model, options)
    return DdomeProcess(round, training, CommonExpert.fit(predictor.common, models.rows(30, 9)[0]))


def moving_intrinsics(computation):
    found = []

    def context(block):
        if isinstance(block, tff.framework.Intrinsic):
            found.append(block.uri.removeprefix("federated_"))
        return block, False

    tff.framework.transform_postorder(computation.to_building_block(), context)
    return [
        uri
        for uri in found
        if not uri.startswith(("zip", "value", "map", "apply", "eval", "broadcast"))
    ]


@pytest.fixture
def summed(monkeypatch):
    """What each client puts into a plain sum."""
    seen, original = [], intrinsics._INTRINSICS["federated_sum"]

    def tapped(signature, source):
        return original(signature, placed.PerClient(lambda v: seen.append(v) or v, source))

    monkeypatch.setitem(intrinsics._INTRINSICS, "federated_sum", tapped)
    return seen


def test_noise_has_the_stated_deviation_and_follows_no_seed_even_without_clients(summed):
    def wide():
        return models.tiny(hidden=2000)

    steps = []
    for _ in range(2):
        tf.random.set_seed(1)
        training = RoundConfig(LocalOptions(), 0, aggregation=private(2.0))
        process = Process(AveragingRound(Network(wide())), training)
        start = process.initialize()
        for _ in range(2):
            steps.append(flatten(process.next(start, []).state.model) - flatten(start.model))
    tf.random.set_seed(None)
    np.testing.assert_allclose(np.std(steps, axis=1), 2.0 * CLIP / COHORT, rtol=0.04)
    np.testing.assert_allclose(np.corrcoef(steps), np.eye(4), atol=0.05)

    x, y = models.rows(500, 0)
    cohort = [process.client((scale * x, y), id=0) for scale in (1, 100, 1e30, np.nan)]
    metrics = process.next(start, cohort).metrics
    lengths = sorted(float(tf.norm(flatten(value))) for value in summed)
    assert lengths == pytest.approx([0, 0, CLIP, CLIP], rel=1e-4)
    assert metrics == process.next(start, []).metrics


def test_a_ddome_clients_whole_contribution_is_one_clipped_sum_that_hides_its_choice(summed):
    process = ddome(private(0.1))
    assert moving_intrinsics(process.next) == ["sum"]
    start = process.initialize()
    cohort = [
        process.client(models.rows(9, at), id=at, anchor=a) for at, a in enumerate([3, 3, 3, None])
    ]
    output = process.next(start, cohort * 20)
    lengths = sorted(float(tf.norm(flatten(value))) for value in summed)
    assert lengths == pytest.approx(
        [CLIP * 0.95**0.5] * 60 + [CLIP] * 20, rel=1e-4
    )  # anchors mark one

    # Expert 3 moves by its holders' mean, and every expert by noise.
    _, rows, marks = tree.map_structure(lambda *each: np.sum(each, axis=0), *summed)
    holders = marks[3] / (CLIP * 0.05**0.5)
    moved = models.combine(
        (1, output.state.model.experts.trainable), (-1, start.model.experts.trainable)
    )
    expected = flatten([own[3] for own in rows[0]]) / holders
    found = flatten([own[3] for own in moved])
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)
    assert all(np.all(own != 0) for own in moved)
    loads = {process.next(start, cohort).metrics["load_3"] for _ in range(40)}
    assert len(loads) > 1 and {3, 4} & loads


def test_a_private_round_refuses_batch_norm():
    network = Network(models.tiny(extra=[keras.layers.BatchNormalization()]))
    with pytest.raises(InputError, match="batch norm"):
        Process(AveragingRound(network), RoundConfig(LocalOptions(), 0, aggregation=private(1)))


def test_with_a_secure_sum_ddome_trains_the_same_model_and_nothing_else_reaches_the_server():
    plain, secure = ddome(aggregation()), ddome(aggregation(secure_sum=True))
    assert set(moving_intrinsics(secure.next)) == {"secure_sum_bitwidth"}
    data = [models.rows(9, 0), models.rows(20, 1), (models.rows(3, 2)[0] * np.nan, [0, 1, 2])]
    cohort = [plain.client(rows, id=at, anchor=[2, None, None][at]) for at, rows in enumerate(data)]
    ours, theirs = (one.next(one.initialize(), cohort) for one in (secure, plain))
    models.assert_close(ours.state.model, theirs.state.model)
    whole = 3 * 4 * sum(part.size for part in tree.flatten(ours.state.model))
    expected = {**theirs.metrics, "bytes_down": whole, "bytes_up": whole}
    assert ours.metrics == pytest.approx(expected, abs=1e-3)
    assert ours.metrics["rejected_updates"] == 1


def secure_sum_of(spec):
    secure = aggregation(secure_sum=True)
    return tff.federated_computation(lambda terms: secure.sum(terms), at_clients(spec))


def test_a_secure_sum_keeps_small_terms_beside_large_ones():
    total = secure_sum_of(np.float64)([1e-9, 2.0, -3e15, 3e15])
    assert total == pytest.approx(2 + 1e-9, abs=1e-11)


@pytest.mark.parametrize("last", [np.nan, np.inf, 1e20, 6e10], ids=str)
def test_a_secure_sum_that_cannot_hold_its_total_is_nan(last):
    add_up = secure_sum_of((np.float32, np.float32))
    total, count = add_up([(term, 1.0) for term in (6e10, 6e10, float(last))])
    assert np.isnan(total) and count == 3
    assert add_up([(-3e10, 1.0), (1e10, 1.0)])[0] == pytest.approx(-2e10)


def test_a_private_mean_can_be_summed_securely():
    found = aggregate(private(0.1, secure_sum=True).mean(), [np.float32([3, 4])] * 400, [1.0] * 400)
    np.testing.assert_allclose(found, 100 * CLIP * np.array([0.6, 0.8]), atol=0.01)


@pytest.mark.parametrize(
    ("options", "tolerance"), [({"secure_sum": True}, 1e-5), ({"compress_bits": 8}, 0.01)]
)
def test_both_custom_aggregators_take_the_inner_factories(options, tolerance, random):
    chosen, weights = aggregation(**options), [3.0, 1.0]
    kernels, vectors = (
        np.float32(random.uniform(-1, 1, (2, 1, 20, 30))),
        np.float32(random.uniform(-1, 1, (2, 1, 300))),
    )
    expected = [np.average(part, 0, weights) for part in (kernels, vectors)]
    values = list(zip(kernels, vectors, strict=True))

    held = aggregate(
        chosen.expert_mean(3), [ExpertUpdates(np.int32([2]), own) for own in values], weights
    )
    value_sum, weight_sum = chosen.inner_sums(stacked=True)
    factory = TaskVectorFactory(
        MergeRule(), value_sum_factory=value_sum, weight_sum_factory=weight_sum
    )
    assert held.keys.tolist() == [2]
    for found in (held.values, aggregate(factory, values, weights)):
        assert tolerance / 1e4 < np.abs(found[0] - expected[0]).max() < tolerance
        np.testing.assert_allclose(found[1], expected[1], atol=1e-5)  # a vector is never rounded


def test_counted_compressed_bytes_are_those_that_the_encoder_gives(monkeypatch, random):
    sizes, original = [], intrinsics._INTRINSICS["federated_aggregate"]

    def measure(value):
        sizes.append(sum(tensor.numpy().nbytes for tensor in tree.flatten(value)))
        return value

    def tapped(signature, arguments):
        return original(signature, (placed.PerClient(measure, arguments[0]), *arguments[1:]))

    monkeypatch.setitem(intrinsics._INTRINSICS, "federated_aggregate", tapped)
    value = tuple(np.float32(random.normal(size=shape)) for shape in ([50, 31], [400], [3, 3]))
    chosen = aggregation(compress_bits=5)
    aggregate(chosen.mean(), [value], [1.0])
    assert sizes == [chosen.upload_bytes(specs_of(value))]
