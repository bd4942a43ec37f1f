import json
import sys

import pytest

import pipelines
from pipelines.options.commands import SitePolicy
from pipelines.sites.flare import may_pass
from pipelines.sites.open_run import require_allowed
from support.sites import Federation
from tff_algos.runtime.backends.sites import wire
from tff_algos.runtime.backends.sites.worker import Refusal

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
        ({"max_epsilon": 2}, {}, {"epsilon": 2}),
        ({"max_epsilon": 2}, {"epsilon": 3}, {"epsilon": 1}),
        ({"require_secure_sum": True}, {}, {"secure_sum": True}),
        ({}, {"method": "centralized"}, {}),
        ({}, {"method": "takfl", "secure_sum": True}, {"method": "takfl"}),
    ],
)
def test_an_operator_limits_what_runs(policy, refused, allowed):
    require_allowed({"method": "fedavg", **allowed}, SitePolicy(**policy))
    with pytest.raises(Refusal):
        require_allowed({"method": "fedavg", **refused}, SitePolicy(**policy))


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
        _, plan = federation.requests[-1]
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
