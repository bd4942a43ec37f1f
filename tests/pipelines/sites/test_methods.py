"""Runs at three sites give the simulation's weights and scores, and hide what they should."""

import collections
import contextlib
import importlib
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
from keras_models.base.errors import InputError
from pipelines.federated import open_federation
from pipelines.training.stage import trained
from support import files, models
from support.plain_updates import plain_updates
from support.sites import READING, SMALL, Federation
from support.twins import twin_of
from tff_algos.runtime.backends.sites import wire
from tfx_artifacts.store import arrays

OF_EACH_KERAS = "support.own_models:Subclassed,support.own_models:legacy"
BY_TIME = READING | {"time_column": "when"}
SITES = {"a": files.CLINICS[:1], "b": files.CLINICS[2:3], "c": files.CLINICS[4:5]}
WITH_CLIENTS = {"a": files.CLINICS[:2], "b": files.CLINICS[2:3], "c": files.CLINICS[3:5]}
# Clients inside a site have other seeds than in a simulation, which a single batch does not need.
UNSHUFFLED = {"batch_size": 500, "local_epochs": 2, "clients_per_round": 5}


@contextlib.contextmanager
def federations(folder, clinics_by_site):
    """Yields sites, and a simulation of the rows that they train on."""
    header, *rows = files.clinic_rows(1500)
    tables = {  # a split by time gives each clinic as many rows
        site: [[*header, "when"], *([*row, n] for n, row in enumerate(rows) if row[0] in ids)]
        for site, ids in clinics_by_site.items()
    }
    server = files.write_csv(folder / "server.csv", [row[1:] for row in files.clinic_rows(60, 1)])
    with (
        Federation(folder, tables, trust=OF_EACH_KERAS, **BY_TIME) as network,
        plain_updates(),
    ):
        real = open_federation(network.kit, {"method": "fedavg", "server_data": server})
        yield types.SimpleNamespace(
            network=network, server_data=server, real=real, simulated=twin_of(real, network)
        )


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with federations(tmp_path_factory.mktemp("three_sites"), SITES) as both:
        yield both


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    with federations(tmp_path_factory.mktemp("five_clients"), WITH_CLIENTS) as both:
        yield both


def last_checkpoint(federation, out, options):
    with trained(federation, out, False, SMALL | options) as (run, _):
        return run.last_checkpoint()


def compare(both, folder, options, *figures, in_simulation=None):
    """Trains at the sites and in their simulation, and compares the weights and some figures."""
    real = last_checkpoint(both.real, folder / "real", options)
    simulated = last_checkpoint(both.simulated, folder / "twin", options | (in_simulation or {}))
    assert real.history[-1]["examples"]
    states = [arrays.load_named(checkpoint.state_file) for checkpoint in (real, simulated)]
    numbers = [{k: a for k, a in state.items() if a.dtype.kind not in "SU"} for state in states]
    models.assert_close(*numbers)
    for name in ("examples", "loss", *figures):
        ours, theirs = ([row[name] for row in run.history[1:]] for run in (real, simulated))
        assert ours == pytest.approx(theirs, rel=1e-4), name
    return real


@pytest.mark.parametrize(
    "options",
    [
        {"method": "ddome", "anchors": "a,b", "update_clip": 0.01, "anchor_rounds": 1},
        {
            **{"method": "ddome", "expert_models": "mlp-4,mlp-2", "anchors": "a,b"},
            **{"cached_experts": 1, "anchor_rounds": 1},
        },
        {"method": "takfl", "prototypes": OF_EACH_KERAS, "distill_epochs": 1, "lambdas": "1,1"},
        {"method": "lss", "update_clip": 0.01, "log_clients": True},
        {"method": "pfedmoe", "architectures": "mlp-4"},
    ],
    ids=lambda options: options["method"],
)
def test_sites_of_one_client_have_the_simulations_weights_and_scores(options, shared, tmp_path):
    even = {"batch_size": 30}  # sites make their batches equally large, and each has 90 rows
    real = compare(shared, tmp_path, options | even | {"validate_every": 1}, "validation_log_loss")
    assert len({row["validation_log_loss"] for row in real.history}) == 3


@pytest.mark.parametrize(
    ("options", "figures", "in_simulation"),
    [
        ({"method": "ddome", "experts": 2, "anchor_share": 0}, ["load_0", "load_1"], {}),
        (
            {"method": "ddome", "expert_models": "mlp-4,mlp-2", "experts": 4, "groups": 2}
            | {"anchor_share": 0},
            ["group_load_0", "group_load_1"],
            {},
        ),
        ({"method": "fedproto", "architectures": "mlp-4"}, [], {}),
        ({"method": "fedmix", "experts": 2}, [], {"served_gates": 1}),
        ({"method": "ensemble"}, [], {}),
    ],
    ids=["ddome", "groups", "fedproto", "fedmix", "ensemble"],
)
def test_clients_inside_sites_train_as_in_a_simulation(
    options, figures, in_simulation, nested, tmp_path
):
    compare(nested, tmp_path, options | UNSHUFFLED, *figures, in_simulation=in_simulation)


def test_a_cache_is_refused_where_it_would_show_a_client(nested, tmp_path):
    with pytest.raises(InputError, match="single clients inside a site"):
        last_checkpoint(nested.real, tmp_path, {"method": "ddome", "cached_experts": 1})


def test_a_site_is_sent_only_the_experts_that_it_chooses(shared, tmp_path):
    options = {"method": "ddome", "model": "mlp-200", "rounds": 1, "experts": 32, "top_k": 1}
    options |= {"anchors": "dataset", "anchor_share": 0}
    history = last_checkpoint(shared.real, tmp_path / "real", options).history
    expert_bytes = 4 * (8 * 200 + 201 * 2)
    for row in history:
        assert row["bytes_down"] < len(SITES) * 32 * expert_bytes
    assert history[1]["bytes_up"] < len(SITES) * 32 * expert_bytes


@pytest.mark.parametrize("secure_sum", [False, True])
def test_no_site_sends_an_unmasked_update(secure_sum, nested, tmp_path):
    options = {"method": "fedavg", "model": "mlp-64", "secure_sum": secure_sum}
    first = len(nested.network.answers)
    last_checkpoint(nested.real, tmp_path / "run", options)
    sent = [
        (site, leaf)
        for site, answer in nested.network.answers[first:]
        for leaf in tree.flatten(wire.decode(answer))
        if isinstance(leaf, np.ndarray) and leaf.size >= 64
    ]
    updates = collections.Counter(site for site, array in sent if array.size >= 7 * 64)
    assert all(updates[site] >= SMALL["rounds"] for site in SITES)
    for _, array in sent:  # without a mask, the high bits of all its numbers would be alike
        assert array.dtype == np.uint64
        bits = np.unpackbits(array.view(np.uint8)).reshape(-1, 64)
        assert np.all(np.abs(bits.mean(axis=0) - 0.5) < 3 / np.sqrt(array.size))  # 6 σ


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
            context = FlareParty(name, tmp_path, paths | BY_TIME, handlers).new_context()
            site = component(executor["executor"])
            site.handle_event(EventType.START_RUN, context)
            stack.callback(site.handle_event, EventType.END_RUN, context)
        for rounds in (1, 2):
            workflow["args"]["options"]["rounds"] = rounds
            component(workflow).control_flow(Signal(), server.new_context())

    real = json.loads((tmp_path / "out" / "runs" / "first" / "summary.json").read_text())
    direct = pipelines.train(shared.real.dataset.path, tmp_path / "direct", **options)
    assert (real["sites"]["names"], real["sites"]["missing"]) == ([*SITES], [])
    for key in ("rounds", "weights_sha256", "accuracy_by_client"):
        assert real[key] == direct[key]
    sent = files.read_csv(tmp_path / "c" / "s" / "messages.csv")
    assert [row["kind"] for row in sent].count("describe") == 1  # the second job resumed
    assert "c holds" in (tmp_path / "c" / "fedweave.log").read_text()
