from types import SimpleNamespace

import numpy as np
import pytest

from pipelines.experiments import compare, verdict
from pipelines.experiments.results import Results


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
