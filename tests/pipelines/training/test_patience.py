import pytest

import pipelines
from pipelines.loading.trained_model import trained_model
from pipelines.runs.run import Run
from support import files


def test_patience_stops_a_run_and_keeps_its_best_round(clinics, tmp_path, caplog):
    options = {"method": "fedavg", "model": "mlp-4", "pretrain_steps": 0, "learning_rate": 0.5}
    summary = pipelines.train(
        clinics, tmp_path / "run", rounds=200, validate_every=2, patience=3, **options
    )
    rows = files.read_csv(tmp_path / "run/metrics.csv")
    scores = [float(row["validation_accuracy"]) for row in rows[::2]]
    assert 0 < summary["kept_round"] == 2 * scores.index(max(scores)) == summary["rounds"] - 6
    assert summary["validation"]["accuracy"] == pytest.approx(max(scores))
    assert trained_model(Run(tmp_path / "run")).round == summary["kept_round"]
    assert "unfinished" not in caplog.text

    again = pipelines.train(clinics, tmp_path / "run", resume=True, rounds=300)
    assert (again["rounds"], again["weights_sha256"]) == (
        summary["rounds"],
        summary["weights_sha256"],
    )


def test_patience_without_validation_rows_is_refused(clinics, tmp_path):
    with pytest.raises(pipelines.InputError, match="--validation_share"):
        pipelines.train(
            clinics,
            tmp_path / "run",
            method="standalone",
            architectures="linear",
            model="linear",
            patience=2,
            pretrain_steps=0,
        )
