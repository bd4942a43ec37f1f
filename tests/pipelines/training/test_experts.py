"""DDOME's extensions from end to end, on digits that each client sees in one of three ways."""

import json

import numpy as np
import pytest
import tensorflow as tf
from sklearn.datasets import load_digits

import pipelines
from keras_models.base.errors import InputError
from pipelines.data.dataset import Dataset
from pipelines.loading.trained_model import trained_model
from pipelines.runs.checkpoint import listed_experts
from pipelines.runs.run import Run
from support import models
from tff_algos.methods.ddome.extensions.options import ExtendedOptions
from tff_algos.options.rounds import AggregationOptions

SMALL = {"method": "ddome", "model": "mlp-24", "pretrain_steps": 100, "gate_width": 8}
BUDGETS = (20_000, 30_000)  # with the rest, mlp-4 needs 9,616 bytes and mlp-50 23,416


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, (x, y) = tmp_path_factory.mktemp("experts"), load_digits(return_X_y=True)
    x, site = (x.reshape(-1, 8, 8, 1) * 15).astype(np.uint8), np.arange(len(y)) % 15
    x[site % 3 == 1], x[site % 3 == 2] = np.rot90(x[site % 3 == 1], 1, (1, 2)), ~x[site % 3 == 2]
    for name, rows in (("two", site % 3 < 2), ("three", site >= 0)):
        np.savez(folder / f"{name}.npz", x=x[rows], y=y[rows], site=site[rows])
        held_out = {"unseen_ids": "0,1,2" if name == "three" else "0,1", "validation_clients": 0}
        pipelines.partition(folder / f"{name}.npz", folder / name, client_column="site", **held_out)
    return folder


def unseen(folder):
    dataset = Dataset(folder / "three")
    found = {dataset.clients[n]["id"]: dataset.read(n) for n in dataset.numbers("unseen")}
    return {name: (rows.inputs["inputs"], rows[1]) for name, rows in found.items()}


def served(run, **options):
    version = pipelines.export(run, run.with_name(f"{run.name}-model"), **options)
    return tf.saved_model.load(str(version))


def test_mixed_cached_experts_keep_budgets_in_evaluation_checkpoints_and_exports(folder):
    options = {"expert_models": "mlp-50,mlp-4", "budgets": BUDGETS, "cached_experts": 1}
    settings = {"rounds": 3, "clients_per_round": 1, "checkpoint_every": 1, "anchor_rounds": 0}
    run = folder / "mixed"
    summary = pipelines.train(folder / "two", run, **SMALL, **options, **settings)
    ids = [client["id"] for client in Dataset(folder / "two").clients]
    for name, rows in summary["protocols"]["own_test"]["rows_by_expert"].items():
        assert np.argmax(rows) % 2 == 1 - ids.index(name) % 2  # the largest model that fits

    stored = Run(run)
    before, last = (set(listed_experts(run / "checkpoints" / f"{n:07}")) for n in (2, 3))
    assert len(last - before) == 1  # one client changed one expert, and only that was written
    model, (x, y) = served(run), unseen(folder)["0"]
    budget = BUDGETS[ids.index("0") % 2]
    route = model.signatures["route_within_budget"](inputs=x, budget=np.int64([budget]))
    found = model.signatures["with_experts"](inputs=x, **route)
    assert np.mean(found["class_id"] == y) == pytest.approx(summary["accuracy_by_client"]["0"])
    with pytest.raises(tf.errors.InvalidArgumentError, match="at least 9616 bytes"):
        model.signatures["route_within_budget"](inputs=x, budget=np.int64([9615]))

    np.savez(folder / "device.npz", x=x)
    slim = served(run, slim=folder / "device.npz", budget=budget).signatures["serving_default"]
    models.assert_close(slim(inputs=x)["probabilities"], found["probabilities"])
    (run / "experts" / f"{(last - before).pop()}.npz").write_bytes(b"damaged")
    assert stored.last_checkpoint().round == 2
    again = pipelines.train(folder / "two", run, resume=True)
    assert again["weights_sha256"] == summary["weights_sha256"]


@pytest.fixture(scope="module")
def first(folder):
    pipelines.train(folder / "two", folder / "first", **SMALL, experts=2, anchors="auto", rounds=5)
    return folder / "first"


def test_a_new_expert_serves_the_unfamiliar_clients_and_leaves_the_others_bit_for_bit(
    folder, first, caplog
):
    grown, clients = folder / "grown", unseen(folder)
    before = json.loads((first / "summary.json").read_text())
    model = served(first)
    answers = [model.signatures["is_familiar"](inputs=x)["familiar"] for x, _ in clients.values()]
    assert [bool(familiar[0]) for familiar in answers] == [name != "2" for name in clients]
    rows = folder / "three.npz"
    pipelines.predict(folder / "first-model", rows, folder / "out.csv", client_column="site")
    assert "no expert may suit: 2, 5, 8, 11, 14." in caplog.text

    settings = {"method": "ddome", "init": first, "rounds": 20, "learning_rate": 0.3}
    with pytest.raises(InputError, match="decides --gate_width"):
        pipelines.train(folder / "three", grown, **settings, gate_width=4)
    with pytest.raises(InputError, match="each client's mean embedding"):
        pipelines.train(folder / "three", grown, **settings, secure_sum=True)
    after = pipelines.train(folder / "three", grown, **settings, new_experts=1)
    old, new = (trained_model(Run(run)).parameters.model for run in (first, grown))
    models.assert_same([rows[:2] for rows in new.experts.trainable], old.experts.trainable)
    assert {**after["accuracy_by_client"], "2": 0} == {**before["accuracy_by_client"], "2": 0}
    assert np.argmax(after["rows_by_expert"]["2"]) == 2
    assert after["accuracy_by_client"]["2"] > 0.6


def test_a_grown_run_that_is_resumed_from_another_folder_still_knows_the_earlier_clients(
    folder, first, monkeypatch
):
    rows = dict(np.load(folder / "three.npz"))
    np.savez(folder / "new.npz", **{name: rows[name][rows["site"] % 3 == 2] for name in rows})
    data = pipelines.partition(folder / "new.npz", folder / "new", client_column="site")
    run = folder / "only-new"
    monkeypatch.chdir(folder)
    pipelines.train(data, run, method="ddome", init="first", new_experts=1, rounds=0)
    (run / "known_clients.npz").unlink()  # as if it had been stopped before its end
    monkeypatch.chdir(run)
    pipelines.train(data, run, resume=True)
    before, after = (np.load(path / "known_clients.npz") for path in (first, run))
    np.testing.assert_array_equal(after["centres"][:2], before["centres"])


def test_a_run_with_a_secure_sum_records_no_clients(folder):
    run, options = folder / "secure", {"experts": 2, "secure_sum": True, "rounds": 0}
    pipelines.train(folder / "two", run, **SMALL, **options)
    assert Run(run).manifest["predictor"]["common"]
    assert not (run / "known_clients.npz").exists()


def test_two_levels_keep_their_routes_under_another_common_expert(folder):
    first, later = folder / "groups", folder / "later"
    before = pipelines.train(folder / "three", first, **SMALL, groups=3, experts=6, rounds=2)
    groups = {name: np.argmax(rows) // 2 for name, rows in before["rows_by_expert"].items()}
    assert sorted(groups.values()) == [0, 1, 2]
    settings = {"method": "ddome", "init": first, "common_expert": "mlp-60", "rounds": 0}
    after = pipelines.train(folder / "three", later, **settings)
    assert Run(later).manifest["predictor"]["common"]["name"] == "mlp-60"
    assert after["rows_by_expert"] == before["rows_by_expert"]
    assert after["accuracy"] == before["accuracy"]


@pytest.mark.parametrize(
    ("options", "aggregation", "reason"),
    [
        ({"expert_models": "mlp"}, {}, "two models or more"),
        ({"budgets": "100"}, {}, "Pass --expert_models"),
        ({"budgets": "1MB", "expert_models": "mlp,cnn"}, {}, "Can't read the budget '1MB'"),
        ({"expert_models": "mlp,cnn", "expert_layers": 1}, {}, "no layers to share"),
        ({"expert_models": "mlp,cnn", "top_k": 40, "experts": 40}, {}, "a graph of its own"),
        ({"groups": 2}, {"secure_sum": True}, "send it every expert"),
        ({"cached_experts": 1}, {"epsilon": 1}, "send it every expert"),
        ({"cached_experts": 1}, {"compress_bits": 8}, "all M experts"),
        ({"groups": 2}, {"aggregation": "median"}, "outvoted"),
        ({"groups": 3}, {}, "Pass --experts 6"),
        ({"groups": 4, "top_k": 2}, {}, "1 experts of a group"),
        ({"cached_experts": 1, "top_k": 2}, {}, "can't keep fewer"),
        ({"group_rounds": 2}, {}, "is for --groups"),
        ({"new_experts": 1, "expert_layers": 1}, {}, "layers that the others use"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_with_the_reason(options, aggregation, reason):
    parsed = ExtendedOptions(**{"experts": 4, **options})
    with pytest.raises(InputError, match=reason):
        aggregation = AggregationOptions(**aggregation)
        parsed.check_combination(aggregation, aggregation.hides_clients)
        parsed.check_sizes()
