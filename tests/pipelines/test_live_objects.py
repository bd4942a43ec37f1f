"""The Python API takes arrays, tables, models, classes and functions that are only in memory."""

import argparse
import json
import runpy

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import pipelines
from keras_models.base import live, trust
from keras_models.importing.live_model import named_model
from keras_models.tasks import registry
from pipelines.data.dataset import Dataset
from support import files, processes

EXAMPLES = processes.ROOT / "examples"
SMALL = {"method": "fedavg", "rounds": 2, "pretrain_steps": 0}


def test_the_notebook_runs_and_shows_its_results_as_tables(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    names = {"__name__": "__main__"}
    for cell in json.loads((EXAMPLES / "from_arrays.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert names["accuracy"] > 0.8
    assert [figures["round"] for figures in names["history"]][-20:] == [*range(1, 21)]
    assert not names["comparison"]["failures"]
    for result in ("summary", "comparison", "predictions"):
        assert "<table" in names[result]._repr_html_()

    dataset, scores = (
        Dataset(names["data"]),
        names["summary"]["protocols"]["unseen_clients"]["clients"],
    )
    for client, number in dataset.ids(["unseen"], "main").items():
        inputs, y, *_ = dataset.read(number)
        table = pipelines.predict(names["export"], *inputs.values(), probabilities=True)
        chances = np.column_stack([table[f"probability_{digit}"] for digit in range(10)])
        assert scores[client]["top_two_accuracy"] == pytest.approx(
            names["top_two_accuracy"](y, chances).mean()
        )
    assert not any(
        b"top_two_accuracy@" in file for file in files.snapshot(names["export"]).values()
    )


def test_a_table_in_memory_gives_the_dataset_of_its_file(clinics, tmp_path):
    header, *rows = files.typed_clinic_rows(600)
    table = pa.table(dict(zip(header, zip(*rows, strict=True), strict=True)))
    options = {"label": "outcome", "client_column": "clinic", "anchors": 3}
    ours, theirs = (
        Dataset(pipelines.partition(table, tmp_path / "data", **options)),
        Dataset(clinics),
    )
    assert (ours.features, ours.clients) == (theirs.features, theirs.clients)


@pytest.mark.parametrize(
    ("input", "message"),
    [
        ([1, 2], "The input is a list"),
        ({"a": [1, 2], "y": [1]}, "'a' has 2, 'y' has 1"),
        ((np.zeros([4, 3]), [0, 1]), r"y in the input has shape \(2,\)"),
        ((pa.table({"y": [1, 2]}), [0, 1]), "has a column 'y' already"),
        ((pa.table({"a": [1, 2]}), np.eye(2)), "each target as a column"),
    ],
)
def test_bad_input_in_memory_gets_a_message(input, message, tmp_path):
    with pytest.raises(pipelines.InputError, match=message):
        pipelines.partition(input, tmp_path / "data")


def test_a_class_of_method_resumes_only_when_it_is_passed_again(clinics, tmp_path, monkeypatch):
    method = runpy.run_path(EXAMPLES / "own_method" / "feddyn.py")["FedDyn"]
    options = SMALL | {"method": method, "model": "linear"}
    pipelines.train(clinics, tmp_path / "run", **options | {"rounds": 1})
    monkeypatch.setattr(live, "_objects", {})  # as in another process
    with pytest.raises(pipelines.InputError, match=r"FedDyn@.* Pass it again"):
        pipelines.train(clinics, tmp_path / "run", resume=True, rounds=2)
    resumed = pipelines.train(clinics, tmp_path / "run", resume=True, **options)
    whole = pipelines.train(clinics, tmp_path / "whole", **options)
    assert resumed["weights_sha256"] == whole["weights_sha256"]


def test_a_class_of_task_trains_on_a_dataset_of_numbers(random, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "TASKS", {**registry.TASKS})
    poisson = runpy.run_path(EXAMPLES / "poisson_task.py")["Poisson"]
    age = random.normal(size=400)
    rows = {"age": age, "y": random.poisson(np.exp(1 + age))}
    data = pipelines.partition(rows, tmp_path / "data", task="regression", clients=5)
    options = SMALL | {"task": poisson, "model": "linear", "rounds": 20}
    summary = pipelines.train(data, tmp_path / "run", **options)
    del registry.METRICS["deviance"]
    assert summary["deviance"] < summary["trivial"]["deviance"] / 2


def test_a_name_changes_with_what_the_object_does_and_with_nothing_else():
    def model(has_shortcut):
        hidden = keras.layers.Dense(3)(inputs := keras.Input([3]))
        added = keras.layers.Add()(
            [keras.layers.ReLU()(hidden), inputs if has_shortcut else hidden]
        )
        return live.without_weights(named_model(keras.Model(inputs, added)))

    def function(settings):
        return live.named(lambda x: x * settings)

    assert model(True) == model(True) != model(False)
    for wrapped in (float, np.array, tf.constant, lambda w: argparse.Namespace(w=w)):
        assert function(wrapped(1)) == function(wrapped(1)) != function(wrapped(2))


def accuracy(labels, probabilities):
    return 1


def broken_score(labels, probabilities):
    return labels["no"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": lambda *_: 1}, "Is a higher lambda better"),
        ({"metric": accuracy}, "accuracy is a built-in metric"),
        ({"metric": broken_score}, r"broken_score fails \(IndexError"),
        ({"metric": broken_score, "epsilon": 4}, "private runs take none"),
        ({"method": dict}, "a subclass of RoundMethod"),
    ],
)
def test_unfit_objects_are_refused_before_a_run_begins(options, message, clinics, tmp_path):
    with pytest.raises(pipelines.InputError, match=message):
        pipelines.train(clinics, tmp_path / "run", **SMALL | options)
    assert not (tmp_path / "run").exists()


def test_a_site_builds_no_task_with_a_metric_that_it_does_not_trust():
    with trust.only([]), pytest.raises(trust.Untrusted):
        registry.build_task({"metric_function": "os:system_score"}, 2)
