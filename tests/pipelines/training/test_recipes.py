"""The parts that `train` chooses among, each by its own flag."""

import numpy as np
import pytest

import pipelines
from keras_models.predictor_registry import build_predictor
from pipelines.runs.run import Run
from pipelines.training.averaging import latest_snapshot
from support import models

QUICK = {"model": "mlp-4", "pretrain_steps": 0, "checkpoint_every": 1}


def weights_of(path, load=lambda run, spec: run.snapshot(run.kept_checkpoint(), spec)):
    run = Run(path)
    return load(run, build_predictor(run.manifest["predictor"]).stored_spec).parameters.model


def test_averaged_weights_are_a_weighted_mean_of_the_rounds_and_change_no_round(clinics, tmp_path):
    by_round = []
    for rounds in (1, 2, 3):
        for name, averages in (("plain", False), ("mean", True)):
            options = {"method": "fedavg", "average_weights": averages, **QUICK}
            pipelines.train(clinics, tmp_path / name, resume=True, rounds=rounds, **options)
        by_round.append(weights_of(tmp_path / "plain"))
    models.assert_same(weights_of(tmp_path / "mean", latest_snapshot), by_round[-1])
    shares = [r * (r + 1) * (r + 2) for r in (1, 2, 3)]
    for place, mean in enumerate(weights_of(tmp_path / "mean").trainable):
        expected = np.average([model.trainable[place] for model in by_round], 0, shares)
        np.testing.assert_allclose(mean, expected, atol=1e-6)
    with pytest.raises(pipelines.InputError, match="a model that all clients share"):
        pipelines.train(clinics, tmp_path / "own", method="finetune", average_weights=True, **QUICK)


def test_one_expert_with_server_momentum_is_fedopt_and_adapting_changes_no_weight(
    clinics, tmp_path
):
    options = {"server_momentum": 0.8, "rounds": 3, **QUICK}
    pipelines.train(
        clinics, tmp_path / "a", method="fedopt", server_optimizer="momentum", **options
    )
    pipelines.train(clinics, tmp_path / "b", method="ddome", experts=1, adapt=True, **options)
    models.assert_same(weights_of(tmp_path / "a"), weights_of(tmp_path / "b").expert(0))
    assert Run(tmp_path / "b").manifest["predictor"]["adapt"] is False  # it adds no label mix
