import types

import numpy as np
import pytest
import tensorflow as tf

import pipelines
from keras_models.architectures.spec import ModelSpec
from pipelines.cli.main import main
from pipelines.options.training import TrainOptions
from pipelines.reports import doctor
from pipelines.training import devices
from support import models
from tff_algos import LocalOptions, build_fedavg, runtime

GPUS = len(tf.config.list_physical_devices("GPU"))


@pytest.mark.parametrize(("parameters", "mirrored"), [(10**5, False), (10**8, True)])
def test_auto_mirrors_a_large_model_and_spreads_a_small_one(parameters, mirrored, monkeypatch):
    halves = tf.config.list_logical_devices("CPU")
    monkeypatch.setattr(runtime, "gpus", lambda: halves)
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda _: halves)
    with devices.open_runtime(options := TrainOptions()):
        strategy = devices.choose_strategy(options, [[tf.TensorSpec([parameters])]])
        assert (bool(strategy), bool(runtime.current().devices)) == (mirrored, not mirrored)
        assert devices.describe(strategy)["devices"] == ["CPU:0", "CPU:1"]


@pytest.mark.parametrize("strategy", ["spread", "mirrored"])
def test_personal_models_and_pretraining_on_two_devices_give_the_one_device_result(
    strategy, clinics, tmp_path
):
    if GPUS == 1:
        pytest.skip("one GPU")
    options = {"model": "mlp-4", "architectures": "mlp-4,mlp-6", "shared_weight": 0.5, "rounds": 1}
    weights = []
    for name in ("single", strategy):
        out = tmp_path / name
        pipelines.train(clinics, out, method="pfedmoe", strategy=name, pretrain_steps=2, **options)
        weights.append(dict(np.load(out / "checkpoints" / "0000001" / "state.npz")))
    models.assert_close(*weights, 1e-4)


@pytest.mark.skipif(not GPUS, reason="needs a GPU")
def test_a_run_uses_the_gpus(clinics, tmp_path):
    summary = pipelines.train(
        clinics, tmp_path / "run", method="fedavg", precision="mixed", rounds=5
    )
    assert summary["environment"]["devices"] == [f"GPU:{at}" for at in range(GPUS)]
    assert summary["auc"] > 0.8 and pipelines.doctor()["gpu_problem"] is None


def test_mixed_precision_changes_only_the_low_bits_of_an_update(random):
    rows = random.normal(size=(16, 8, 8, 1)), random.integers(3, size=16)
    model, updates = ModelSpec("cnn-2-2-8", (8, 8, 1), 3).build(), []
    for precision in ("float32", "mixed"):
        process = build_fedavg(lambda: model, local=LocalOptions(precision=precision))
        before = process.initialize()
        after = process.next(before, [process.client(rows, id=0)]).state
        pairs = zip(after.model.trainable, before.model.trainable, strict=True)
        updates.append(np.concatenate([(a - b).ravel() for a, b in pairs]))
    assert updates[1].dtype == np.float32
    assert 1e-4 < np.linalg.norm(updates[1] - updates[0]) / np.linalg.norm(updates[0]) < 0.1


@pytest.mark.parametrize(
    ("hidden", "card", "status", "expected"),
    [
        (True, True, 0, "hides every GPU"),
        (False, False, None, "shows no NVIDIA GPU"),
        (False, True, None, "no driver"),
        (False, True, 803, "CUDA error 803"),
        (False, True, 0, "needs CUDA 12 and cuDNN 9"),
    ],
)
def test_the_doctor_says_why_no_gpu_is_in_use(hidden, card, status, expected, monkeypatch):
    driver = None if status is None else types.SimpleNamespace(cuInit=lambda _: status)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "" if hidden else "0")
    monkeypatch.setattr(doctor, "_open", lambda _: driver)
    monkeypatch.setattr(doctor, "_version", lambda name: None)
    monkeypatch.setattr(doctor, "_has_nvidia_card", lambda: card)
    assert expected in doctor.why_no_gpu(built_with_cuda=True)


def test_the_doctor_lists_versions_and_devices(capsys):
    assert main(["doctor"]) == 0
    said = capsys.readouterr().out
    assert "0.87.0" in said and ("No GPU is in use" in said) == (not GPUS)
