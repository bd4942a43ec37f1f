import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipelines
from keras_models.architectures.spec import ModelSpec
from keras_models.core.network import Network
from pipelines.data.dataset import Dataset
from pipelines.data.parts import part_path
from pipelines.runs.run import Run
from pipelines.training.driver import Driver
from support import files, models

QUICK = {"pretrain_steps": 50, "checkpoint_every": 2, "validate_every": 2, "clients_per_round": 4}
TWO_PROTOTYPES = {"prototypes": "mlp-4,mlp-8", "lambdas": "1,2", "distill_epochs": 1}


def metrics_of(run):
    return [{**row, "seconds": None} for row in files.read_csv(run / "metrics.csv")]


@pytest.mark.parametrize(
    ("method", "more"),
    [
        ("fedavg", {}),
        ("ddome", {"trial_rounds": 0}),
        ("takfl", {**TWO_PROTOTYPES, "server_momentum": 0.5}),
    ],
)
def test_a_resumed_run_equals_an_uninterrupted_one(method, more, digits, tmp_path, monkeypatch):
    options = {"method": method, "rounds": 8, **QUICK, **more}
    whole = pipelines.train(digits, tmp_path / "whole", workers=2, **options)

    original = Driver._round

    def interrupted(self, state, number, visited):
        if number == 6:
            raise KeyboardInterrupt
        return original(self, state, number, visited)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Driver, "_round", interrupted)
        pipelines.train(digits, tmp_path / "cut", resume=True, **{**options, "rounds": 6})
    assert pipelines.inspect(tmp_path / "cut")["rounds_done"] == 4
    (tmp_path / "cut" / "checkpoints" / "0000004" / "state.npz").write_bytes(b"torn")
    resumed = pipelines.train(
        digits, tmp_path / "cut", resume=True, rounds=8, workers=1, cache_megabytes=0
    )

    costs = dict.fromkeys(("seconds", "seconds_per_round", "peak_megabytes"))
    assert resumed | costs == whole | costs
    assert metrics_of(tmp_path / "cut") == metrics_of(tmp_path / "whole")
    assert [row["round"] for row in metrics_of(tmp_path / "cut")] == [*map(str, range(9))]
    kept = {int(path.name) for path in (tmp_path / "cut" / "checkpoints").iterdir()}
    assert {0, whole["best_round"], 6, 8} <= kept and len(kept) <= 5


def test_methods_share_a_start_and_routing_and_adapting_pay_on_domains(digits, tmp_path):
    def trained(name, **options):
        return pipelines.train(digits, tmp_path / name, rounds=60, batch_size=8, **options)

    plain = trained("a", method="fedavg")
    routed = trained("b", method="ddome", adapt=True, trial_rounds=0)
    like = {"mlp": Network(ModelSpec("mlp", (8, 8, 1), 10).build()).weight_spec}
    runs = [Run(tmp_path / name) for name in "ab"]
    models.assert_same(*(run.load(run.start_file, like) for run in runs))
    assert 0.3 < plain["initial_accuracy"] < plain["accuracy"] - 0.1
    assert routed["accuracy"] > plain["accuracy"]
    clients = {client["id"]: client for client in Dataset(digits).clients}
    assert all(
        np.argmax(rows) == clients[name]["domain"]
        for name, rows in routed["rows_by_expert"].items()
    )


def test_training_clients_sit_out_a_trial_and_join_the_one_validation_client(digits, tmp_path):
    short = {"model": "mlp-8", "pretrain_steps": 0, "rounds": 0, "trial_rounds": 1}
    plan = pipelines.train(digits, tmp_path / "run", method="ddome", **short)["plan"]
    assert "11 held-out clients" in plan["reason"]  # all but the five anchors


def test_the_summary_holds_each_protocol_and_the_traffic(routed_run, clinics):
    summary, dataset = json.loads((routed_run / "summary.json").read_text()), Dataset(clinics)
    assert (summary["method"], summary["rounds"], summary["protocol"]) == (
        "ddome",
        12,
        "unseen_clients",
    )
    assert list(summary["accuracy_by_protocol"]) == ["unseen_clients", "own_test", "global_test"]
    assert list(summary["accuracy_by_client"]) == [
        dataset.clients[n]["id"] for n in dataset.numbers("unseen")
    ]
    assert summary["accuracy"] == pytest.approx(
        np.mean(list(summary["accuracy_by_client"].values()))
    )
    assert summary["auc"] > 0.8
    assert summary["server_examples"] == sum(pool["examples"] for pool in dataset.pools.values())

    expert, gate = 4 * (8 * 200 + 201 * 2), 4 * (201 * 64 + 65 * 3)
    assert summary["bytes_up"] == 10 * 3 * (gate + expert) + 2 * (9 * gate + (3 + 2 * 6) * expert)
    assert summary["bytes_down"] == summary["bytes_up"] + 9 * expert  # the common expert, once each


def test_unseen_labels_change_no_prediction_and_folders_can_move_together(routed_run, tmp_path):
    moved = shutil.copytree(routed_run.parent, tmp_path / "moved")
    before = pipelines.evaluate(moved / "routed")
    assert before == json.loads((routed_run / "summary.json").read_text())
    dataset = Dataset(moved / "data")
    assert dataset.manifest["packs"] == [[0, len(dataset.clients)]]
    table = pq.read_table(path := part_path(dataset.path, 0))
    flipped = pa.array(
        table["_label"].to_numpy() ^ np.isin(table["_part"], dataset.numbers("unseen"))
    )
    pq.write_table(table.set_column(table.column_names.index("_label"), "_label", flipped), path)
    after = pipelines.evaluate(moved / "routed")
    confusions = [found["protocols"]["unseen_clients"]["confusion"] for found in (before, after)]
    assert confusions[0] == confusions[1][::-1] != confusions[1]
    assert after["rows_by_expert"] == before["rows_by_expert"]


def test_without_server_rows_clients_train_the_common_expert_and_a_resumed_run_keeps_it(
    clinics_file, tmp_path
):
    data = pipelines.partition(
        clinics_file, tmp_path / "data", label="outcome", clients=3, server_share=0
    )
    plain = pipelines.train(data, tmp_path / "plain", method="fedavg", rounds=1)
    assert (plain["protocol"], plain["server_examples"]) == ("own_test", 0)
    routed = pipelines.train(data, tmp_path / "run", method="ddome", experts=2, rounds=1)
    assert routed["initial_accuracy"] > plain["initial_accuracy"] + 0.05
    model_bytes = plain["bytes_up"]  # of three clients
    assert 30 * model_bytes < routed["plan"]["bytes_up"] < 32 * model_bytes < routed["bytes_up"]
    assert pipelines.train(data, tmp_path / "run", resume=True)["plan"] == routed["plan"]


def test_a_diverging_run_stops_with_advice(clinics, tmp_path):
    with pytest.raises(pipelines.InputError, match="lower --learning_rate"):
        pipelines.train(clinics, tmp_path / "run", method="fedavg", learning_rate=1e30, **QUICK)


def test_two_processes_cannot_write_one_run(routed_run, clinics):
    with Run(routed_run).lock(), pytest.raises(pipelines.InputError, match="Another process"):
        pipelines.train(clinics, routed_run, resume=True)


def test_ddome_survives_a_server_with_one_row(tmp_path):
    file = files.write_csv(tmp_path / "in.csv", files.clinic_rows(30))
    options = {"label": "outcome", "client_column": "clinic", "server_share": 0.001}
    data = pipelines.partition(file, tmp_path / "data", **options)
    assert Dataset(data).pools["pretrain"]["examples"] == 1
    pipelines.train(data, tmp_path / "run", method="ddome", rounds=15, **QUICK)
    assert max(float(row["loss"]) for row in metrics_of(tmp_path / "run")[1:]) < 10
