import runpy
import sys

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import pipelines
from pipelines.client_data import as_client_data, from_client_data
from pipelines.data.dataset import SHARES, Dataset
from support import processes


def test_client_data_gives_each_clients_share_as_training_sees_it(digits):
    dataset, clients = Dataset(digits), as_client_data(digits, share="test")
    numbers = dataset.numbers("anchor", "train")
    assert clients.client_ids == [dataset.clients[number]["id"] for number in numbers]
    stored, name = dataset.read(numbers[3], share="test"), clients.client_ids[3]
    batched = clients.preprocess(lambda examples: examples.batch(999))
    for batches in (
        batched.create_tf_dataset_for_client(name),
        batched.serializable_dataset_fn(name),
    ):
        (batch,) = batches
        np.testing.assert_allclose(batch["x"], stored.inputs["inputs"] / 255 - 0.5, atol=1e-6)
        np.testing.assert_array_equal(batch["y"], stored.labels)
    everyone = clients.create_tf_dataset_from_all_clients(seed=0)
    assert everyone.element_spec == clients.element_type_structure
    assert len(list(everyone)) == len(dataset.read(*numbers, share="test").labels)


def test_any_client_data_becomes_a_dataset_with_the_same_clients(tmp_path):
    def pairs(name):
        size = tf.strings.to_number(name)
        rows = tf.range(size)
        return tf.data.Dataset.from_tensor_slices(
            (tf.stack([rows, rows * 0 + size], 1), tf.cast(rows, tf.int64) % 2)
        )

    clients = tff.simulation.datasets.ClientData.from_clients_and_tf_fn(["007", "7", "12"], pairs)
    dataset = Dataset(from_client_data(clients, tmp_path / "out", server_share=0))
    assert [client["id"] for client in dataset.clients] == ["007", "12", "7"]
    stored = [dataset.read(1, share=share) for share in SHARES]
    rows = [
        row
        for share in stored
        for row in zip(share.inputs["x_0"], share.inputs["x_1"], share.labels, strict=True)
    ]
    assert sorted(rows) == [(n, 12, n % 2) for n in range(12)]
    with pytest.raises(pipelines.InputError, match="Make each a dict"):
        from_client_data(
            clients.preprocess(lambda rows: rows.map(lambda x, _: x)), tmp_path / "other"
        )


def test_the_example_tff_script_runs(clinics, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(clinics), str(tmp_path / "new")])
    runpy.run_path(processes.ROOT / "examples" / "client_data_script.py")
    printed = dict(line.split() for line in capsys.readouterr().out.splitlines())
    assert float(printed["accuracy"]) > 0.8
    assert Dataset(tmp_path / "new").features[0]["shape"] == [28, 28, 1]
