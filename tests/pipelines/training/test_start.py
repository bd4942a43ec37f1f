import logging

import keras
import numpy as np
import pytest

import pipelines
from pipelines.cli.main import main
from pipelines.loading.trained_model import trained_model
from pipelines.runs.run import Run
from support import files, models


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fedweave"), "propagate", True)
    caplog.set_level(logging.INFO, "fedweave")
    return caplog


def saved(path, shape, classes):
    layers = [keras.layers.Flatten(), keras.layers.Dense(6, "relu", name="eyes")]
    model = keras.Sequential([keras.Input(shape), *layers, keras.layers.Dense(classes)])
    model.save(path)
    return model


def weights_of(run):
    return trained_model(Run(run)).parameters.model.trainable


def test_a_file_with_other_classes_gets_a_new_head_and_keeps_the_rest(digits, tmp_path, said):
    file = tmp_path / "mine.keras"
    source = saved(file, [8, 8], 4)
    pipelines.train(digits, tmp_path / "run", method="fedavg", init=file, rounds=0)
    assert "does not give 10 outputs, so it gets a new head" in said.text
    file.unlink()  # a run needs it no longer
    found = weights_of(tmp_path / "run")
    models.assert_same(found[:2], source.get_weights()[:2])
    assert found[2].shape == (6, 10)


def test_a_start_that_does_not_fit_is_refused_by_its_layer(digits, tmp_path, refused):
    saved(tmp_path / "large.keras", [28, 28], 10)
    saved(tmp_path / "narrow.keras", [8, 8, 1], 10)
    line = f"train {digits} --out run --method lss --pixels unit --init"
    assert "first layer, 'eyes'" in refused(f"{line} large.keras")
    assert "at the layer 'eyes'" in refused(f"{line} narrow.keras --model mlp-7")


def test_lss_goes_on_from_a_run_and_reports_what_an_accuracy_cost(digits, tmp_path, capsys):
    first = pipelines.train(
        digits, tmp_path / "first", method="fedavg", model="mlp-16", rounds=1, pretrain_steps=50
    )
    run = tmp_path / "lss"
    summary = pipelines.train(digits, run, method="lss", init=tmp_path / "first", rounds=2)
    history = files.read_csv(run / "metrics.csv")
    by_round = [float(row["global_test_accuracy"]) for row in history]
    assert (
        by_round[0] == summary["initial_accuracy"] == first["accuracy_by_protocol"]["global_test"]
    )
    assert by_round[0] < by_round[1] < by_round[2]

    main(["evaluate", str(run), "--target_accuracy", str(by_round[1]), "--diagnostics"])
    found = pipelines.inspect(run)["summary"]
    assert "took 1 round," in capsys.readouterr().out
    assert (
        found["target"]["local_steps"]
        == int(history[1]["local_steps"])
        == summary["local_steps"] / 2
    )
    assert found["diagnostics"]["top_eigenvalue"]["value"] > 0
    assert len(found["diagnostics"]["line"]["losses"]) == 11
    assert "Hessian" in pipelines.report(run).read_text()


def test_any_encoder_is_a_common_expert_and_named_anchors_stay_out_of_the_export(
    clinics, tmp_path, said
):
    encoder = keras.Sequential([keras.Input([7]), keras.layers.Dense(3, "tanh")])
    encoder.save(tmp_path / "encoder.keras")
    summary = pipelines.train(
        clinics,
        tmp_path / "run",
        method="ddome",
        model="mlp-4",
        common_expert=tmp_path / "encoder.keras",
        anchors="Zürich+f,g,i,k,h",
        top_k=1,
        anchor_rounds=0,
        gate_learning_rate=0,
        rounds=100,
        pretrain_steps=0,
    )
    model = trained_model(Run(tmp_path / "run"))
    assert model.spec["anchors"] == {"Zürich": 0, "f": 0, "g": 1, "i": 2, "k": 3, "h": 4}
    models.assert_same(model.parameters.fixed["common"].weights.trainable, encoder.get_weights())
    unused = np.flatnonzero(np.array(summary["expert_load"]) == 0)
    assert len(unused) and all(f"Expert {expert} is going unused" in said.text for expert in unused)
    version = pipelines.export(tmp_path / "run", tmp_path / "model")
    assert "rich" not in str([*files.snapshot(version).values()])
