import json
import shutil

import numpy as np
import pytest

import pipelines
from pipelines.options.commands import SitePolicy
from pipelines.runs.accounting import NoisySums, epsilon_of
from pipelines.sites.budget import SiteAccount
from pipelines.training.driver import Driver
from support import files
from support.sites import Federation
from tff_algos.runtime import Declaration, Route
from tff_algos.runtime.backends.sites import wire
from tff_algos.runtime.backends.sites.gate import Refusal
from tfx_artifacts.store import folders

RUN = {"method": "fedavg", "model": "linear", "rounds": 3, "epsilon": 1, "checkpoint_every": 1}
UNITS = {"client": {}, "person": {"privacy_unit": "person", "sampling_rate": 1}}
ROUND, NOISY = {"method": "round"}, [Declaration("update", Route.SUMMED, is_noisy=True)]


def two_sites(folder):
    header, *rows = (row[1:] for row in files.clinic_rows(240))
    by_site = {"a": [header, *rows[:120]], "b": [header, *rows[120:]]}
    return Federation(folder, by_site, label="outcome", max_epsilon=1)


def assert_only_refusals(sites, reason, command, *arguments, **options):
    sites.answers.clear()
    with pytest.raises(pipelines.InputError, match=reason):
        command(*arguments, **options)
    sent = [wire.decode(answer) for _, answer in sites.answers]
    assert sent and not any(answer.get("answer") for answer in sent)


@pytest.mark.parametrize("unit", UNITS)
def test_max_epsilon_allows_one_run_and_nothing_exact(unit, tmp_path, monkeypatch):
    options, run, record = RUN | UNITS[unit], tmp_path / "run", Driver._record

    def stop_after_a_round(*arguments):
        record(*arguments)
        raise KeyboardInterrupt

    with two_sites(tmp_path) as sites:
        train = pipelines.train, sites.kit, tmp_path / "other"
        assert_only_refusals(sites, "spent ε = 0 of", *train, **options, delta=0.49)
        with pytest.raises(pipelines.InputError, match="needs validation rows"):
            pipelines.train(sites.kit, run, **options, patience=2)  # a false start costs nothing
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Driver, "_record", stop_after_a_round)
            pipelines.train(sites.kit, run, **options)
        sites.start("a")
        summary = pipelines.train(sites.kit, run, resume=True)
        assert summary["rounds"] == 3 and 0.99 < summary["privacy"]["epsilon"] <= 1

        entries = folders.read_manifest(tmp_path / "a" / "budget", "budget")["entries"]
        spent = [NoisySums(*map(entry.get, NoisySums._fields)) for entry in entries]
        assert epsilon_of(spent, 1e-5) == pytest.approx(summary["privacy"]["epsilon"])
        assert_only_refusals(sites, "spent ε = 1 of its --max_epsilon 1", *train, **options)
        assert_only_refusals(sites, "no exact update", pipelines.evaluate, run, exact=True)
        assert_only_refusals(sites, "no exact update", *train, method="fedavg")
        (agreed,) = sites.kit.glob("datasets/*/clients.json")
        assert {party["examples"] for party in json.loads(agreed.read_text())} == {1}


@pytest.fixture
def state(tmp_path):
    folders.write_manifest(tmp_path, "site", {"site": "a", "secret": "00"})
    return tmp_path


def plan(run="0" * 16, **changes):
    options = {
        **{"method": "fedavg", "privacy_unit": "person", "epsilon": 1.0, "delta": 1e-5},
        **{"noise_multiplier": 7.5, "sampling_rate": 1.0, "rounds": 4, "clients_per_round": 1},
        **{"local_epochs": 1, "steps_per_epoch": 1, "gradient_clip": 1.0},
        **{"adapt": False, "logit_adjustment": None, "strategy": "auto", "class_weights": None},
    }
    clients = [{"role": "train"}] * 4
    return {
        "run": run,
        "options": options | changes,
        "dataset": {},
        "clients": clients,
        "method": 1,
    }


def test_a_site_serves_only_the_rounds_that_were_paid_for_even_after_a_restart(state):
    for _ in range(2):
        budget = SiteAccount(state, SitePolicy()).budget_for(plan())
        assert budget.charge(ROUND, NOISY) and budget.charge(ROUND, NOISY)
    for options in ({}, {"rounds": 100}):
        with pytest.raises(Refusal, match="pays for 4 rounds"):
            SiteAccount(state, SitePolicy()).budget_for(plan(**options)).charge(ROUND, NOISY)


def test_a_site_checks_the_noise_by_its_own_account(state):
    account = SiteAccount(state, SitePolicy(max_epsilon=1))
    with pytest.raises(Refusal, match="pays for 0 rounds"):
        account.budget_for(plan(noise_multiplier=1.0))
    with pytest.raises(Refusal, match="would bring that to"):
        account.budget_for(plan(noise_multiplier=2.0, delta=0.49))
    with pytest.raises(Refusal, match="protects nobody"):
        account.budget_for({**plan(), "dataset": {"noisy_statistics": {"noise": 9, "delta": -1}}})
    with pytest.raises(Refusal, match="adds the noise itself"):
        demanding = SiteAccount(state, SitePolicy(require_own_noise=True))
        demanding.budget_for(plan(privacy_unit="client"))


def test_a_private_run_gets_no_computation_without_noise(state):
    budget = SiteAccount(state, SitePolicy()).budget_for(plan())
    score = {"builder": "tff_algos.analytics.noisy_scores.build_noisy_score", "arguments": []}
    for computation, declarations, reason in [
        (ROUND, [*NOISY, Declaration("loss", Route.SUMMED)], "without noise"),
        ({**score, "builder": "build_evaluation", "keywords": {}}, NOISY, "without noise"),
        (keywords(score, noise=9.0, by_person=False), NOISY, "without noise"),
        (keywords(score, noise=0.0, by_person=True), NOISY, "protects nobody"),
        (keywords(score, noise=1.0, by_person=True), NOISY, "has spent its ε"),
    ]:
        with pytest.raises(Refusal, match=reason):
            budget.charge(computation, declarations)
    assert budget.charge(keywords(score, noise=9.0, by_person=True), NOISY)


def keywords(computation, **values):
    return {**computation, "keywords": {name: {"value": value} for name, value in values.items()}}


def test_statistics_are_charged_first_and_once_and_count_against_an_open_run(state):
    account = SiteAccount(state, SitePolicy(max_epsilon=1))
    budget = account.budget_for(plan())
    budget.charge(ROUND, NOISY)

    def compute():
        assert account.entries()[-1]["noise"] == 5.0
        return np.random.default_rng().random()

    ask = {"kind": "size", "noise": 5.0}, "rows", [1.0, None], compute
    assert account.statistic(*ask) == account.statistic(*ask) and len(account.entries()) == 2
    with pytest.raises(Refusal, match="would bring that to"):
        budget.charge(ROUND, NOISY)


def test_a_sampled_site_is_charged_for_the_rounds_that_it_sits_out(state):
    account = SiteAccount(state, SitePolicy())
    assert not account.budget_for(plan(privacy_unit="client")).charge(ROUND, [])
    assert [(entry["times"], entry["rate"]) for entry in account.entries()] == [(4, 0.25)]


@pytest.mark.parametrize("harm", ["edit", "remove"])
def test_a_lost_ledger_is_never_a_fresh_budget(state, harm):
    account, ledger = SiteAccount(state, SitePolicy(max_epsilon=1)), state / "budget"
    account.budget_for(plan()).charge(ROUND, NOISY)
    file = ledger / "manifest.json"
    file.write_text(file.read_text().replace('"times": 1', '"times": 0'))
    if harm == "remove":
        shutil.rmtree(ledger)
    with pytest.raises(Refusal, match="missing or damaged"):
        account.require_affordable({"epsilon": 0.1, "delta": None})
    with pytest.raises(pipelines.InputError, match="Restore its latest copy"):
        SiteAccount(state, SitePolicy(max_epsilon=1))
