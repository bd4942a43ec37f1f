import json

import numpy as np
import pytest

from keras_models.base.errors import InputError
from tfx_artifacts.store import arrays, folders


def test_a_folder_appears_only_when_whole(tmp_path):
    with folders.new_folder(tmp_path / "out") as draft:
        (draft / "file").write_text("whole")
        assert not (tmp_path / "out").exists()
    assert (tmp_path / "out" / "file").read_text() == "whole"


def test_an_interrupted_write_leaves_nothing_not_even_its_parents(tmp_path):
    with (
        pytest.raises(KeyboardInterrupt),
        folders.new_folder(tmp_path / "a" / "b" / "out") as draft,
    ):
        (draft / "file").write_text("half")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_a_newer_format_is_refused(tmp_path):
    folders.write_manifest(tmp_path, "run", {"version": 99})
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        folders.read_manifest(tmp_path, "run")


def test_arrays_return_by_name_and_damage_is_reported(tmp_path):
    path = tmp_path / "state.npz"
    arrays.save(path, {"a": (np.ones(2), np.zeros(3)), "b": np.int32(7)})
    assert arrays.load(path, {"b": None}) == {"b": 7}
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="damaged"):
        arrays.load(path, {"b": None})


def test_files_that_share_a_store_hold_only_the_names_of_its_arrays(tmp_path, random):
    big, store, path = random.normal(size=5000), tmp_path / "frozen.npz", tmp_path / "a.npz"
    arrays.save_store(store, [big, big.copy()])
    arrays.save(path, {"frozen": [big, big], "own": big[:3]}, store)
    assert path.stat().st_size + store.stat().st_size < 1.1 * big.nbytes
    found = arrays.load(path, {"frozen": [None, None], "own": None}, store)
    assert [*map(list, [*found["frozen"], found["own"]])] == [*map(list, [big, big, big[:3]])]
    store.write_bytes(store.read_bytes().replace(big[9].tobytes(), bytes(8)))
    with pytest.raises(InputError, match=r"frozen\.npz"):
        arrays.load(path, {"frozen": [None]}, store)


def test_json_is_indented_but_for_whole_numbers_and_long_collections(tmp_path):
    small = {"é\n": [1.5, None, True, {}, [], ("a", {2: "[\n1]"})], None: {"b": False}}
    folders.write_json(file := tmp_path / "file.json", small)
    assert file.read_text() == json.dumps(small, indent=1, ensure_ascii=False) + "\n"
    large = {"counts": [1, 2], "clients": {str(n): {"score": n / 2} for n in range(1001)}}
    folders.write_json(file, large)
    assert folders.read_json(file) == large and len(file.read_text().splitlines()) == 4
    with pytest.raises(ValueError, match="not JSON compliant"):
        folders.write_json(file, {"score": [float("nan")]})
