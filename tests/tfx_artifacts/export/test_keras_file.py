import json
import zipfile

import keras
import numpy as np
import pytest

import pipelines
from keras_models.architectures.spec import ModelSpec
from keras_models.core.network import Network
from pipelines.data.dataset import Dataset
from tfx_artifacts.export import writer
from tfx_artifacts.store import keras_files


@pytest.mark.parametrize(
    "task",
    [None, {"kind": "multilabel"}, {"kind": "regression", "mean": [5, 9], "scale": [2, 30]}],
)
def test_the_file_takes_raw_pixels_and_gives_the_tasks_predictions(task, tmp_path, random):
    network = Network(ModelSpec("cnn-2-2-4", (4, 4, 1), 2, task=task).build())
    weights = Network(ModelSpec("cnn-2-2-4", (4, 4, 1), 2, task=task).build(1)).get_weights()
    writer.write_keras_file(network, weights, {}, tmp_path / "model.keras")
    pixels = random.integers(256, size=(3, 4, 4, 1)).astype("f4")
    expected = network.task.predict(network(weights, pixels / 255 - 0.5).logits)
    expected = expected.get("prediction", expected.get("probabilities"))
    assert np.allclose(
        keras.saving.load_model(tmp_path / "model.keras")(pixels), expected, atol=1e-5
    )


def test_a_tables_file_says_how_to_encode_its_rows(clinics, routed_run, tmp_path, refused):
    options = {"model": "mlp-4", "rounds": 1, "pretrain_steps": 20}
    summary = pipelines.train(clinics, tmp_path / "run", method="fedavg", **options)
    path = pipelines.export(tmp_path / "run", tmp_path / "model.keras")
    with zipfile.ZipFile(path) as archive:
        features = json.loads(archive.read("metadata.json"))["fedweave"]["features"]
    dataset, model = Dataset(clinics), keras_files.load(path)
    for client, accuracy in summary["protocols"]["own_test"]["accuracy_by_client"].items():
        number = dataset.ids(["anchor", "train"], "test")[client]
        cells, labels, *_ = dataset.read(number, share="test")
        numbers = [(one, cells[one["input"]]) for one in features if one["type"] == "number"]
        rows = [np.nan_to_num((x - one["mean"]) / one["scale"]) for one, x in numbers]
        rows += [np.isnan(x) for one, x in numbers if one["flag_missing"]]
        for one in features:
            rows += [cells[one["input"]] == value for value in one.get("vocabulary", ())]
        found = model(np.stack(rows, axis=1)).numpy().argmax(axis=1)
        assert (found == labels).mean() == pytest.approx(accuracy)
    assert "exists" in refused("export run --out model.keras")
    assert "holds one model" in refused(f"export {routed_run} --out other.keras")
