import dataclasses

import numpy as np
import pytest
from scipy.special import softmax

from pipelines.reports.text.run import _routing
from support import methods, models
from tff_algos.methods.ddome.method import Ddome
from tff_algos.methods.ddome.options import DdomeRunOptions
from tff_algos.templates.setting import Trial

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
    return dataclasses.replace(fedavg.setting, population=population)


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
    models.assert_same([one[0] for one in mixture.experts.trainable], [*model.trainable])
    assert traffic == expected


@pytest.mark.parametrize(
    ("metric", "gains", "experts", "said"),
    [
        ("accuracy", [0.1, 0.12, 0.08], 2, "60.0% with routing and 50.0% without."),
        ("accuracy", [0.3, -0.1, 0.1], 1, "may be chance"),
        ("accuracy", [0.3], 1, "too few held-out clients"),
        ("log_loss", [0.1, 0.12, 0.08], 1, "Routing does not pay"),
    ],
)
def test_a_trial_keeps_routing_only_if_it_clearly_helps(domains, metric, gains, experts, said):
    def trial(setting, rounds):
        assert setting.population.everyone in ([0, 1, 2], [0, 1, 3])  # no anchor sits out
        routed = setting.plan["experts"] > 1
        return Trial(
            None, {str(at): 0.5 + routed * gain for at, gain in enumerate(gains)}, 0, 10**6
        )

    with methods.serving(None):
        plan = Ddome.plan(AUTO, dataclasses.replace(domains, metric=metric), trial).plan
    assert plan["experts"] == experts
    assert said in plan["reason"]
    assert 2 * 10**6 < plan["bytes_up"] < 2.1 * 10**6  # both trials, and the queries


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
