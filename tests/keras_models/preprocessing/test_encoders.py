import numpy as np

from keras_models.preprocessing.encoders import Encoder


def test_a_table_becomes_standard_numbers_missing_flags_and_one_hots():
    encoder = Encoder(
        [
            {"input": "a", "type": "number", "mean": 10.0, "scale": 2.0, "flag_missing": True},
            {"input": "c", "type": "category", "vocabulary": ["red", ""]},
            {"input": "b", "type": "number", "mean": 1.0, "scale": 0.0, "flag_missing": False},
            {"input": "d", "type": "category", "vocabulary": []},
        ]
    )
    cells = {"a": np.float32([14, np.nan, np.inf]), "b": np.float32([5, np.nan, 1])}
    found = encoder.encode({**cells, "c": np.array([" Red", "", "new"]), "d": np.array(["x"] * 3)})
    assert found.numpy().tolist() == [[2, 0, 0, 1, 0], [0, 0, 1, 0, 1], [10, 0, 0, 0, 0]]
    assert encoder.shape == (5,)
