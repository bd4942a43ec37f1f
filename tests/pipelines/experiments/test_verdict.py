import json
from types import SimpleNamespace

import numpy as np
import pytest

from pipelines.cli.main import main
from pipelines.experiments import compare, verdict
from pipelines.experiments.results import Results
from support.partitioning import partition, write_columns


@pytest.fixture
def results(tmp_path, monkeypatch):
    """Makes results from each variant's accuracy on validation rows and on test rows."""
    (tmp_path / "start.npz").write_text("x")
    manifest = {"predictor": {"clients": {"-a b": 0}}}
    run = SimpleNamespace(path=tmp_path, start_file=tmp_path / "start.npz", manifest=manifest)
    monkeypatch.setattr(verdict, "Run", lambda path: run)
    random = np.random.default_rng(0)

    def clients(mean):
        noise = random.normal(0, 0.02, 6)
        return {
            "clients": {
                n: {"accuracy": mean + shift} for n, shift in enumerate(noise - noise.mean())
            }
        }

    def summary(name, validation, test):
        method = name.partition("+")[0]
        tested = ["own_test"] + ["unseen_clients"] * (method != "standalone")
        return {
            **{"method": method, "adapt": "adapt" in name, "run": name, "local_steps": 1},
            **{"bytes_down": len(name), "bytes_up": 0, "validation": clients(validation)},
            "protocols": {protocol: clients(test) for protocol in tested},
        }

    return lambda scores: Results(
        {name: [[summary(name, *pair)] for _ in range(3)] for name, pair in scores.items()},
        "accuracy",
    )


def test_the_choice_follows_validation_data_and_prefers_the_simplest_of_equals(results, tmp_path):
    def chosen(use="new_clients", **scores):
        return verdict.verdict(results(scores), use, tmp_path)

    assert chosen(fedavg=(0.7, 0.9), scaffold=(0.8, 0.5), centralized=(0.9, 0.9))[0] == "scaffold"
    name, why = chosen(fedavg=(0.799, 0.5), scaffold=(0.8, 0.9), standalone=(0.9, 0.9))
    assert name == "fedavg" and "scaffold leads it in accuracy by 0.1 points" in why["reason"]
    assert (why["protocol"], why["federated_or_alone"]["better"]) == ("unseen_clients", "alone")

    name, why = chosen("trained_clients", fedavg=(0.8, 0.8), standalone=(0.799, 0.8))
    assert name == "standalone" and why["export"].endswith(" '--client=-a b'")
    assert why["federated_or_alone"]["better"] is None
    assert chosen(standalone=(0.5, 0.5))[1]["use"] == "trained_clients"


def test_only_candidates_far_behind_are_dropped_and_never_the_yardsticks(results):
    scores = {"fedavg": 0.8, "ddome": 0.78, "fedavg+adapt": 0.6, compare.LINEAR: 0.5}
    scores |= {"standalone": 0.5, "standalone+model=linear": 0.4}
    found = compare.hopeless(results({name: (score, 0.9) for name, score in scores.items()}))
    assert found.keys() == {"fedavg+adapt", "standalone+model=linear"}


@pytest.mark.parametrize(("best", "chosen"), [(0.5, "fedavg"), (0.99, "scaffold")])
def test_a_doubtful_gap_is_given_up_only_if_it_is_small(best, chosen, results, tmp_path):
    found = results({"scaffold": (best, 0.5), "fedavg": (best, 0.5)})
    error = found.difference("scaffold", "fedavg", "validation")["error"]
    for run in found.runs("fedavg"):
        for client in run["validation"]["clients"].values():
            client["accuracy"] -= 1.5 * error
    assert verdict.verdict(found, "new_clients", tmp_path)[0] == chosen


def with_rows(found, name, clients):
    """Gives each client `(rows, accuracy)` in every score. A constant guess gets 0.9."""
    rows = {
        id: {"examples": size, "accuracy": score, "trivial": {"accuracy": 0.9}}
        for id, (size, score) in enumerate(clients)
    }
    for run in found.runs(name):
        run["validation"] = run["protocols"]["own_test"] = {"clients": rows}


def test_tiny_clients_do_not_swing_the_choice_or_the_lead_over_a_constant(results, tmp_path):
    found = results({"fedavg": (0, 0), "scaffold": (0, 0)})
    found.overlaps = {"own_test": 0.25, "validation": 0.1}
    with_rows(found, "fedavg", [(900, 0.89), (900, 0.88), (1, 1.0), (2, 1.0)])
    with_rows(found, "scaffold", [(900, 0.99), (900, 0.98), (1, 0.0), (2, 0.5)])
    assert found.ranked("own_test")[0] == "fedavg"
    name, why = verdict.verdict(found, "trained_clients", tmp_path)
    assert name == "scaffold" and why["constant"]["beaten_by"] == ["scaffold"]
    assert why["score"]["mean"] == pytest.approx((50 * 0.99 + 50 * 0.98 + 1) / 103)


def test_a_comparison_says_when_nothing_beats_a_constant_guess(tmp_path, random, capsys):
    table = {
        "site": random.choice([*"abc"], 400, p=[0.7, 0.28, 0.02]),
        "x": random.normal(size=400),
    }
    file = write_columns(
        tmp_path / "in.csv", table | {"y": (random.uniform(size=400) < 0.08).astype(int)}
    )
    data, out = partition(file, client_column="site", server_share=0).path, tmp_path / "out"
    flags = "--methods fedavg+model=linear --seeds 2 --rounds 10 --vary training"
    assert main(["compare", str(data), "--out", str(out), *flags.split()]) == 0
    printed = capsys.readouterr()
    trivial = json.loads(next(out.glob("runs/*/summary.json")).read_text())["trivial"]["accuracy"]
    for text in (printed.out, (out / "comparison.md").read_text()):
        assert "Nothing beats a constant guess" in text and "not worth shipping" in text
        assert f"mean over clients. A constant guess gets {trivial:.1%}" in text
    assert printed.err.splitlines() == [
        f"[{n + 1} of 2] fedavg+model=linear, seed {n}" for n in (0, 1)
    ]
