import numpy as np
import pytest

import pipelines
from keras_models.preprocessing.encoders import Encoder, WindowEncoder
from pipelines.clients.store import ClientStore, sharing_rows
from pipelines.data.dataset import Dataset
from support import files, models
from tff_algos import runtime


def store_of(path):
    dataset = Dataset(path)
    store = ClientStore(dataset, Encoder(dataset.features), path, cache_megabytes=64, cohort_size=3)
    return store.with_members(lambda rows, id: {"rows": rows})


def test_runs_share_rows_only_on_one_dataset_and_inside_the_block(clinics, digits):
    def rows(path):
        return store_of(path).load(runtime.ClientHandle(0, "rows"))

    with sharing_rows():
        first = rows(clinics)
        assert rows(clinics) is first
        assert rows(digits)[0].shape[1:] != first[0].shape[1:]
    assert rows(clinics) is not first


@pytest.mark.parametrize("data", ["clinics", "digits"])
def test_reading_ahead_caches_the_same_bits(data, request, monkeypatch):
    path, handles = (
        request.getfixturevalue(data),
        [runtime.ClientHandle(n, "member") for n in (4, 0)],
    )
    expected, store = [*map(store_of(path).load, handles)], store_of(path)
    with runtime.serving(store, None), runtime.reading_ahead(handles):
        pass
    monkeypatch.setattr(Dataset, "read", None)
    models.assert_same([*map(store.load, handles)], expected)


def test_every_window_of_a_text_has_its_rows_person(tmp_path):
    rows = [[f"p{row // 2}", "ab" * (1 + row % 7)] for row in range(40)]
    file = files.write_csv(tmp_path / "in.csv", [["author", "text"], *rows])
    flags = {"task": "next_token", "text": "text", "group_column": "author", "clients": 1}
    dataset = Dataset(pipelines.partition(file, tmp_path / "data", **flags))
    encoder = WindowEncoder([{**dataset.features[0], "tokenizer": {"length": 4}}])
    store = ClientStore(dataset, encoder, tmp_path, cache_megabytes=1, cohort_size=1)
    numbers = dataset.read(0).rows
    windows = [len(rows[row][1]) // 4 + 1 for row in numbers]  # with the token that ends a text
    (x, _), people = store.load(runtime.ClientHandle(0, "rows_with_people"))
    assert people.dtype == np.int32 and len(people) == len(x)
    assert people.numpy().tolist() == [*np.repeat(numbers // 2 * 2, windows)]
