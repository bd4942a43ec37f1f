"""Runs outlast sites that restart, change or go missing."""

import functools

import numpy as np
import pyarrow.parquet as pq
import pytest

import pipelines
from pipelines.federated import open_federation
from pipelines.loading.trained_model import trained_model
from pipelines.runs.run import Run
from pipelines.sites.paths import run_at
from pipelines.training.stage import trained
from support import files
from support.sites import READING, SMALL, Federation
from tff_algos.runtime.backends.sites import wire
from tfx_artifacts.store import arrays


def test_a_run_resumes_after_a_sites_libraries_change_but_not_after_its_rows_do(
    two_sites, tmp_path, monkeypatch
):
    rows, run = two_sites["a"], tmp_path / "run"
    options = {"method": "fedavg", "model": "linear", "pretrain_steps": 0}
    with Federation(tmp_path, {"a": rows}, label="outcome") as federation:
        pipelines.train(federation.kit, run, rounds=0, **options)
        (part,) = (tmp_path / "a").rglob("*.parquet")
        before = part.read_bytes()

        other_bytes = functools.partial(pq.ParquetWriter, compression="gzip")
        monkeypatch.setattr(pq, "ParquetWriter", other_bytes)
        for _ in range(2):
            federation.start("a")
        assert part.read_bytes() != before
        assert pipelines.train(federation.kit, run, resume=True, rounds=1)["rounds"] == 1

        federation.stop("a")
        files.write_csv(tmp_path / "a.csv", [rows[0], ["77", *rows[1][1:]], *rows[2:]])
        federation.start("a")
        with pytest.raises(pipelines.InputError, match="has changed since the run began"):
            pipelines.train(federation.kit, run, resume=True, rounds=2)


def test_a_site_keeps_its_personal_model_through_a_restart_and_exports_it(two_sites, tmp_path):
    options = SMALL | {"method": "pfedmoe", "architectures": "mlp-4", "rounds": 3}
    trained_rounds = []
    with Federation(tmp_path, {"a": two_sites["a"]}, label="outcome") as federation:
        undisturbed = pipelines.train(federation.kit, tmp_path / "undisturbed", **options)

        def restart_and_lose_an_answer(site, answer):
            body = wire.decode(answer).get("answer")
            if isinstance(body, dict) and body.get("kept"):
                trained_rounds.append(answer)
                if len(trained_rounds) == 2:
                    return federation.start(site)
            return answer

        federation.tamper = restart_and_lose_an_answer
        real = pipelines.train(federation.kit, tmp_path / "run", **options)
    assert "restarted" in (tmp_path / "a" / "messages.csv").read_text()
    assert real["weights_sha256"] == undisturbed["weights_sha256"]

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
        sites = open_federation(federation.kit, options)
        with trained(sites, tmp_path / "run", False, options) as (run, _):
            assert run.ledger().statement()["releases"] == 1
    ends = (run.checkpoint(0), run.last_checkpoint())
    before, after = (arrays.load_named(end.state_file)["model/trainable/0"] for end in ends)
    assert np.std(after - before) == pytest.approx(50 * 0.1 / 2, rel=0.12)  # as for both sites


def _stop_at_the_first_pass(federation, gone, site, content):
    if site == gone and b"\xa4kind\xa4pass" in content:
        federation.stop(site)


def test_clients_inside_a_site_keep_their_models_and_their_ids_there(tmp_path):
    header, *rows = files.clinic_rows(150)
    ids = ["ward-north", "ward-south", "ward-of-one"]
    for number, row in enumerate(rows):
        row[0] = ids[number % 2 if number else 2]  # the last has no test or validation rows
    run, state = tmp_path / "run", tmp_path / "a"
    options = SMALL | {"method": "pfedmoe", "architectures": "mlp-4"}
    with Federation(tmp_path, {"a": [header, *rows]}, **READING) as federation:
        pipelines.train(federation.kit, run, **options)
        federation.start("a")
        pipelines.train(federation.kit, run, resume=True, rounds=5)
    sent = [content for _, content in federation.requests + federation.answers]
    stored = [file.read_bytes() for file in tmp_path.glob("[rc]*/**/*") if file.is_file()]
    assert not any(id.encode() in content for id in ids for content in sent + stored)

    receipts = {entry.sha256 for _, entry in Run(run).listed_states()}
    assert {bundle.name for bundle in state.glob("runs/*/bundles/*")} == receipts
    assert len([*state.glob("runs/*/clients/*/*")]) <= len(ids) * len(receipts) < len(ids) * 5

    models = [trained_model(run_at(state), client=id).parameters.model for id in ids]
    assert len({*map(arrays.sha256, models)}) == len(ids)
    model = pipelines.export(state, tmp_path / "model", client=ids[1])
    assert [*pipelines.bless(model, state)["score_by_client"]] == [ids[1]]


def test_rows_that_are_deleted_at_a_running_site_are_not_trained_on(two_sites, tmp_path):
    header, *rows = two_sites["a"]
    options = {"method": "fedavg", "model": "linear", "pretrain_steps": 0, "rounds": 1}

    def weights(federation, name):
        return pipelines.train(federation.kit, tmp_path / name, **options)["weights_sha256"]

    with Federation(tmp_path, {"a": [header, *rows]}, label="outcome") as federation:
        before = weights(federation, "before")
        files.write_csv(tmp_path / "a.csv", [header, *rows[60:]])
        after = weights(federation, "after")
        (tmp_path / "a.csv").unlink()
        with pytest.raises(pipelines.InputError, match="can no longer be read"):
            weights(federation, "without")
    with Federation(tmp_path / "new", {"a": [header, *rows[60:]]}, label="outcome") as federation:
        assert weights(federation, "never_had_them") == after != before
