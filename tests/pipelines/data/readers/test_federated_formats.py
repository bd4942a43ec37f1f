import collections
import json

import h5py
import numpy as np
import pytest
import tensorflow_federated as tff

import pipelines
from keras_models.base.errors import InputError
from pipelines.data.dataset import SHARES, Dataset
from pipelines.data.readers import open_sources
from pipelines.data.readers.source import ARRAY, CLIENT, LABEL, Request, arrays_of
from pipelines.data.unlabelled import read_unlabelled
from support import files

PIXELS = np.random.default_rng(0).integers(256, size=(2, 6, 28, 28), dtype=np.uint8)
LABELS = np.arange(12).reshape(2, 6) % 3
CLIENTS = ["f0.a", "f1"]


def write_leaf(path, x=None):
    x = PIXELS.reshape(2, 6, -1) / 255 if x is None else x
    data = {c: {"x": x[at].tolist(), "y": LABELS[at].tolist()} for at, c in enumerate(CLIENTS)}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"users": CLIENTS, "num_samples": [6, 6], "user_data": data}))


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        for at, client in enumerate(CLIENTS):
            file[f"examples/{client}/pixels"] = (PIXELS[at] / 255).astype(np.float32)
            file[f"examples/{client}/label"] = LABELS[at]


def write_sqlite(path):
    import tensorflow as tf

    def dataset(client):
        at = CLIENTS.index(client)
        fields = collections.OrderedDict(label=LABELS[at], pixels=np.float32(PIXELS[at] / 255))
        return tf.data.Dataset.from_tensor_slices(fields)

    tff.simulation.datasets.save_to_sql_client_data(CLIENTS, dataset, str(path))


WRITERS = {"in.json": write_leaf, "in.h5": write_hdf5, "in.sqlite": write_sqlite}


@pytest.mark.parametrize("name", WRITERS)
def test_client_data_gives_its_clients_images_and_labels_unless_it_is_cut_off(name, tmp_path):
    path = tmp_path / name
    WRITERS[name](path)
    (source,) = open_sources(path, Request())
    (block,) = source.good_blocks()
    assert block[CLIENT].to_pylist() == np.repeat(CLIENTS, 6).tolist()
    assert block[LABEL].to_pylist() == list("012" * 4)
    expected = PIXELS.reshape(12, 28, 28, 1)
    np.testing.assert_array_equal(arrays_of(block[ARRAY], source.array_shape), expected)
    image = {"type": "image", "column": "x", "input": ARRAY, "shape": [28, 28, 1]}
    table, shape = read_unlabelled(path, files.manifest_of([image]))
    np.testing.assert_array_equal(arrays_of(table[ARRAY], shape), expected)

    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=r"is not (a )?whole"):
        list(open_sources(path, Request())[0].blocks())


def test_leafs_train_and_test_folders_are_the_splits(tmp_path):
    x = np.arange(24).reshape(2, 6, 2) / 8
    for split, shift in (("train", 0), ("test", 0.01)):
        write_leaf(tmp_path / "in" / split / f"all_data_0_{split}_9.json", x + shift)
    dataset = Dataset(pipelines.partition(tmp_path / "in", tmp_path / "a", server_share=0))
    assert [client["id"] for client in dataset.clients] == CLIENTS
    assert dataset.pools["global_test"]["examples"] == 12
    cells = np.concatenate([dataset.read(1, share=share).inputs["x_1"] for share in SHARES])
    assert sorted(cells) == x[1, :, 1].tolist()
    pooled = pipelines.partition(
        tmp_path / "in", tmp_path / "b", scheme="iid", clients=3, server_share=0
    )
    assert len(Dataset(pooled).clients) == 3


ARFF = r"""% A comment
@RELATION 'my shop'
@attribute 'unit price' REAL
@attribute size {1,2,3}
@attribute note string
@attribute sold {'not yet',yes}
@DATA
3.085, 2, 'it\'s 5%, or so', yes % another comment
922,?,"b",'not yet'
{1 3, 2 c}
"""


def test_arff_gives_dense_and_sparse_rows_and_its_last_attribute_is_the_label(tmp_path):
    (tmp_path / "in.arff").write_text(ARFF)
    (source,) = open_sources(tmp_path / "in.arff", Request())
    (block,) = source.good_blocks()
    assert [block[name].to_pylist() for name in ("unit_price", "size", "note", LABEL)] == [
        [3.085, 922, 0],
        ["2", "", "3"],
        ["it's 5%, or so", "b", "c"],
        ["yes", "not yet", "not yet"],
    ]
    assert source.categorical == ["size"]


@pytest.mark.parametrize("row", ["1,2,a", "1,2,a,yes,{5}", "1,2,'a,yes", "{9 1}", "{0 1}, {5}"])
def test_an_arff_row_that_does_not_fit_is_named_by_its_line(row, tmp_path):
    (tmp_path / "in.arff").write_text(ARFF + row)
    with pytest.raises(InputError, match="line 11: the row is not one value for each"):
        list(open_sources(tmp_path / "in.arff", Request())[0].good_blocks())
