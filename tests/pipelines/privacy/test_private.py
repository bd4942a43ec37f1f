import json
import shutil

import dp_accounting
import numpy as np
import pytest

import pipelines
from pipelines.cli.main import main
from pipelines.data.dataset import Dataset
from pipelines.options.registry import load_method
from pipelines.runs.ledger import Ledger, epsilon_of, releases_within
from pipelines.runs.run import Run
from pipelines.training.driver import Driver
from support import files

OPTIONS = {"model": "mlp-8", "pretrain_steps": 0, "clients_per_round": 4, "checkpoint_every": 4}


def direct_epsilon(privacy, accountant):
    noise = dp_accounting.GaussianDpEvent(privacy["noise_multiplier"])
    accountant.compose(
        dp_accounting.PoissonSampledDpEvent(privacy["sampling_rate"], noise), privacy["releases"]
    )
    return accountant.get_epsilon(privacy["delta"])


@pytest.fixture(scope="module")
def private_run(clinics, tmp_path_factory):
    """Interrupted in round 7 of 10, three rounds after its last checkpoint, and resumed."""
    out, original = tmp_path_factory.mktemp("private") / "run", Driver._cohort

    def interrupted(self, members, number):
        if number == 7:
            raise KeyboardInterrupt
        return original(self, members, number)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Driver, "_cohort", interrupted)
        more = {"method": "fedopt", "adapt": True, "test_by_round": True}  # it has no test split
        pipelines.train(clinics, out, rounds=10, epsilon=4, **more, **OPTIONS)
    pipelines.train(clinics, out, resume=True)
    return out


def test_lost_rounds_are_charged_and_epsilon_is_dp_accountings(private_run, clinics):
    summary = json.loads((private_run / "summary.json").read_text())
    privacy, clients = summary["privacy"], len(Dataset(clinics).numbers("anchor", "train"))
    assert (summary["rounds"], privacy["releases"]) == (7, 10 + 3)  # two scores, and the vote
    assert (privacy["sampling_rate"], privacy["delta"]) == (4 / clients, 1e-5)
    assert privacy["epsilon"] == pytest.approx(
        direct_epsilon(privacy, dp_accounting.pld.PLDAccountant()), rel=1e-3
    )
    assert direct_epsilon(privacy, dp_accounting.rdp.RdpAccountant()) > 4.2
    assert 3.99 < privacy["epsilon"] <= 4
    assert pipelines.evaluate(private_run) == summary  # no second draw, and no second charge


def test_a_method_cannot_train_outside_the_account_by_a_trial(clinics, tmp_path, monkeypatch):
    def plan(options, setting, run_trial):
        run_trial(setting, 1)
        return setting

    monkeypatch.setattr(load_method("fedavg"), "plan", plan)
    with pytest.raises(pipelines.InputError, match="a trial, which ε does not cover"):
        pipelines.train(clinics, tmp_path / "run", method="fedavg", rounds=1, epsilon=4, **OPTIONS)


def test_nothing_exact_of_any_client_is_published(private_run, clinics, tmp_path):
    dataset, summary = Dataset(clinics), json.loads((private_run / "summary.json").read_text())
    assert summary["protocols"] == {"own_test": {"accuracy": summary["accuracy"]}}
    rows = files.read_csv(private_run / "metrics.csv")
    filled = {name for row in rows for name, cell in row.items() if cell}
    assert {name for name in filled if "validation" not in name} == {
        "round",
        "bytes_down",
        "bytes_up",
    }
    assert len({row["bytes_up"] for row in rows[1:]}) == 1
    assert summary["validation"]["examples"] == dataset.pools["validation"]["examples"]

    server = dataset.read(*dataset.pools["pretrain"]["parts"])
    for feature in Run(private_run).manifest["features"]:
        cells = server.inputs[feature["input"]]
        if feature["type"] == "number":
            assert feature["mean"] == pytest.approx(np.nanmean(cells), rel=1e-5)
        else:
            assert set(feature["vocabulary"]) <= {cell.lower() for cell in cells}
    counts = np.bincount(server.labels) + 1
    np.testing.assert_allclose(
        np.load(private_run / "fixed.npz")["label_mix"], counts / counts.sum(), 1e-6
    )

    version = pipelines.export(private_run, tmp_path / "model")
    card = (version / "assets.extra" / "model_card.md").read_text()
    assert "ε = 4 and δ = 1e-05" in card and "does not cover the server's" in card
    leaving = card + (version / "assets.extra" / "manifest.json").read_text()
    assert dataset.manifest["fingerprint"] not in leaving and "clients held" not in leaving

    page = pipelines.report(private_run).read_text()
    assert "ε = 4" in page and "Labels by client" not in page

    exact = pipelines.evaluate(private_run, exact=True)
    assert exact["accuracy_by_client"] and exact["privacy"]["exact"]
    assert json.loads((private_run / "summary.json").read_text()) == summary

    (stored,) = private_run.glob("adaptations/*/adaptation.npz")
    assert not np.load(stored)["variation/class_means"].any()
    assert set(summary["adaptation"]) == {"chosen", "strengths", "share_helped"}
    copy = shutil.copytree(private_run, tmp_path / "run", ignore=lambda *_: ["adaptations"])
    assert pipelines.evaluate(copy, exact=True)["adaptation"] is None  # it would reach the export


def test_the_clients_rows_at_the_server_are_named_as_not_covered(
    private_run, clinics, tmp_path, capsys
):
    run = shutil.copytree(private_run, tmp_path / "run")
    assert main(["train", str(clinics), "--out", str(run), "--resume"]) == 0
    assert "rows that the server took from the clients" in capsys.readouterr().err
    card = pipelines.export(run, tmp_path / "model") / "assets.extra" / "model_card.md"
    assert "taken from the clients. ε does not cover" in card.read_text()


def test_blessing_and_lineage_store_nothing_that_the_export_withholds(
    private_run, clinics, tmp_path
):
    pytest.importorskip("ml_metadata")
    model, manifest = tmp_path / "model", Dataset(clinics).manifest
    pipelines.export(private_run, model)
    verdict = pipelines.bless(model, clinics, floor=0, worst_floor=0)
    pipelines.push(model, tmp_path / "serving")
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    for secret in (manifest["fingerprint"], manifest["inputs"][0]["sha256"]):
        assert secret.encode() not in stored
    traced = pipelines.lineage(tmp_path / "serving")
    saved = json.loads((model / "1" / "blessing" / "manifest.json").read_text())
    assert verdict["checks"][0]["score"] > 0 and "examples" not in traced["dataset"]
    assert {check["score"] for kept in (saved, traced["blessing"]) for check in kept["checks"]} == {
        None
    }
    assert main(["lineage", str(tmp_path / "serving")]) == 0


def test_cohorts_are_poisson_samples_and_scores_get_the_stated_noise(tmp_path):
    options = {"noise_multiplier": 2.0, "clients_per_round": 100, "epsilon": None, "delta": 1e-5}
    Ledger.create(tmp_path, 1000)
    ledger = Ledger(tmp_path, options)
    sizes = [len(ledger.cohort(range(1000))) for _ in range(200)]
    assert np.mean(sizes) == pytest.approx(100, abs=4)
    assert np.std(sizes) == pytest.approx(90**0.5, rel=0.3)
    assert ledger.cohort(range(1000)) != Ledger(tmp_path, options).cohort(range(1000))
    scores = [ledger.score(str(key), lambda: [0.5] * 1000) for key in range(200)]
    assert np.std(scores) == pytest.approx(2 / 2**0.5 / 100, rel=0.3)


def test_a_high_sampling_rate_is_accounted_without_warnings(caplog):
    assert epsilon_of(22, 0.5, 1.613, 1e-5) == pytest.approx(8, abs=0.02)
    assert not caplog.records


def test_a_budget_allows_exactly_the_releases_that_fit():
    mechanism = (0.1, 1.5, 1e-5)
    for count in (0, 5):
        budget = epsilon_of(count, *mechanism)
        assert releases_within(budget, 8, *mechanism) == count


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("takfl --epsilon 1", "each client's own model"),
        ("takfl --secure_sum", "each client's own model"),
        ("scaffold --epsilon 1", "controls"),
        ("ensemble --noise_multiplier 1", "several cohorts"),
        ("centralized --epsilon 1", "pools"),
        ("pfedmoe --sharing none --epsilon 1", "send nothing"),
        ("ddome --noise_multiplier 1", "anchors that were picked"),
        ("ddome --noise_multiplier 1 --anchors cluster", "anchors that were picked"),
        ("fedavg --epsilon 1 --aggregation median", "sum of clipped updates"),
        ("fedavg --epsilon 1 --compress_bits 8", "past the clip"),
        ("fedavg --secure_sum --aggregation trimmed_mean", "must see each update"),
        ("fedavg --epsilon 1 --delta 0.5", "delta must be below"),
        ("fedavg --epsilon 1 --init {run}", "can't start from the run"),
        ("fedavg --delta 1e-6", "for a private run"),
    ],
)
def test_what_has_no_guarantee_is_refused_with_the_reason(
    flags, reason, clinics, private_run, refused
):
    assert reason in refused(f"train {clinics} --out run --method {flags.format(run=private_run)}")


def test_a_run_cannot_shed_or_forget_its_account(private_run, clinics, tmp_path, refused):
    run = shutil.copytree(private_run, tmp_path / "run")
    assert "noise_multiplier is" in refused(
        f"train {clinics} --out run --resume --noise_multiplier 9"
    )
    assert "epsilon is 4.0 there" in refused(f"train {clinics} --out run --resume --epsilon 1")
    ledger = run / "privacy" / "manifest.json"
    ledger.write_text(ledger.read_text().replace('"releases": 13', '"releases": 2'))
    for line in (f"train {clinics} --out run --resume --rounds 20", "export run --out model"):
        assert "ε is unknown" in refused(line)
