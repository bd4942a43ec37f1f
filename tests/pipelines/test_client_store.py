import pytest

from keras_models.preprocessing.encoders import Encoder
from pipelines.clients.store import ClientStore, sharing_rows
from pipelines.data.dataset import Dataset
from support import models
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
