"""A federation of real processes, over FLARE on loopback."""

import contextlib
import csv

import pytest
from nvflare.fuel.f3.comm_config import CommConfigurator

import pipelines
from pipelines.orchestration.demo import free_port, running
from pipelines.sites.real_sites import RealSites
from support import files, processes
from support.sites import Federation

OPTIONS = {"method": "fedavg", "model": "linear", "rounds": 6, "checkpoint_every": 3}


def test_two_sites_train_through_a_killed_coordinator_and_bless(two_sites, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(processes.ROOT))
    port, run = free_port(), tmp_path / "run"
    kits = pipelines.provision(tmp_path / "kits", sites="a,b", port=port)
    kit, committed = kits / "coordinator", RealSites.committed
    with contextlib.ExitStack() as stack:

        def start(name, *words):
            return stack.enter_context(running(tmp_path / f"{name}.log", *words))

        started = {"coordinator": start("coordinator", "coordinator", kit)}
        for site, rows in two_sites.items():
            arguments = files.write_csv(tmp_path / f"{site}.csv", rows), "--state", tmp_path / site
            started[site] = start(
                site, "site", kits / "sites" / site, *arguments, "--label", "outcome"
            )

        def restart_the_coordinator(sites, run):
            committed(sites, run)
            if first := started.pop("coordinator", None):
                first.kill()
                first.wait()
                start("coordinator", "coordinator", kit)

        monkeypatch.setattr(RealSites, "committed", restart_the_coordinator)
        real = pipelines.train(kit, run, **OPTIONS)
        with (tmp_path / "a" / "messages.csv").open() as file:
            sent = [row for row in csv.DictReader(file) if row["subject"] == "round"]
        verdict = pipelines.bless(pipelines.export(run, tmp_path / "model"), kit)

        with monkeypatch.context() as limited, pytest.raises(pipelines.InputError) as too_large:
            limited.setattr(CommConfigurator, "get_streaming_max_blob_size", lambda _: 2**21)
            pipelines.train(kit, tmp_path / "large", **OPTIONS | {"model": "mlp-600-600"})

        strangers = pipelines.provision(tmp_path / "strangers", sites="a", port=port)
        with pytest.raises(pipelines.InputError, match="not of one federation"):
            pipelines.site(
                strangers / "sites" / "a",
                tmp_path / "a.csv",
                tmp_path / "stranger",
                label="outcome",
            )
        pipelines.revoke(kit, "b")
        assert started["b"].wait(120) == 2
        with pytest.raises(pipelines.InputError, match="b can't take part: it is revoked"):
            pipelines.evaluate(run)

    with Federation(tmp_path / "one_process", two_sites, label="outcome") as federation:
        undisturbed = pipelines.train(federation.kit, tmp_path / "undisturbed", **OPTIONS)
    for key in ("weights_sha256", "accuracy_by_client", "validation"):
        assert real[key] == undisturbed[key]
    assert verdict["score_by_client"] == real["validation"]["accuracy_by_client"]
    assert len(sent) == OPTIONS["rounds"]
    assert "over FLARE's limit" in str(too_large.value)
    assert pipelines.report(run).exists()
