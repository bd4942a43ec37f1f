"""Every method through `train`, `export` and `predict`, while no client's rows may be read
outside that client's own work."""

import threading

import numpy as np
import pytest

import pipelines
from pipelines.clients.store import ClientStore
from pipelines.data.dataset import Dataset
from pipelines.loading.encoder import stored_encoder
from pipelines.loading.trained_model import trained_model
from pipelines.options.registry import METHODS, load_method
from pipelines.runs.run import Run
from pipelines.training.config import option_names
from support import files
from tff_algos import runtime

SMALL = {
    "rounds": 2,
    "pretrain_steps": 5,
    "clients_per_round": 4,
    "model": "mlp-8",
    "architectures": "mlp-12",
    "prototypes": "mlp-4,mlp-8",
    "distill_epochs": 1,
    "members": 2,
    "anchor_rounds": 1,
}


@pytest.fixture
def guarded_rows(monkeypatch):
    """Returns the clients whose rows were read."""
    working, read = threading.local(), set()
    load, row_groups = ClientStore.load, Dataset.row_groups

    def load_for(store, handle):
        working.client = handle.client
        try:
            return load(store, handle)
        finally:
            working.client = None

    def guarded(dataset, *parts):
        for part in (
            part for part in parts if part < len(dataset.clients)
        ):  # others are the server's
            assert runtime.in_client_work(), f"client {part} was read at the server"
            assert getattr(working, "client", None) == part, f"client {part} was read for another"
            read.add(part)
        return row_groups(dataset, *parts)

    monkeypatch.setattr(ClientStore, "load", load_for)
    monkeypatch.setattr(Dataset, "row_groups", guarded)
    return read


def test_the_guard_stops_a_read_at_the_server(clinics, guarded_rows):
    with pytest.raises(AssertionError, match="read at the server"):
        Dataset(clinics).read(0)


@pytest.mark.parametrize("method", METHODS)
def test_a_method_trains_exports_and_predicts_what_it_was_scored_on(
    method, clinics, clinics_file, guarded_rows, tmp_path
):
    options = {name: value for name, value in SMALL.items() if name in option_names(method)}
    summary = pipelines.train(clinics, tmp_path / "run", method=method, **options)
    personal = load_method(method).protocol == "own_test"
    client = next(iter(summary["accuracy_by_client"])) if personal else None
    model = pipelines.export(tmp_path / "run", tmp_path / "model", client=client)
    answers = pipelines.predict(model, clinics_file, tmp_path / "out.csv", client_column="clinic")

    pairs = list(zip(files.read_csv(clinics_file), files.read_csv(answers), strict=True))
    assert guarded_rows >= set(Dataset(clinics).numbers("anchor", "train"))
    assert {answer["label"] for _, answer in pairs} <= set(Dataset(clinics).classes)
    if not personal:
        scores = summary["protocols"]["unseen_clients"]
        scores = scores["prototypes"]["mlp-8"] if "prototypes" in scores else scores
        for name, accuracy in scores["accuracy_by_client"].items():
            hits = [row["outcome"] == own["label"] for row, own in pairs if row["clinic"] == name]
            assert sum(hits) / len(hits) == pytest.approx(accuracy)


def test_a_fedmix_client_is_scored_and_exported_with_its_own_gate(clinics, tmp_path):
    options = {"model": "mlp-8", "experts": 2, "rounds": 15, "pretrain_steps": 0, "damping": 0.5}
    options |= {"learning_rate": 0.5}
    summary = pipelines.train(clinics, tmp_path / "run", method="fedmix", **options)
    dataset, checkpoint = Dataset(clinics), Run(tmp_path / "run").last_checkpoint()
    number, entry = next(iter(checkpoint.client_states.entries.items()))
    inputs, y, *_ = dataset.read(number, share="test")

    def loss_of(client):
        model = trained_model(Run(tmp_path / "run"), client=client)
        x = stored_encoder(model.run).encode_stored(inputs)
        found = model.predictor.each_row(model.parameters, x)["probabilities"].numpy()
        return -np.log(found[np.arange(len(y)), y]).mean()

    scored = summary["protocols"]["own_test"]["clients"][entry.id]["log_loss"]
    assert loss_of(entry.id) == pytest.approx(scored, 1e-5) != loss_of(None)
    assert "fedmix" in pipelines.report(tmp_path / "run").read_text()
