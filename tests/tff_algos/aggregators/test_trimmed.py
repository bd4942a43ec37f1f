import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from scipy.stats import trim_mean

from support import models
from support.bare_sites import Sites
from tff_algos.aggregators.factory import Aggregation
from tff_algos.aggregators.top_k import ExpertUpdates, TopKMeanFactory
from tff_algos.aggregators.trimmed import TrimmedMeanFactory
from tff_algos.options.rounds import AggregationOptions
from tff_algos.rounds.uploads import Mean, MeanByKey


def aggregator(spec, share, **settings):
    value_type = tff.types.tensorflow_to_type(spec)
    process = TrimmedMeanFactory(share, **settings).create(value_type, tff.TensorType(np.float32))
    return lambda values, weights: process.next(process.initialize(), values, weights).result


@pytest.mark.parametrize(
    ("share", "reference"),
    [(0.3, lambda rows: trim_mean(rows, 0.3)), (0.5, lambda rows: np.median(rows, axis=0))],
)
def test_it_agrees_with_scipy_whatever_the_weights(share, reference, random):
    combine = aggregator({"a": tf.TensorSpec([2, 3]), "b": tf.TensorSpec([])}, share)
    for count in (1, 2, 7, 10):
        a, b = random.normal(size=(count + 1, 2, 3)), random.normal(size=count + 1)
        values = [{"a": np.float32(x), "b": np.float32(y)} for x, y in zip(a, b, strict=True)]
        found = combine(values, [0.0, *random.uniform(1, 100, count).tolist()])
        models.assert_close(found, {"a": reference(a[1:]), "b": reference(b[1:])})
    models.assert_same(combine(values[:1], [0.0]), {"a": np.zeros([2, 3]), "b": 0})


def test_each_expert_gets_the_median_of_its_holders(random):
    spec = ExpertUpdates(tf.TensorSpec([2], tf.int32), (tf.TensorSpec([2, 3]),))
    combine = aggregator(spec, 0.5, experts=10)
    keys, rows = (
        np.int32([[4, 1], [1, -1], [1, 4], [0, 2]]),
        np.float32(random.normal(size=(4, 2, 3))),
    )
    values = [ExpertUpdates(held, (row,)) for held, row in zip(keys, rows, strict=True)]
    found = combine(values, [1.0, 5.0, 2.0, 0.0])
    assert found.keys.tolist() == [1, 4]
    np.testing.assert_allclose(
        found.values[0], [np.median(rows[keys == key], 0) for key in (1, 4)], 1e-6
    )
    assert combine(values, [0.0] * 4).keys.size == 0


@pytest.mark.parametrize(
    "factory",
    [TrimmedMeanFactory(0.5, experts=4), TopKMeanFactory(4)],
    ids=["median", "mean"],
)
def test_a_client_has_one_vote_on_each_expert(factory):
    spec = ExpertUpdates(tf.TensorSpec([None], tf.int32), (tf.TensorSpec([None, 1]),))
    process = factory.create(tff.types.tensorflow_to_type(spec), tff.TensorType(np.float32))

    def combine(last_keys):
        clients = [([0], 1)] * 4 + [(last_keys, 100)]
        updates = [
            ExpertUpdates(np.int32(keys), (np.full((len(keys), 1), value, np.float32),))
            for keys, value in clients
        ]
        return process.next(process.initialize(), updates, [1.0] * 5).result

    assert combine([3, -1, -1, 0]).keys.tolist() == [0, 3]
    for keys in ([0] * 9, [0, 0], [4]):
        with pytest.raises(tf.errors.InvalidArgumentError, match="distinct experts"):
            combine(keys)


@pytest.mark.parametrize("rule", ["median", "trimmed_mean"])
@pytest.mark.parametrize("by_expert", [False, True], ids=["one model", "experts"])
def test_a_site_that_sends_its_value_nine_times_does_not_win_the_vote(rule, by_expert):
    upload, spec, updates = Mean(), tf.TensorSpec([1, 1]), np.float32([[[1]], [[2]], [[3]], [[99]]])
    if by_expert:
        upload = MeanByKey(keys=4, per_client=1)
        spec = ExpertUpdates(tf.TensorSpec([1], tf.int32), spec)
        updates = [ExpertUpdates(np.int32([2]), update) for update in updates]
    factory = upload.aggregator(Aggregation(AggregationOptions(aggregation=rule)))
    process = factory.create(tff.types.tensorflow_to_type(spec), tff.TensorType(np.float32))

    @tff.federated_computation(*process.next.type_signature.parameter[1:])
    def vote(values, weights):
        pair = tff.federated_zip((values, weights))
        pair = upload.declare("model", pair, is_update=True, is_weighted=True)
        return process.next(process.initialize(), *pair).result

    def repeat(site, answer):
        for values in answer["sent"] if site == "d" else ():
            values *= 9

    sites = Sites(vote, {"update": updates, "weight": np.ones(4, np.float32)})
    assert tf.nest.flatten(sites())[-1].item() == 2.5
    sites.tamper = repeat
    assert tf.nest.flatten(sites())[-1].item() == 2
    assert sites.backend.rejected_answers == 1
