import json
import sys

import numpy as np
import pytest

import pipelines
from pipelines.options.commands import SitePolicy
from pipelines.sites.coordinator import may_pass
from pipelines.sites.policy import only_names, require_allowed
from support.sites import Federation
from tff_algos.runtime.backends.sites import wire
from tff_algos.runtime.backends.sites.gate import Refusal

HIDING = {"require_secure_sum": True}
OWN_CODE = """
import keras

def model(input_shape, classes):
    return keras.Sequential([keras.Input(input_shape), keras.layers.Dense(classes)])

def loss(targets, logits):
    return keras.losses.sparse_categorical_crossentropy(targets, logits, from_logits=True)
"""


@pytest.mark.parametrize(
    "policy, refused, allowed",
    [
        ({"methods": "lss,ddome"}, {}, {"method": "lss"}),
        (HIDING, {"method": "takfl"}, {"method": "ddome"}),
        (HIDING, {"aggregation": "median"}, {"update_clip": 1}),
        (HIDING, {"compress_bits": 8}, {}),
        (HIDING, {"log_clients": True}, {}),
        (HIDING, {"clients_per_round": 1}, {"clients_per_round": 2}),
        ({}, {"stragglers": 0.5}, {"client_dropout": 0.5}),
        ({}, {"method": "centralized"}, {}),
        ({}, {"method": "takfl", "secure_sum": True}, {"method": "takfl"}),
    ],
)
def test_an_operator_limits_what_runs(policy, refused, allowed):
    require_allowed({"method": "fedavg", **allowed}, SitePolicy(**policy), sites=2)
    with pytest.raises(Refusal):
        require_allowed({"method": "fedavg", **refused}, SitePolicy(**policy), sites=2)


def test_a_site_that_refuses_a_run_has_sent_only_its_reason(two_sites, tmp_path):
    with Federation(tmp_path, two_sites, label="outcome") as federation:
        federation.start("b", **HIDING)
        with pytest.raises(pipelines.InputError, match=r"b can't take part.*--min_sites 1"):
            pipelines.train(federation.kit, tmp_path / "run", method="fedavg", log_clients=True)
    (sent,) = (wire.decode(answer) for site, answer in federation.answers if site == "b")
    assert "--log_clients shows" in sent.pop("refused") and not sent


def test_a_site_that_hides_its_terms_refuses_once_no_other_site_fits(two_sites, tmp_path):
    two_sites["b"][0] = ["other", *two_sites["b"][0][1:]]
    del two_sites["b"][40:]
    with Federation(tmp_path, two_sites, label="outcome") as federation:
        federation.start("a", **HIDING)
        with pytest.raises(pipelines.InputError, match="no other site takes part"):
            pipelines.train(federation.kit, tmp_path / "run", method="fedavg")
    assert not any(b"parties" in answer for _, answer in federation.answers)


@pytest.mark.parametrize("number", [3, 0.5, np.ones(2)])
def test_a_number_leaves_only_through_the_gate(number):
    only_names({"outputs": ["ill"], "parties": [{"shares": {"main": 9}}]})
    with pytest.raises(TypeError, match="only through its gate"):
        only_names({"categories": {"ward": [number]}})


@pytest.mark.parametrize("option", ["model", "loss"])
def test_a_site_imports_no_code_that_its_operator_has_not_named(
    option, two_sites, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "site_code.py").write_text(OWN_CODE)
    name = f"site_code:{option}"
    with Federation(tmp_path, {"a": two_sites["a"]}, label="outcome") as federation:
        federation.on_request = lambda *_: sys.modules.pop("site_code", None)
        with pytest.raises(pipelines.InputError, match=f"--trust {name}"):
            pipelines.train(federation.kit, tmp_path / "run", method="fedavg", **{option: name})
        assert "site_code" not in sys.modules
        ((_, plan),) = federation.requests
        federation.start("a", trust=name)
        assert wire.decode(federation.ask("a", plan, 0, None)) == {"answer": None}


def test_only_train_and_a_valid_site_may_talk_and_only_under_their_own_names():
    train, valid = "fedweave-train", ["a", "b"]
    assert may_pass(train, train, "a", valid) and may_pass("a", "a", train, valid)
    for ends in (("a", "a", "b"), ("a", train, "b"), ("a", "b", train), ("c", "c", train)):
        assert not may_pass(*ends, valid)


def test_a_job_holds_only_options_and_names_no_file(tmp_path, refused):
    job = pipelines.job(tmp_path / "first", "a,b", method="lss", rounds=3)
    assert {path.suffix for path in job.rglob("*") if path.is_file()} == {".json"}
    (workflow,) = json.loads((job / "app/config/config_fed_server.json").read_text())["workflows"]
    options = {"method": "lss", "rounds": 3}
    assert workflow["args"] == {"run": "first", "sites": ["a", "b"], "options": options}
    assert "can't name a file" in refused("job --out j --sites a --method lss --init x.keras")
    assert "each once" in refused("job --out j --sites a,a --method lss")


def test_wrong_kits_and_names_are_refused(tmp_path, refused):
    pipelines.provision(tmp_path / "kits", sites="a")
    assert "such as kits/coordinator" in refused("train kits --out run --method fedavg")
    assert "the kit of the site a" in refused("coordinator kits/sites/a")
    assert "Unknown site" in refused("revoke kits/coordinator b")
    assert "is taken" in refused("provision --out new --sites a,A")
