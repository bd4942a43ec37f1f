import types

import numpy as np
import pytest

from keras_models.architectures.spec import ModelSpec
from keras_models.core.network import Network
from keras_models.predictors.base import Parameters
from keras_models.predictors.single import SingleModel
from keras_models.preprocessing.encoders import Encoder
from pipelines.clients.store import ClientStore
from pipelines.data.dataset import Dataset
from support import handles, models
from tff_algos import runtime
from tff_algos.analytics import evaluation


@pytest.mark.parametrize(("zero_shot", "adapt"), [(True, True), (False, False)])
def test_blocks_give_each_client_its_own_scores(zero_shot, adapt, clinics, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "MIN_CLIENTS_FOR_BLOCKS", 1)
    dataset = Dataset(clinics)
    encoder, classes = Encoder(dataset.features), len(dataset.classes)
    network = Network(ModelSpec("mlp-3", encoder.shape, classes).build())
    mix = np.full(classes, 1 / classes, np.float32)
    parameters = Parameters(network.get_weights(), {"label_mix": mix})
    evaluate = evaluation.build_evaluation(
        SingleModel(network, adapt=adapt), dataset.label_counts(), zero_shot=zero_shot
    )
    clients = [runtime.ClientHandle(n, "rows", "test") for n in dataset.numbers("train") * 3]
    store = ClientStore(dataset, encoder, tmp_path, None, cache_megabytes=0, cohort_size=1)
    with runtime.serving(store, None):
        with runtime.allowing_blocks(False):
            expected = evaluate(parameters, clients)
        monkeypatch.setattr(store, "load", None)
        models.assert_close(evaluate(parameters, clients), expected)


@pytest.mark.parametrize("kind", ["regression", "multilabel"])
def test_blocks_score_columns_with_missing_targets(kind, random, monkeypatch):
    monkeypatch.setattr(evaluation, "MIN_CLIENTS_FOR_BLOCKS", 1)
    network = Network(ModelSpec("mlp-3", (4,), 2, task={"kind": kind}).build())
    rows = [
        (models.rows(size, seed)[0], np.float32(random.choice([0, 1, np.nan], (size, 2))))
        for seed, size in enumerate([1, 9] * 3)
    ]
    store = types.SimpleNamespace(
        load=lambda handle: rows[handle.client],
        size_of=lambda handle: len(rows[handle.client][1]),
        load_block=lambda block: runtime.Block.of([rows[one.client] for one in block]),
    )
    evaluate = evaluation.build_evaluation(
        SingleModel(network, adapt=False), np.ones(2), zero_shot=True
    )
    arguments = Parameters(network.get_weights(), {"label_mix": [0.5] * 2}), handles.handles(6)
    with runtime.serving(store, None):
        with runtime.allowing_blocks(False):
            expected = evaluate(*arguments)
        store.load = None
        models.assert_close(evaluate(*arguments), expected)
