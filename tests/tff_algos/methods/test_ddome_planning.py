import dataclasses
import types

import numpy as np
import pytest
from scipy.special import softmax

from keras_models.base.errors import InputError
from pipelines.reports.text.run import _routing
from support import methods, models
from tff_algos.aggregators.factory import Aggregation
from tff_algos.methods.ddome import survey
from tff_algos.methods.ddome.method import Ddome
from tff_algos.methods.ddome.options import DdomeRunOptions
from tff_algos.options.rounds import AggregationOptions
from tff_algos.templates.setting import RunRequest, Trial

AUTO = DdomeRunOptions(anchors="auto", common_rounds=0)


@pytest.fixture(scope="module")
def fedavg():
    return methods.build("fedavg", epochs=2)


@pytest.fixture(scope="module")
def domains(fedavg):
    """A setting in which clients 0 and 1 are the anchors of two domains."""
    population = dataclasses.replace(
        fedavg.setting.population, anchors=[0, 1], ordinary=[2, 3], domains=2
    )
    training = fedavg.setting.training._replace(label_mix=population.label_mix)
    return dataclasses.replace(fedavg.setting, population=population, training=training)


def test_with_too_few_clients_the_rounds_are_fedavgs_bit_for_bit_and_byte_for_byte(fedavg):
    lone = Ddome(Ddome.plan(AUTO, fedavg.setting, None), AUTO)
    assert "4 training clients are too few" in lone.setting.plan["reason"]
    results = []
    for method in (lone, fedavg):
        state = method.initialize()
        for number in (1, 2):
            state, row = methods.run_round(method, state, method.sample_cohort(number))
        results.append((state.model, row["bytes_down"], method.describe_model().one_time_bytes))
    (mixture, *traffic), (model, *expected) = results
    models.assert_same([rows[0] for rows in mixture.experts.trainable], [*model.trainable])
    assert traffic == expected


@pytest.mark.parametrize(
    ("metric", "gains", "experts", "said"),
    [
        ("accuracy", [0.1, 0.12, 0.08], 2, "60.0% with routing and 50.0% without."),
        ("accuracy", [0.3, -0.25, 0.0], 1, "may be chance"),
        ("accuracy", [0.3], 1, "too few held-out clients"),
        ("log_loss", [0.1, 0.12, 0.08], 1, "Routing does not pay"),
    ],
)
def test_a_trial_keeps_routing_only_if_it_probably_helps(domains, metric, gains, experts, said):
    def trial(setting, rounds):
        assert setting.population.everyone in ([0, 1, 2], [0, 1, 3])  # no anchor sits out
        routed = setting.plan["experts"] > 1
        asked.append((routed, setting.first_expert, rounds))
        scores = {str(i): 0.5 + routed * gain for i, gain in enumerate(gains)}
        return Trial(types.SimpleNamespace(expert=lambda _: "trained"), scores, 0, 10**6)

    asked = []
    with methods.serving(None):
        plan = Ddome.plan(AUTO, dataclasses.replace(domains, metric=metric), trial).plan
    assert plan["experts"] == experts
    assert said in plan["reason"]
    assert asked == [(False, None, 30), (True, "trained", 15), (False, "trained", 15)] * 2
    assert 6 * 10**6 < plan["bytes_up"] < 6.1 * 10**6  # the trials, and the queries


def test_an_ordinary_client_trains_the_gate_and_an_expert_without_its_label_mix(domains):
    plan = {"experts": 2, "anchors": [[0], [3]], "embedding_mean": [1] * models.HIDDEN}
    plan["embedding_scale"] = [1] * models.HIDDEN
    method = Ddome(dataclasses.replace(domains, plan=plan), AUTO)
    before = method.initialize()
    after = methods.run_round(method, before, [1])[0].model
    (x, y), start = methods.DATA[1], domains.starts[domains.model].trainable
    embedding, gate = models.hidden(start, x) - 1, before.model.gate
    key = softmax(models.logits(gate, embedding), axis=1).sum(axis=0).argmax()

    offset = np.log((np.bincount(y) + 1) / (len(y) + 3) / domains.population.label_mix)

    def expert_loss(weights):
        return models.cross_entropy(y, models.logits(weights, x) + offset)

    def gate_loss(weights):
        return models.cross_entropy(np.full(len(y), key), models.logits(weights, embedding))

    expert = [rows[key] for rows in after.experts.trainable]
    models.assert_close(expert, methods.descend(expert_loss, start, 2))
    models.assert_close(after.gate, methods.descend(gate_loss, gate, 2, rate=0.05))


@pytest.mark.parametrize(("last", "collapsed"), [([0, 30], True), ([30, 0], False)])
def test_the_summary_says_when_all_clients_went_to_one_expert(last, collapsed):
    rows = {"a": [0, 30], "b": [0, 30], "c": last}
    summary = {"expert_load": [1, 9], "rows_by_expert": rows, "protocol": "unseen_clients"}
    assert ("collapsed: expert 1 got 100%" in " ".join(_routing(summary))) == collapsed


def with_secure_sum(setting):
    aggregation = Aggregation(AggregationOptions(secure_sum=True), cohort=4, max_examples=12)
    return dataclasses.replace(setting, training=setting.training._replace(aggregation=aggregation))


def test_with_a_secure_sum_planning_shows_the_server_nothing_but_one_sum(domains, monkeypatch):
    built, build_query = [], survey.build_query

    def recording(*arguments, **keywords):
        built.append(build_query(*arguments, **keywords))
        return built[-1]

    options = dataclasses.replace(AUTO, trial_rounds=0)
    with methods.serving(None):
        plain = Ddome.plan(options, domains, None).plan
        monkeypatch.setattr(survey, "build_query", recording)
        secure = Ddome.plan(options, with_secure_sum(domains), None).plan
    for name in ("embedding_mean", "embedding_scale"):
        np.testing.assert_allclose(secure[name], plain[name], atol=1e-6)
    assert secure["anchors"] == [[0], [1]]
    (query,) = built
    assert "@CLIENTS" not in str(query.type_signature.result)


def test_with_a_secure_sum_anchors_never_come_from_the_clients_label_counts(domains):
    ids = {number: f"c{number}" for number in range(20)}
    population = dataclasses.replace(domains.population, ids=ids, named=True)

    def source(secure_sum, **options):
        aggregation = AggregationOptions(secure_sum=secure_sum)
        request = RunRequest(population, domains.model, domains.training.local, aggregation)
        return Ddome.resolve_options(DdomeRunOptions(experts=3, **options), request).anchors

    assert source(secure_sum=False) == ("cluster",)
    assert source(secure_sum=True) == ("dataset",)
    with pytest.raises(InputError, match="label counts"):
        source(secure_sum=True, anchors="cluster")


def test_a_lone_expert_trains_the_same_with_a_secure_sum(fedavg):
    lone, results = dataclasses.replace(fedavg.setting, plan={"experts": 1}), []
    for setting in (lone, with_secure_sum(lone)):
        method = Ddome(setting, AUTO)
        results.append(methods.run_round(method, method.initialize(), [0, 1, 2])[0].model)
    models.assert_close(*results)


def test_asking_for_one_cluster_gives_a_lone_expert(domains):
    setting = dataclasses.replace(domains, population=domains.population.without([2]))
    with methods.serving(None):
        plan = Ddome.plan(dataclasses.replace(AUTO, experts=1), setting, None).plan
    assert plan["experts"] == 1 and "discriminant" not in plan


@pytest.mark.parametrize("count", [1, 2])
def test_anchors_per_expert_limits_the_anchors_of_a_cluster(domains, count):
    setting = dataclasses.replace(domains, population=domains.population.without([2]))
    options = DdomeRunOptions(anchors="cluster", experts=1, anchors_per_expert=count)
    with methods.serving(None):
        (kind,) = survey.Survey(options, setting).find_kinds(1)
    assert kind.clients == [0, 1, 3] and len(kind.anchors) == count
