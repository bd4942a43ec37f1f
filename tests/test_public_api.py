"""Whatever a release made public keeps working. released.json lists it, and only ever grows."""

import inspect
import json
import pkgutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import prometheus_client
import pytest
import tensorflow as tf

import tff_algos
from pipelines.cli import parser
from pipelines.options.registry import METHODS
from support import methods
from tfx_artifacts.server.rest import Rest

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


def parameters_of(name):
    return [
        [one.name, one.kind.name, one.default is not one.empty]
        for one in inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    ]


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_call_that_fitted_a_released_signature_still_fits(name):
    old, new = RELEASED["signatures"][name], parameters_of(name)
    positional = [own for own, kind, _ in old if kind == "POSITIONAL_OR_KEYWORD"]
    assert [own for own, _, _ in new[: len(positional)]] == positional
    assert {(own, kind) for own, kind, _ in old} <= {(own, kind) for own, kind, _ in new}
    assert required(new) <= required(old)


def required(parameters):
    return {own for own, kind, default in parameters if not default and "VAR" not in kind}


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_released_flag_is_still_taken(command, capsys):
    with pytest.raises(SystemExit):
        parser.parse([*command.split(), "--help"])
    words = set(capsys.readouterr().out.replace(",", " ").split())
    assert set(RELEASED["flags"][command].split()) - words == set()


def test_every_released_method_and_route_is_still_there():
    service = SimpleNamespace(metrics=SimpleNamespace(registry=prometheus_client.REGISTRY))
    routes = Rest(service).application().router.routes()
    assert set(RELEASED["routes"]) <= {f"{one.method} {one.resource.canonical}" for one in routes}
    assert set(RELEASED["methods"]) <= set(METHODS)


class WithReleasedNames(tff_algos.AveragingMethod):
    def work(self, network, weights, visit):
        def loss(groups, statistics, batch, seed):
            own = weights._replace(trainable=groups["model"], statistics=statistics)
            output = network(own, batch[0], seed)
            return visit.fit(batch[1], output.logits) + output.penalty, output.statistics

        by_hand = visit.train(loss, {"model": weights.trainable}, weights.statistics)
        plain = tff_algos.Worked.of(visit.train_model(network, weights), weights)
        pairs = zip(by_hand.groups["model"], plain.weights.trainable, strict=True)
        mean = weights._replace(
            trainable=tuple((a + b) / 2 for a, b in pairs), statistics=by_hand.statistics
        )
        return tff_algos.Worked(mean, by_hand.loss, by_hand.steps)


def test_a_method_written_with_the_released_names_equals_fedavg():
    found, expected = (
        methods.run_round(method, method.initialize(), [0, 1])[0].model.trainable
        for method in map(methods.build, (WithReleasedNames, "fedavg"))
    )
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_a_merge_rule_answers_to_its_released_name():
    vectors = [tf.constant([1.0, 2.0]), tf.constant([3.0, 6.0])]
    assert tff_algos.MergeRule().settle(vectors, tf.ones([2])).numpy().tolist() == [2, 4]
