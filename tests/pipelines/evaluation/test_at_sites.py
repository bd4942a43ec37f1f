import pytest

import pipelines
from support import files
from support.sites import Federation


def test_sites_adapt_score_and_bless_by_secure_sums_and_withhold_their_rows(tmp_path):
    header, *rows = (row[1:] for row in files.clinic_rows(240))
    sites = {"a": [header, *rows[:120]], "b": [header, *rows[120:]]}
    options = {"method": "fedavg", "model": "mlp-4", "rounds": 1, "pretrain_steps": 0}
    with Federation(tmp_path, sites, label="outcome") as federation:
        run = tmp_path / "run"
        summary = pipelines.train(federation.kit, run, adapt=True, secure_sum=True, **options)
        verdict = pipelines.bless(pipelines.export(run, tmp_path / "model"), federation.kit)
    assert summary["adaptation"]["training_clients_in_turn"] == 2
    assert verdict["score_by_client"] == pytest.approx(summary["validation"]["accuracy_by_client"])
    pooled = summary["protocols"]["global_test"]
    assert pooled["auc"] is None and pooled["calibration_error"] is None
    assert sum(map(sum, pooled["confusion"])) == pooled["examples"] == summary["examples"]
    assert "calibration" not in summary["validation"]
