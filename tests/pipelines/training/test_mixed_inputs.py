"""Text or images beside a table's columns, from a file through to a served export."""

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipelines
from keras_models.architectures.spec import ModelSpec
from keras_models.core.packing import pack
from keras_models.preprocessing.encoders import Encoder
from pipelines.data.dataset import Dataset
from pipelines.data.readers.pictures import encode_png
from pipelines.loading.models import load_model
from pipelines.options.training import TrainOptions
from support import files
from support.serving import serving

GENERATED = {"label": "y", "clients": 4, "scheme": "iid"}


@pytest.fixture(scope="module")
def notes_file(tmp_path_factory):
    """The class needs both the note and the dose. Either alone gives half."""
    random, rows = np.random.default_rng(0), [["id", "dose", "note", "ward", "name", "y"]]
    for at in range(400):
        word, high = random.choice(["calm", "pain"]), random.integers(2)
        dose = round(10 + 20 * high + random.normal(), 2)
        rows.append([at, dose, f"w{at % 9} {word}", "ab"[at % 2], f"n{at}", f"{word}{high}"])
    return files.write_csv(tmp_path_factory.mktemp("notes") / "notes.csv", rows)


@pytest.fixture(scope="module")
def notes(notes_file):
    return pipelines.partition(notes_file, notes_file.parent / "data", text="note", **GENERATED)


def test_the_columns_beside_a_text_are_read_and_the_others_are_named(notes, notes_file, tmp_path):
    dataset = Dataset(notes)
    assert [one["column"] for one in dataset.features] == ["note", "dose", "ward"]
    said = " ".join(dataset.manifest["notes"])
    assert "left out: id, name." in said and "reads dose, ward." in said
    some = Dataset(
        pipelines.partition(notes_file, tmp_path / "d", text="note", columns="ID", **GENERATED)
    )
    assert [one["column"] for one in some.features] == ["note", "id"]
    assert "left out: dose, ward, name." in " ".join(some.manifest["notes"])


def test_a_model_uses_both_text_and_number_and_takes_the_text_alone(notes, tmp_path, caplog):
    options = {"model": "bag-4", "rounds": 2, "pretrain_steps": 200, "max_tokens": 4}
    assert pipelines.train(notes, tmp_path / "run", method="fedavg", **options)["accuracy"] > 0.9
    model = pipelines.export(tmp_path / "run", tmp_path / "model")
    asked = files.write_csv(tmp_path / "new.csv", [["note"], ["pain"], ["calm"]])
    alone = files.read_csv(pipelines.predict(model, asked, tmp_path / "out.csv"))
    assert [row["label"][:4] for row in alone] == ["pain", "calm"]
    assert "'dose' is missing in 2 of 2 rows" in caplog.text
    with serving(model) as client:
        rows = [{"note": "pain"}, {"note": "pain", "dose": 30}, {"note": "calm", "dose": 10}]
        first, *others = client.predict(instances=rows)["predictions"]
    assert max(first["probabilities"]) == pytest.approx(float(alone[0]["probability"]), 1e-5)
    assert [one["label"] for one in others] == ["pain1", "calm0"]


def test_images_from_paths_and_from_bytes_give_the_same_rows(tmp_path, random):
    images = random.integers(256, size=(40, 4, 6, 3), dtype=np.uint8)
    table = {"x": np.arange(40) % 7 + 0.5, "inputs": ["a", "b"] * 20, "y": np.arange(40) % 2}
    for at, image in enumerate(images):
        files.write_image(tmp_path / "scans" / f"{at}.png", image)
    paths = pa.table({"scan": [f"scans/{at}.png" for at in range(40)], **table})
    pq.write_table(paths, tmp_path / "paths.parquet")
    pq.write_table(paths.set_column(0, "scan", [[*map(encode_png, images)]]), tmp_path / "bytes.pq")
    for name, option in ("paths.parquet", {"image": "scan"}), ("bytes.pq", {"columns": "*"}):
        out = pipelines.partition(tmp_path / name, tmp_path / name[:5], **option, **GENERATED)
        dataset = Dataset(out)
        inputs, _, rows, *_ = dataset.read(0)
        assert list(inputs) == ["inputs", "x", "inputs_"]
        number = dataset.features[1]
        packed = Encoder(dataset.features).encode(inputs).numpy()
        assert np.allclose(packed[:, :72], images[rows].reshape(-1, 72) / 255 - 0.5, atol=1e-6)
        assert np.allclose(packed[:, 72] * number["scale"] + number["mean"], table["x"][rows])
        assert (packed[:, 73:].sum(axis=1) == 1).all()


def _saved(path, inputs, branches):
    joined = keras.layers.Concatenate()([keras.layers.Flatten()(one) for one in branches])
    model = keras.Model(inputs, keras.layers.Dense(3)(joined))
    model.save(path)
    return model


def test_a_users_model_gets_each_of_its_inputs(tmp_path, random):
    def loaded(name, shape, **more):
        spec = ModelSpec(str(tmp_path / name), shape, 3, **more)
        return load_model(spec, TrainOptions(method="fedavg"))[1]

    table = random.normal(size=(5, 3)).astype("f4")
    a, b, ids = keras.Input([1]), keras.Input([2]), keras.Input([4], dtype="int32")
    dense, words = keras.layers.Dense(2)(a), keras.layers.Embedding(30000, 2)(ids)
    own = _saved(tmp_path / "text.keras", [a, ids, b], [dense, words, b])
    tokens = random.integers(30000, size=(5, 4), dtype=np.int32)
    model = loaded("text.keras", (4,), tokens=30000, table_width=3)
    packed = pack(keras.ops.convert_to_tensor(tokens, "int32"), table)
    assert np.allclose(model(packed), own([table[:, :1], tokens, table[:, 1:]]), atol=1e-6)
    with pytest.raises(pipelines.InputError, match="the table has 4 values"):
        loaded("text.keras", (4,), tokens=30000, table_width=4)

    image, row = keras.Input([4, 4, 1]), keras.Input([3])
    seen = keras.layers.Conv2D(2, 3)(keras.layers.Rescaling(1 / 255)(image))
    own = _saved(tmp_path / "image.keras", [row, image], [keras.layers.Dense(2)(row), seen])
    pixels = random.integers(256, size=(5, 4, 4, 1)).astype("f4")
    packed = pack(keras.ops.convert_to_tensor(pixels / 255 - 0.5), table)
    model = loaded("image.keras", (4, 4, 1), table_width=3)
    assert np.allclose(model(packed), own([table, pixels]), atol=1e-5)

    own = _saved(tmp_path / "table.keras", [a, b], [a, b])
    assert np.allclose(loaded("table.keras", (3,))(table), own([table[:, :1], table[:, 1:]]))


def test_mistakes_in_mixed_inputs_are_refused(refused, notes_file):
    for flags, message in {
        "--text note --columns doze": "Did you mean 'dose'",
        "--text note --columns y": "also the label",
        "--columns dose": "there are neither",
        "--image note": "neither images nor their paths",
    }.items():
        assert message in refused(f"partition {notes_file} --out data --label y {flags}")
