"""Runs at three sites give the simulation's weights and scores, and hide what they should."""

import collections
import contextlib
import importlib
import itertools
import json
import logging
import time
import types

import numpy as np
import pytest
import tree
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_context import FLContextManager
from nvflare.apis.signal import Signal

import pipelines
from pipelines.federated import open_federation
from pipelines.training.stage import trained
from support import files
from support.sites import READING, SMALL, Federation, simulated_twin
from tff_algos.runtime.backends.sites import wire
from tfx_artifacts.store import arrays

OF_EACH_KERAS = "support.own_models:Subclassed,support.own_models:legacy"
SITES = {"a": files.CLINICS[:2], "b": files.CLINICS[2:3], "c": files.CLINICS[3:5]}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Three sites with five clients in all, and a simulation of the same rows."""
    folder = tmp_path_factory.mktemp("three_sites")
    header, *rows = files.clinic_rows(900)
    by_site = {site: [row for row in rows if row[0] in ids] for site, ids in SITES.items()}
    pooled = files.write_csv(folder / "all.csv", [header, *itertools.chain(*by_site.values())])
    server = files.write_csv(folder / "server.csv", [row[1:] for row in files.clinic_rows(60, 1)])
    tables = {site: [header, *rows] for site, rows in by_site.items()}
    with Federation(folder, tables, trust=OF_EACH_KERAS, **READING) as network:
        real = open_federation(network.kit, {"server_data": server})
        twin = simulated_twin(real.dataset, pooled, folder / "twin", **READING)
        yield types.SimpleNamespace(
            network=network, server_data=server, real=real, simulated=open_federation(twin)
        )


def last_checkpoint(federation, out, options):
    with trained(federation, out, False, SMALL | options) as (run, _):
        return run.last_checkpoint()


def outcome(checkpoint):
    """Returns the server's state, each client's state, and every validation score."""
    scores = [
        {name: value for name, value in row.items() if name.startswith("validation_")}
        for row in checkpoint.history
    ]
    states = {number: entry.sha256 for number, entry in checkpoint.client_states.entries.items()}
    return arrays.sha256(arrays.load_named(checkpoint.state_file)), states, scores


@pytest.mark.parametrize(
    "options",
    [
        {"method": "ddome", "experts": 2, "anchors": "auto", "update_clip": 0.01},
        {"method": "ddome", "expert_models": "mlp-4,mlp-2", "groups": 2, "cached_experts": 1},
        {"method": "takfl", "prototypes": "mlp-4", "distill_epochs": 1, "update_clip": 0.01},
        {"method": "takfl", "prototypes": OF_EACH_KERAS, "distill_epochs": 1, "lambdas": "1,1"},
        {"method": "lss", "update_clip": 0.01, "log_clients": True},
        {"method": "pfedmoe", "architectures": "mlp-4"},
    ],
    ids=lambda options: options["method"],
)
def test_a_method_has_the_weights_and_scores_of_the_simulation(options, shared, tmp_path):
    options = options | {"validate_every": 1, "clients_per_round": 4}
    real = last_checkpoint(shared.real, tmp_path / "real", options)
    simulated = last_checkpoint(shared.simulated, tmp_path / "simulated", options)
    assert real.history[-1]["examples"]
    assert len({row["validation_log_loss"] for row in real.history}) == 3
    assert outcome(real) == outcome(simulated)


def test_validation_sends_a_site_only_the_experts_that_its_clients_choose(shared, tmp_path):
    options = {"method": "ddome", "model": "mlp-200", "rounds": 0, "experts": 32, "top_k": 1}
    options |= {"anchors": "dataset", "anchor_share": 0}
    (real,) = last_checkpoint(shared.real, tmp_path / "real", options).history
    (simulated,) = last_checkpoint(shared.simulated, tmp_path / "simulated", options).history
    assert real["validation_log_loss"] == simulated["validation_log_loss"]
    expert_bytes = 4 * (8 * 200 + 201 * 2)
    assert real["bytes_down"] < len(SITES) * 32 * expert_bytes


def test_a_secure_sum_run_equals_its_simulation_and_no_site_sends_an_unmasked_update(
    shared, tmp_path
):
    options = SMALL | {"method": "fedavg", "model": "mlp-64", "clients_per_round": 5}
    weights = 8 * 64 + 65 * 2

    def train_at_sites(name, **more):
        """Returns the summary, and each large array that a site sent."""
        first = len(shared.network.answers)
        summary = pipelines.train(shared.real.dataset.path, tmp_path / name, **options | more)
        return summary, [
            (site, leaf)
            for site, answer in shared.network.answers[first:]
            for leaf in tree.flatten(wire.decode(answer))
            if isinstance(leaf, np.ndarray) and leaf.size >= 64
        ]

    _, plain = train_at_sites("plain", rounds=1)
    assert sum(array.shape == (7, 64) for _, array in plain) == 5  # so an update would show

    real, sent = train_at_sites("real", secure_sum=True)
    updates = collections.Counter(site for site, array in sent if array.size >= weights)
    assert all(updates[site] >= SMALL["rounds"] for site in SITES)
    for _, array in sent:  # without a mask, the high bits of all its numbers would be zero
        assert array.dtype == np.uint64
        bits = np.unpackbits(array.view(np.uint8)).reshape(-1, 64)
        assert np.all(np.abs(bits.mean(axis=0) - 0.5) < 3 / np.sqrt(array.size))  # 6 σ

    twin = shared.simulated.dataset.path
    simulated = pipelines.train(twin, tmp_path / "simulated", secure_sum=True, **options)
    for key in ("weights_sha256", "accuracy_by_client"):
        assert real[key] == simulated[key]
    scores, expected = (tree.flatten(summary["validation"]) for summary in (real, simulated))
    assert scores == pytest.approx(expected)  # only sites round the sums of evaluation


def test_a_round_waits_for_its_only_site_even_if_others_are_present(shared, tmp_path, monkeypatch):
    monkeypatch.setattr(shared.network, "on_request", lambda *_: time.sleep(0.3))
    options = {"method": "fedavg", "clients_per_round": 1, "min_sites": 1, "round_timeout": 0.01}
    history = last_checkpoint(shared.real, tmp_path / "run", options).history
    assert [row["clients"] for row in history[1:]] == [1, 1]


class FlareParty:
    """Stands in for FLARE's engine at one party. It hands auxiliary requests straight over."""

    def __init__(self, name, folder, settings, handlers):
        self._name, self._local, self._handlers = name, folder / name / "local", handlers
        self._local.mkdir(parents=True)
        lines = (f'{key} = "{value}"\n' for key, value in settings.items())
        (self._local / "fedweave.toml").write_text("".join(lines))
        self.new_context = FLContextManager(self, name).new_context

    def get_workspace(self):
        return types.SimpleNamespace(get_site_config_dir=lambda: str(self._local))

    def register_aux_message_handler(self, topic, handler):
        self._handlers[self._name, topic] = handler

    def send_aux_request(self, targets, topic, request, timeout, fl_ctx, optional):
        return {site: self._handlers[site, topic](topic, request, fl_ctx) for site in targets}

    def fire_event(self, event_type, fl_ctx):
        raise AssertionError(fl_ctx.get_prop("__event_data__"))


def component(config):
    """Builds a component from a job's JSON, as FLARE does."""
    module, _, name = config["path"].rpartition(".")
    return getattr(importlib.import_module(module), name)(**config.get("args", {}))


@pytest.fixture
def own_log_handlers(monkeypatch):
    """Puts the logger back afterwards, since a job's site sends it to a file."""
    logger = logging.getLogger("fedweave")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))


def test_a_flare_job_trains_at_three_sites_and_resumes_when_submitted_again(
    shared, tmp_path, own_log_handlers
):
    options, handlers = SMALL | {"method": "fedavg"}, {}
    job = pipelines.job(tmp_path / "first", [*SITES], **options) / "app" / "config"
    (executor,) = json.loads((job / "config_fed_client.json").read_text())["executors"]
    (workflow,) = json.loads((job / "config_fed_server.json").read_text())["workflows"]
    settings = {"folder": tmp_path / "out", "server_data": shared.server_data}
    server = FlareParty("server", tmp_path, settings, handlers)
    with contextlib.ExitStack() as stack:
        for name in SITES:
            paths = {"input": shared.network.folder / f"{name}.csv", "state": tmp_path / name / "s"}
            context = FlareParty(name, tmp_path, paths | READING, handlers).new_context()
            site = component(executor["executor"])
            site.handle_event(EventType.START_RUN, context)
            stack.callback(site.handle_event, EventType.END_RUN, context)
        for rounds in (1, 2):
            workflow["args"]["options"]["rounds"] = rounds
            component(workflow).control_flow(Signal(), server.new_context())

    real = json.loads((tmp_path / "out" / "runs" / "first" / "summary.json").read_text())
    simulated = pipelines.train(shared.simulated.dataset.path, tmp_path / "simulated", **options)
    assert real["sites"] == {"names": [*SITES], "missing": [], "rejected_answers": 0}
    for key in ("rounds", "weights_sha256", "accuracy_by_client"):
        assert real[key] == simulated[key]
    sent = files.read_csv(tmp_path / "c" / "s" / "messages.csv")
    assert [row["kind"] for row in sent].count("describe") == 1  # the second job resumed
    assert "c holds" in (tmp_path / "c" / "fedweave.log").read_text()
