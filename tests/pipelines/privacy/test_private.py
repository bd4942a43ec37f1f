import json
import shutil

import dp_accounting
import numpy as np
import pytest

import pipelines
from pipelines.cli.main import main
from pipelines.data.dataset import Dataset
from pipelines.data.parts import part_path
from pipelines.options.registry import load_method
from pipelines.privacy.evaluation import _noisy_mean
from pipelines.runs.ledger import Account, Ledger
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
    assert filled == {"round", "bytes_down", "bytes_up"} and summary["validation"] is None
    assert len({row["bytes_up"] for row in rows[1:]}) == 1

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


@pytest.mark.parametrize("clients", [{"client_column": "clinic"}, {"clients": 3, "scheme": "iid"}])
def test_the_rows_that_partition_gave_to_the_server_are_not_used(clients, tmp_path):
    rows = [["clinic", "nickname", "age", "outcome"]]
    rows += [[f"c{n % 3}", f"Patient {n % 12}", str(n % 53), "ab"[n % 5 % 2]] for n in range(1500)]
    file = files.write_csv(tmp_path / "visits.csv", rows)
    reading = {"label": "outcome", "categorical": "nickname", "group_column": "row", **clients}
    dataset = Dataset(pipelines.partition(file, tmp_path / "data", **reading))
    assert "patient 7" in json.dumps(dataset.features) and dataset.pools["pretrain"]["examples"]
    for pool in dataset.pools.values():  # so that any read of them fails
        for part in pool["parts"]:
            part_path(dataset.path, part).unlink()
    options = {"method": "fedavg", "model": "linear", "rounds": 1, "epsilon": 1}
    assert pipelines.train(dataset.path, tmp_path / "run", **options)["server_examples"] == 0
    assert "patient" not in (tmp_path / "run" / "manifest.json").read_text().lower()
    if "client_column" in clients:
        written = pipelines.export(tmp_path / "run", tmp_path / "model").rglob("*.*")
        assert not any(b"patient 7" in path.read_bytes() for path in written if path.is_file())


def test_a_run_for_people_states_their_epsilon_and_resumes(clinics, tmp_path, capsys):
    run, flags = tmp_path / "run", "--method fedavg --model mlp-8 --rounds 3 --sampling_rate 1"
    line = f"train {clinics} --out {run} {flags} --epsilon 2 --privacy_unit person"
    assert main(line.split()) == 0
    assert "Each person has differential privacy with ε = 2 " in capsys.readouterr().out
    privacy = json.loads((run / "summary.json").read_text())["privacy"]
    noises = [privacy["statistics_noise"], *[privacy["score_noise"]] * 2]
    together = sum(noise**-2 for noise in noises + [privacy["noise_multiplier"]] * 3) ** -0.5
    expected = dp_accounting.get_epsilon_gaussian(together, 0.99e-5)  # the names take 1% of δ
    assert 1.99 < privacy["epsilon"] == pytest.approx(expected) and privacy["epsilon"] <= 2

    manifest, dataset = Run(run).manifest, Dataset(clinics)
    sizes = [dataset.clients[n]["shares"]["main"] for n in dataset.numbers("anchor", "train")]
    assert Run(run).ledger().account.people != sizes
    resumed = pipelines.train(clinics, run, resume=True, rounds=4, epsilon=3)
    assert resumed["rounds"] == 4 and 2 < resumed["privacy"]["epsilon"] <= 3
    assert resumed["privacy"]["statistics_noise"] == privacy["statistics_noise"]
    assert Run(run).manifest["features"] == manifest["features"]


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


def test_the_server_adds_the_stated_noise_to_a_score(tmp_path):
    options = {"noise_multiplier": 2.0, "clients_per_round": 100, "privacy_unit": "client"}
    Account(1000).write(tmp_path)
    ledger = Ledger(tmp_path, options)
    scores = [_noisy_mean(ledger, [0.5] * 1000) for _ in range(200)]
    assert np.std(scores) == pytest.approx(2 / 2**0.5 / 100, rel=0.3)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("takfl --epsilon 1", "each client's own model"),
        ("takfl --secure_sum", "each client's own model"),
        ("scaffold --epsilon 1", "controls"),
        ("ensemble --noise_multiplier 1", "several cohorts"),
        ("centralized --epsilon 1", "pools"),
        ("pfedmoe --sharing none --epsilon 1", "send nothing"),
        ("ddome --noise_multiplier 1", "needs rows at the server"),
        ("fedavg --epsilon 1 --runtime tff", "no cryptographic generator"),
        ("fedavg --epsilon 1 --privacy_unit person --delta 0.01", "people, or publishing"),
        ("fedavg --epsilon 1 --privacy_unit person --batch_size 8", "--sampling_rate replaces"),
        ("pfedmoe --epsilon 1 --privacy_unit person", "a model of its own"),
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


def test_anchors_that_were_picked_for_their_labels_are_refused(clinics_file, tmp_path, refused):
    public = files.write_csv(tmp_path / "public.csv", files.clinic_rows(50, seed=1))
    options = {"label": "outcome", "drop": "clinic", "server_data": public}
    data = pipelines.partition(clinics_file, tmp_path / "data", **options)
    for anchors in ("", "--anchors cluster"):
        line = f"train {data} --out run --method ddome --noise_multiplier 1 {anchors}"
        assert "anchors that were picked" in refused(line)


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
