import shutil

import numpy as np
import pytest

import pipelines
from pipelines.data.dataset import Dataset
from pipelines.runs.checkpoint import load_state
from pipelines.runs.run import Run
from support import files
from tfx_artifacts.export import saved_model


def entries(checkpoint):
    return checkpoint.client_states.entries


def test_a_checkpoint_writes_only_the_clients_that_trained(personal_run, clinics, tmp_path):
    run = Run(shutil.copytree(personal_run, tmp_path / "run"))
    before = entries(run.last_checkpoint())
    written = {path: path.stat().st_mtime_ns for path in run.path.glob("clients/*/*")}
    summary = pipelines.train(clinics, run.path, resume=True, rounds=13)
    after = entries(run.last_checkpoint())
    assert len(after.items() - before.items()) == 4 < len(before)
    kept = [
        run.path / "clients" / entry.file for entry in set(after.values()) & set(before.values())
    ]
    assert all(path.stat().st_mtime_ns == written[path] for path in kept)
    assert (summary["protocol"], summary["untrained_clients"]) == ("own_test", 0)
    assert summary["worst_tenth"] == min(summary["accuracy_by_client"].values())


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(b"x")])
def test_a_damaged_state_is_reported_by_its_client(harm, personal_run, tmp_path, refused):
    run = Run(shutil.copytree(personal_run, tmp_path / "run"))
    (entry,) = (entry for entry in entries(run.last_checkpoint()).values() if entry.id == "Zürich")
    harm(run.path / "clients" / entry.file)
    assert "client 'Zürich'" in refused("export run --out model --client Zürich")


def test_an_export_is_one_clients_model_and_gives_its_gates_weight(
    personal_run, clinics, tmp_path, refused
):
    assert "--client" in refused(f"export {personal_run} --out model")
    version = pipelines.export(personal_run, tmp_path / "model", client="Zürich")
    dataset, summary = Dataset(clinics), pipelines.inspect(personal_run)["summary"]
    number = dataset.ids(("anchor", "train"), "test")["Zürich"]
    rows = dataset.read(number, share="test")
    outputs = saved_model.Export(version).load().signatures["serving_default"](**rows.inputs)
    assert np.mean(outputs["class_id"] == rows.labels) == summary["accuracy_by_client"]["Zürich"]
    weight = summary["shared_weight_by_client"]["Zürich"]
    assert np.mean(outputs["shared_weight"]) == pytest.approx(weight, abs=1e-5)

    content = b"".join(files.snapshot(version).values())
    states = Run(personal_run).last_checkpoint().client_states
    for other in states.entries:
        weights = load_state(states.folder, states.entries[other])["weights"]
        pairs = [weights[at : at + 2].tobytes() for at in range(len(weights) - 1)]
        held = np.mean([pair in content for pair in pairs])
        assert held > 0.7 if other == number else held < 0.3


def test_a_new_client_joins_with_its_own_labels_and_changes_no_run(personal_run, tmp_path):
    header, *rows = files.clinic_rows(120, seed=5)
    contrary = [[*row[:4], "well" if row[4] == "ill" else "ill"] for row in rows]
    file, before = (
        files.write_csv(tmp_path / "new.csv", [header, *contrary]),
        files.snapshot(personal_run),
    )
    pipelines.join(personal_run, file, tmp_path / "model")
    outputs = files.read_csv(pipelines.predict(tmp_path / "model", file, tmp_path / "out.csv"))
    assert (
        np.mean([output["label"] == row[4] for output, row in zip(outputs, contrary, strict=True)])
        > 0.8
    )
    assert all(0 < float(output["shared_weight"]) < 1 for output in outputs)
    assert files.snapshot(personal_run) == before
