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


def test_equal_numbers_are_one_category_unless_the_vocabulary_tells_them_apart():
    def places(vocabulary, cells):
        encoder = Encoder([{"input": "c", "type": "category", "vocabulary": vocabulary}])
        hot = encoder.encode({"c": np.array(cells)}).numpy()
        return [row.argmax() if row.any() else None for row in hot]

    cells = ["4.0", " 4.00", "40", "0.50", "-1", "007", "7", "400.0"]
    assert places(["4", "40", "0.5", "-1.0", "007"], cells) == [0, 0, 1, 2, 3, 4, None, None]
    assert places(["4", "4.0"], ["4", "4.0"]) == [0, 1]


def test_each_column_has_its_own_categories_codes_and_rule_for_zeros():
    vocabularies = {"a": ["4", ""], "b": ["4.0", "4", "9", ""], "c": ["é", "4"]}
    features = [{"input": n, "type": "category", "vocabulary": v} for n, v in vocabularies.items()]
    features[0]["missing_values"] = ["9", "N/A"]
    cells = np.array(["4.0", "9", "9.0", " n/a", "é"], object)
    assert Encoder(features).encode_stored(dict.fromkeys("abc", cells)).numpy().tolist() == [
        [1, 0, 1, 0, 0, 0, 0, 1],
        [0, 1, 0, 0, 1, 0, 0, 0],
        [0, 0, 0, 0, 0, 0, 0, 0],
        [0, 1, 0, 0, 0, 0, 0, 0],
        [0, 0, 0, 0, 0, 0, 1, 0],
    ]
