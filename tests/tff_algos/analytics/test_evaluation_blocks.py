import types
from typing import ClassVar

import numpy as np
import pytest
import tensorflow as tf

from keras_models.adaptation.profiles import Strengths
from keras_models.architectures.spec import ModelSpec
from keras_models.core.network import Network
from keras_models.predictors.adapted import Adapted
from keras_models.predictors.base import Parameters, with_fixed
from keras_models.predictors.single import SingleModel
from keras_models.preprocessing.encoders import Encoder
from pipelines.clients.store import ClientStore
from pipelines.data.dataset import Dataset
from support import handles, models
from tff_algos import runtime
from tff_algos.analytics import evaluation


def assert_blocks_agree(evaluate, arguments, store, monkeypatch):
    with runtime.serving(store, None):
        expected = evaluate(*arguments)
        monkeypatch.setattr(evaluation, "MIN_CLIENTS_FOR_BLOCKS", 1)
        monkeypatch.setattr(store, "load", None)
        models.assert_close(evaluate(*arguments), expected)


def store_of(rows):
    return types.SimpleNamespace(
        load=lambda handle: rows[handle.client],
        size_of=lambda handle: len(rows[handle.client][1]),
        load_block=lambda block: runtime.Block.of([rows[handle.client] for handle in block]),
    )


@pytest.mark.parametrize("build", [evaluation.build_evaluation, evaluation.build_pooled_evaluation])
def test_blocks_give_each_client_its_own_scores(build, clinics, tmp_path, monkeypatch):
    dataset = Dataset(clinics)
    encoder, classes = Encoder(dataset.features), len(dataset.classes)
    network = Network(ModelSpec("mlp-3", encoder.shape, classes).build())
    predictor = Adapted(SingleModel(network, adapt=True), Strengths(label_mix=1.0))
    mix = np.full(classes, 1 / classes, np.float32)
    parameters = predictor.complete(Parameters(network.get_weights(), {"label_mix": mix}))
    clients = [runtime.ClientHandle(n, "rows", "test") for n in dataset.numbers("train") * 3]
    store = ClientStore(dataset, encoder, tmp_path, cache_megabytes=0, cohort_size=1)
    evaluate = build(predictor, dataset.label_counts())
    assert_blocks_agree(evaluate, (parameters, clients), store, monkeypatch)


@pytest.mark.parametrize("kind", ["regression", "multilabel"])
def test_blocks_score_columns_with_missing_targets(kind, random, monkeypatch):
    network = Network(ModelSpec("mlp-3", (4,), 2, task={"kind": kind}).build())
    rows = [
        (models.rows(size, seed)[0], np.float32(random.choice([0, 1, np.nan], (size, 2))))
        for seed, size in enumerate([1, 9] * 3)
    ]
    evaluate = evaluation.build_evaluation(SingleModel(network, adapt=False), np.ones(2))
    arguments = Parameters(network.get_weights(), {"label_mix": [0.5] * 2}), handles.handles(6)
    assert_blocks_agree(evaluate, arguments, store_of(rows), monkeypatch)


class Shifted(SingleModel):
    """Adds each client's own `shift` to the logits."""

    state_spec: ClassVar = {"shift": tf.TensorSpec([models.CLASSES])}

    def for_client(self, parameters, state):
        return with_fixed(parameters, **state)

    def each_row(self, parameters, x):
        logits = self.network.infer(parameters.model, x)
        return self.task.predict(logits + parameters.fixed["shift"])


def test_a_new_predictor_with_client_state_is_scored_alone_and_in_blocks(monkeypatch):
    network, rows = Network(models.tiny()), [models.rows(9, seed) for seed in range(3)]
    counts = np.ones(models.CLASSES, np.float32)
    evaluate = evaluation.build_evaluation(Shifted(network, adapt=False), counts, with_state=True)
    parameters = Parameters(network.get_weights(), {"label_mix": counts})
    states = [{"shift": shift} for shift in 100 * np.eye(3, dtype=np.float32)]
    scores = evaluate(parameters, rows, states)["scores"]
    expected = [np.mean(y == favoured) for favoured, (_, y) in enumerate(rows)]
    assert [client["model"]["accuracy"] for client in scores] == pytest.approx(expected)
    arguments = parameters, handles.handles(3), states
    assert_blocks_agree(evaluate, arguments, store_of(rows), monkeypatch)
