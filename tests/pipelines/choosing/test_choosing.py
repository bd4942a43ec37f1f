"""`train` without a method."""

import shlex

import numpy as np
import pytest

import pipelines
from pipelines.choosing import candidates, search
from pipelines.cli.main import main
from pipelines.data.dataset import Dataset
from pipelines.evaluation.protocols import Evaluator
from pipelines.runs.run import Run
from support import files
from support.sites import READING, Federation
from tfx_artifacts.store import folders

QUICK = {"model": "mlp-4", "pretrain_steps": 0, "logit_adjustment": False}


def listed(data, **given):
    dataset = Dataset(data)
    return candidates.candidates_for(dataset, {"method": "ddome"} | given)


@pytest.fixture(scope="module")
def two_kinds(tmp_path_factory):
    """Half the clients read `level` 4 higher, and for them a high `signal` means the opposite."""
    folder, random = tmp_path_factory.mktemp("kinds"), np.random.default_rng(0)
    client = np.arange(1600) % 20
    signal, level = random.normal(size=1600), random.normal(10 + 4 * (client % 2), 0.5)
    label = (signal > 0) ^ (client % 2 == 1)
    others = random.normal(size=(12, 1600))
    rows = zip((f"c{n:02}" for n in client), label.astype(int), signal, level, *others, strict=True)
    header = ["client", "label", "signal", "level", *(f"x{n}" for n in range(12))]
    file = files.write_csv(folder / "in.csv", [header, *rows])
    options = {"label": "label", "client_column": "client", "may_differ": "level"}
    return pipelines.partition(file, folder / "data", **options)


def test_it_finds_the_kinds_says_what_sets_them_apart_and_its_flags_repeat_it(
    two_kinds, tmp_path, monkeypatch, capsys
):
    tested = []
    score = Evaluator.score

    def watched(*arguments):
        tested.append((tmp_path / "run.candidates").exists())
        return score(*arguments)

    monkeypatch.setattr(Evaluator, "score", watched)
    given = {"model": "linear", "rounds": 16, "trial_rounds": 6, "logit_adjustment": "false"}
    summary = pipelines.train(two_kinds, tmp_path / "run", **given)
    assert tested
    assert not any(tested)  # no test row was read while it chose
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert (summary["method"], summary["adapt"], summary["plan"]["experts"]) == ("ddome", True, 2)
    assert summary["accuracy"] > 0.9  # one linear model gets a half
    kept = given | {"logit_adjustment": False}
    assert Run(tmp_path / "run").manifest["options"].items() >= kept.items()
    trials = summary["choice"]["trials"]
    assert [trial["rounds"] for trial in trials] == [2] * 4 + [4] * 2 + [8, 16]

    dataset = Dataset(two_kinds)
    training = dataset.ids(("anchor", "train"), "main")
    for kind in summary["kinds"]:
        assert len({int(id[1:]) % 2 for id in kind["clients"]}) == 1
        own = [training[id] for id in kind["clients"] if id in training]
        others = [number for number in training.values() if number not in own]
        (trait,) = kind["traits"]
        means = [dataset.read(*numbers).inputs["level"].mean() for numbers in (own, others)]
        assert (trait["column"], [trait["here"], trait["elsewhere"]]) == (
            "level",
            pytest.approx(means, rel=1e-5),
        )
    page = pipelines.report(tmp_path / "run").read_text()
    assert f"Their mean level is {means[0]:.3g}, against {means[1]:.3g}" in page

    flags = shlex.split(summary["choice"]["flags"])
    assert main(["train", str(two_kinds), "--out", str(tmp_path / "again"), *flags]) == 0
    again = folders.read_result(tmp_path / "again" / "summary.json")
    assert (again["weights_sha256"], again["choice"]) == (summary["weights_sha256"], None)


def test_an_interrupted_choice_goes_on_and_may_return_to_an_earlier_round(
    clinics, tmp_path, monkeypatch
):
    monkeypatch.setattr(candidates, "_ROUNDS", (8, 8))
    monkeypatch.setattr(search.Search, "_history", staticmethod(with_best_round(2)))
    given = {**QUICK, "learning_rate": 0.1, "experts": 1}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(search.Search, "_finished", interrupt)
        pipelines.train(clinics, tmp_path / "run", **given)
    starts = {
        file: file.stat().st_mtime_ns for file in tmp_path.glob("run.candidates/*/*/start.npz")
    }
    assert len(starts) == 2

    def record(self, chosen):
        assert all(file.stat().st_mtime_ns == time for file, time in starts.items())
        return {"metric": "brier", "trials": [], "notes": [], "cost": None}

    monkeypatch.setattr(search.Search, "_record", record)
    summary = pipelines.train(clinics, tmp_path / "run", resume=True, **given)
    assert (summary["rounds"], summary["choice"]["settings"]["rounds"]) == (2, 2)
    longer = pipelines.train(clinics, tmp_path / "run", resume=True, rounds=3)
    assert longer["choice"]["flags"].endswith("--rounds 3")


def with_best_round(best, history=search.Search._history):
    return lambda path: [
        {**row, "validation_brier": abs(row["round"] - best)} for row in history(path)
    ]


def interrupt(*_):
    raise KeyboardInterrupt


def test_little_validation_data_overrules_the_usual_setting_only_by_a_clear_lead(
    clinics, monkeypatch
):
    dataset, options = Dataset(clinics), {"method": "ddome"}
    race = search.Search(None, dataset, options, found := listed(clinics))

    def winner(lead):
        pairs = zip(found.settings, (0.2, 0.2 - lead), strict=False)
        trials = [{"settings": settings, "scores": {"brier": score}} for settings, score in pairs]
        return found.settings.index(race._ranked(trials)[0]["settings"])

    assert (winner(0.005), winner(0.015)) == (0, 1)
    monkeypatch.setattr(Dataset, "numbers", lambda *_: [])  # no validation client
    assert (winner(0.015), winner(0.03)) == (0, 1)


def test_the_candidates_suit_the_rows_and_leave_the_users_flags_alone(clinics, digits):
    def models(data):
        return [*dict.fromkeys(settings["model"] for settings in listed(data).settings)]

    assert (models(clinics), models(digits)) == (["table", "mlp", "linear"], ["cnn", "mlp"])
    given = {"model": "mlp-3", "learning_rate": 0.1, "class_weights": "balanced", "rounds": 5}
    found = listed(clinics, **given)
    assert found.settings == [{"server_momentum": m, "experts": 1} for m in (0.9, 0.0)]
    assert (found.rungs, found.may_stop_early) == ([1, 2, 4, 5], False)
    assert "adapt" not in candidates.with_adapt({"method": "ddome", **given}, Dataset(clinics))
    by_hand = listed(clinics, experts=2, schedule="cosine")
    assert not (by_hand.may_route or by_hand.may_stop_early)
    assert by_hand.shared["schedule_rounds"] == by_hand.rungs[-1]


def test_a_private_run_tries_nothing(clinics, tmp_path):
    summary = pipelines.train(clinics, tmp_path / "run", noise_multiplier=1, rounds=1, **QUICK)
    assert (summary["method"], summary["choice"]["trials"]) == ("fedavg", [])
    assert "privacy budget" in summary["choice"]["notes"][0]


def test_if_every_candidate_is_refused_nothing_is_left(clinics, tmp_path):
    with pytest.raises(pipelines.InputError, match="needs images"):
        pipelines.train(clinics, tmp_path / "run", model="cnn")
    assert not [*tmp_path.iterdir()]


def test_if_the_leader_diverges_late_the_next_best_goes_on(clinics, monkeypatch):
    found = listed(clinics, rounds=8)

    def scripted(_, settings, rounds):
        place = found.settings.index(settings)
        fails = (place, rounds) == (0, 8)
        outcome = {"failure": "diverged"} if fails else {"scores": {"brier": place / 10}}
        return {"settings": settings, "rounds": rounds, **outcome}

    monkeypatch.setattr(search.Search, "_try", scripted)
    race = search.Search(None, Dataset(clinics), {"method": "ddome"}, found)
    assert race._race() == found.settings[1] | {"rounds": 8}


def test_it_chooses_at_real_sites_and_the_next_run_starts_from_its_model(tmp_path):
    header, *rows = files.clinic_rows(1200)
    by_site = {"a": [header, *rows[:600]], "b": [header, *rows[600:]]}
    with Federation(tmp_path, by_site, **READING) as federation:
        given = {**QUICK, "learning_rate": 0.1, "rounds": 2, "adapt": False}
        summary = pipelines.train(federation.kit, tmp_path / "run", **given)
        assert all(trial["scores"]["brier"] > 0 for trial in summary["choice"]["trials"])
        assert (summary["sites"]["names"], summary["plan"]["experts"]) == (["a", "b"], 1)
        assert "too few to tell kinds" in summary["choice"]["notes"][-1]
        start = {"init": tmp_path / "run", "method": "fedavg", "rounds": 0}
        later = pipelines.train(federation.kit, tmp_path / "later", **start)
    assert later["accuracy"] == summary["accuracy"]
