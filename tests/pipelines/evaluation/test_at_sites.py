import pytest

import pipelines
from keras_models.base.errors import InputError
from pipelines.reports.text.coverage import describe_coverage
from pipelines.reports.text.run import show_summary
from support import files
from support.sites import Federation

OPTIONS = {"method": "fedavg", "model": "mlp-4", "rounds": 1, "pretrain_steps": 0}


def sites_of(names, size):
    header, *rows = (row[1:] for row in files.clinic_rows(size * len(names)))
    return {name: [header, *rows[number :: len(names)]] for number, name in enumerate(names)}


def test_sites_that_show_no_scores_still_validate_adapt_and_bless(tmp_path):
    options = {"label": "outcome", "require_secure_sum": True}
    with Federation(tmp_path, sites_of("abc", 120), **options) as federation:
        run = tmp_path / "run"
        summary = pipelines.train(federation.kit, run, adapt=True, patience=1, **OPTIONS)
        verdict = pipelines.bless(pipelines.export(run, tmp_path / "model"), federation.kit)
    assert summary["accuracy_by_client"] == {} and summary["best_round"] is not None
    assert summary["adaptation"]["training_clients_in_turn"] == 3
    validation = pytest.approx(summary["validation"]["accuracy"])
    assert verdict["score_by_client"] == {"a + b + c": validation} and verdict["clients"] == 3
    pooled = summary["protocols"]["global_test"]
    assert 0 < pooled["auc"] < 1 and pooled["calibration_error"] is None
    assert pooled["examples"] == summary["examples"]
    assert "The scores of a, b and c are in the means" in " ".join(describe_coverage(summary))


def test_a_run_in_which_nobody_may_be_scored_ends_and_says_so(tmp_path, capsys):
    options = {"label": "outcome", "test_share": 0.03, "validation_share": 0.03}
    with Federation(tmp_path, sites_of("ab", 100), **options) as federation:
        summary = pipelines.train(federation.kit, tmp_path / "run", **OPTIONS)
        model = pipelines.export(tmp_path / "run", tmp_path / "model")
        with pytest.raises(InputError, match="No site may give its accuracy"):
            pipelines.bless(model, federation.kit)
    show_summary(summary)
    assert summary["accuracy"] is None and summary["best_round"] is None
    assert " ".join(capsys.readouterr().out.split()).count("Nobody could be scored at a and b") == 1
