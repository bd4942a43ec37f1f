"""Runs at sites give the simulation's weights, whatever happens to the sites."""

import functools

import numpy as np
import pytest

import pipelines
from pipelines.evaluation.protocols import PersonalEvaluator, PrototypeEvaluator, SharedEvaluator
from pipelines.federated import open_federation
from pipelines.runs.run import Run
from pipelines.training.stage import trained
from support import files
from support.sites import Federation, simulated_twin
from tff_algos.runtime.backends.sites import wire
from tfx_artifacts.store import arrays

READING = {"label": "outcome", "client_column": "clinic"}
SMALL = {"rounds": 2, "model": "mlp-4", "pretrain_steps": 0, "clients_per_round": 3}
OF_EACH_KERAS = "support.own_models:Subclassed,support.own_models:legacy"


@pytest.fixture(scope="module")
def one_site(tmp_path_factory):
    """One site with four clients, since each further site would trace every method again."""
    folder = tmp_path_factory.mktemp("one_site")
    header, *rows = files.clinic_rows(900)
    rows = [header, *(row for row in rows if row[0] in files.CLINICS[:4])]
    server = files.write_csv(folder / "server.csv", [row[1:] for row in files.clinic_rows(60, 1)])
    with Federation(folder, {"a": rows}, trust=OF_EACH_KERAS, **READING) as federation:
        agreed = open_federation(federation.kit, {"server_data": server})
        twin = simulated_twin(agreed.dataset, folder / "a.csv", folder / "twin", **READING)
        yield agreed, open_federation(twin, {})


@pytest.mark.parametrize(
    "options",
    [
        {"method": "ddome", "experts": 2, "anchors": "auto", "update_clip": 0.01},
        {"method": "ddome", "expert_models": "mlp-4,mlp-2", "groups": 2, "cached_experts": 1},
        {"method": "takfl", "prototypes": "mlp-4", "distill_epochs": 1, "update_clip": 0.01},
        {"method": "takfl", "prototypes": OF_EACH_KERAS, "distill_epochs": 1, "lambdas": "1,1"},
        {"method": "lss", "update_clip": 0.01, "log_clients": True},
    ],
    ids=lambda options: options["method"],
)
def test_a_method_has_the_weights_of_the_simulation(options, one_site, tmp_path, monkeypatch):
    for evaluator in (SharedEvaluator, PrototypeEvaluator):
        monkeypatch.setattr(evaluator, "validate", lambda *_: None)
    states = []
    for name, dataset in zip(("real", "simulated"), one_site, strict=True):
        with trained(dataset, tmp_path / name, False, SMALL | options) as (run, _):
            assert run.last_checkpoint().history[-1]["examples"]
            states.append(arrays.sha256(arrays.load_named(run.last_checkpoint().state_file)))
    assert states[0] == states[1]


def test_validation_sends_a_site_only_the_experts_that_its_clients_choose(one_site, tmp_path):
    options = SMALL | {"method": "ddome", "model": "mlp-200", "rounds": 0}
    options |= {"experts": 16, "top_k": 1, "anchors": "dataset", "anchor_share": 0}
    rows = []
    for name, dataset in zip(("real", "simulated"), one_site, strict=True):
        with trained(dataset, tmp_path / name, False, options) as (run, evaluator):
            rows.append(run.last_checkpoint().history[0])
    assert rows[0]["validation_log_loss"] == rows[1]["validation_log_loss"]
    assert rows[0]["bytes_down"] < evaluator.predictor.bank.sizes.sum()


def test_a_site_keeps_its_personal_model_through_a_restart_and_exports_it(
    two_sites, tmp_path, monkeypatch
):
    monkeypatch.setattr(PersonalEvaluator, "validate", lambda *_: None)
    options = SMALL | {"method": "pfedmoe", "architectures": "mlp-4", "rounds": 3}
    with Federation(tmp_path, {"a": two_sites["a"]}, label="outcome") as federation:

        def restart_and_lose_an_answer(site, answer):
            if len(federation.answers) == 6:  # the second round's
                assert wire.decode(answer)["answer"]["kept"]
                return federation.start(site)
            return answer

        federation.tamper = restart_and_lose_an_answer
        real = pipelines.train(federation.kit, tmp_path / "run", **options)
    assert "restarted" in (tmp_path / "a" / "messages.csv").read_text()

    header, *rows = two_sites["a"]
    pooled = files.write_csv(
        tmp_path / "all.csv", [["clinic", *header], *(["a", *r] for r in rows)]
    )
    twin = simulated_twin(Run(tmp_path / "run").dataset(), pooled, tmp_path / "twin", **READING)
    simulated = pipelines.train(twin, tmp_path / "simulated", **options)
    assert real["weights_sha256"] == simulated["weights_sha256"]

    assert not [*(tmp_path / "run").glob("clients/*/*")]
    with pytest.raises(pipelines.InputError, match="is at its site"):
        pipelines.export(tmp_path / "run", tmp_path / "model", client="a")
    model = pipelines.export(tmp_path / "a", tmp_path / "model")
    verdict = pipelines.bless(model, tmp_path / "a")
    assert verdict["share"] == "validation" and [*verdict["score_by_client"]] == ["a"]


def test_a_private_run_keeps_its_noise_and_its_account_when_a_site_is_missing(two_sites, tmp_path):
    server = files.write_csv(tmp_path / "server.csv", two_sites["a"][:40])
    options = SMALL | {"method": "fedavg", "model": "mlp-200", "rounds": 1, "server_data": server}
    options |= {"noise_multiplier": 50, "update_clip": 0.1, "min_sites": 1, "round_timeout": 0.01}
    with Federation(tmp_path, two_sites, label="outcome") as federation:
        federation.on_request = functools.partial(_stop_at_the_first_pass, federation, "b")
        dataset = open_federation(federation.kit, options)
        with trained(dataset, tmp_path / "run", False, options) as (run, _):
            assert run.ledger().statement()["releases"] == 1
    ends = (run.first_checkpoint(), run.last_checkpoint())
    before, after = (arrays.load_named(one.state_file)["model/trainable/0"] for one in ends)
    assert np.std(after - before) == pytest.approx(50 * 0.1 / 2, rel=0.12)  # as for both sites


def _stop_at_the_first_pass(federation, gone, site, content):
    if site == gone and b"\xa4kind\xa4pass" in content:
        federation.stop(site)
