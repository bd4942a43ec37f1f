import collections
import functools
import gc
import weakref

import numpy as np
import tensorflow_federated as tff

import pipelines
from keras_models.architectures.spec import ModelSpec
from keras_models.core.network import Network
from support import models
from tff_algos.baselines.fedavg import proximal_update
from tff_algos.client.context import RoundConfig
from tff_algos.core import tracing
from tff_algos.options.local import LocalOptions
from tff_algos.rounds.process import RoundProcess
from tff_algos.templates.averaging import AveragingRound


def built_in(name="mlp-4", seed=0, **more):
    return Network(ModelSpec(name, (3,), 2, **more).build(seed))


def test_a_key_ignores_weights_and_nothing_else():
    def key(network, mu=0.1):
        return tracing.key_of(functools.partial(proximal_update, network, mu=mu))

    assert key(built_in()) == key(built_in(seed=1)) != None  # noqa: E711
    others = [key(built_in("mlp-5")), key(built_in(), 0.2), *map(key, built_in().split())]
    assert len({key(built_in()), *others}) == 5


def test_users_code_has_no_key():
    with_loss = built_in(task={"kind": "classification", "loss": "hinge"})
    for value in (Network(models.tiny()), with_loss, lambda: 0, [object()]):
        assert tracing.key_of(value) is None


def test_another_seed_and_rate_reuse_the_graphs_and_get_their_own_result(clinics, tmp_path):
    def train(out, **options):
        sizes = {"model": "mlp-3", "rounds": 1, "clients_per_round": 2, "pretrain_steps": 0}
        found = pipelines.train(clinics, tmp_path / out, method="fedprox", **sizes, **options)
        return found["weights_sha256"], found["protocols"]

    tracing._traced.clear()
    alone = train("alone", seed=1, learning_rate=0.2)
    tracing._traced.clear()
    first, graphs = train("first"), set(tracing._traced)
    assert train("second", seed=1, learning_rate=0.2) == alone != first
    assert set(tracing._traced) == graphs and len(graphs) >= 2


def test_a_server_step_is_shared_by_rounds_with_the_same_optimizer_and_keeps_none_alive():
    rounds = weakref.WeakSet()

    def new_graphs(rate):
        before, optimizer = set(tracing._traced), tff.learning.optimizers.build_sgdm(rate)
        rounds.add(round := AveragingRound(built_in(), server_optimizer=optimizer))
        RoundProcess(round, RoundConfig(LocalOptions(), 0))
        return len(set(tracing._traced) - before)

    assert new_graphs(0.123) > 0 and new_graphs(0.123) == 0 and new_graphs(0.456) > 0
    gc.collect()
    assert not rounds


def test_types_with_containers_of_the_same_name_have_different_keys():
    first, second = (
        tff.to_type([collections.namedtuple("Pair", "a b")(np.int32, np.int32)]) for _ in range(2)
    )
    assert tracing.key_of(first) == tracing.key_of(first) != tracing.key_of(second)
