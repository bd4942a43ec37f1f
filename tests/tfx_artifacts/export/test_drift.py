import numpy as np
import pyarrow as pa
import pytest

import pipelines
from pipelines.data.schema import statistics
from support import files
from tfx_artifacts.export import drift

COLUMNS = {
    "age": lambda random, n: random.normal(55, 9, n),
    "percent": lambda random, n: random.uniform(0, 100, n),
    "income": lambda random, n: random.lognormal(10, 1, n),
    "flag": lambda random, n: random.random(n) < 0.02,
    "dose": lambda random, n: np.where(random.random(n) < 0.6, np.nan, random.normal(2, 1, n)),
    "sex": lambda random, n: random.choice(["M", "F", "4"], n),
    "town": lambda random, n: random.zipf(1.5, n).astype(str),
}


def cells_of(name, rows, seed):
    cells = COLUMNS[name](np.random.default_rng(seed), rows)
    return cells.astype(object if cells.dtype.kind == "U" else np.float32)


def trained(name):
    cells = cells_of(name, 800, 0)
    feature = {"column": name, "input": name}
    feature["type"] = "category" if cells.dtype == object else "number"
    return statistics.fitted(feature, [statistics.measure(pa.table({name: cells}), feature)])


@pytest.mark.parametrize("name", COLUMNS)
def test_rows_like_the_training_rows_draw_no_warning_however_few(name):
    feature = trained(name)
    for seed, rows in enumerate([1, 2, 5, 30, 3000] * 10, 1):
        assert not list(drift.differences(feature, cells_of(name, rows, seed)))


@pytest.mark.parametrize(
    ("name", "change", "warning"),
    [
        ("age", lambda cells: cells * 12, "has 100 of 100 values outside its usual range"),
        ("age", lambda cells: cells[:1] * 12, "has 1 of 1 values far outside"),
        ("age", lambda cells: np.r_[cells, 999], "has 1 of 101 values far outside"),
        ("age", lambda cells: cells * np.nan, "is missing in 100 of 100 rows, against 0% in"),
        ("dose", lambda cells: cells * np.nan, "is missing in 100 of 100 rows"),
        ("percent", lambda cells: cells / 100, "has values of about 0.5"),
        ("income", lambda cells: cells / 1000, "has values of about"),
        ("sex", lambda _: np.array(["Male", "m ", "4.0"]), "category in 1 of 3 rows: 'Male'."),
        ("town", lambda cells: cells + "x", "has an unknown category in 100 of 100 rows"),
    ],
)
def test_a_changed_column_draws_one_warning(name, change, warning):
    (found,) = drift.differences(trained(name), change(cells_of(name, 100, 1)))
    assert warning in found and name in found


def test_an_export_without_statistics_still_notices_an_empty_column():
    feature = {"column": "a", "input": "a", "type": "number", **dict.fromkeys(drift.KEYS)}
    assert list(drift.differences(feature, np.float32([np.nan, 1e9]))) == []
    assert len(list(drift.differences(feature, np.float32([np.nan] * 2)))) == 1
    counts = drift.DriftCounter([feature]).count({"a": np.float32([np.nan, 1e9])})
    assert counts == {("a", "missing"): 1}


def test_predict_warns_of_just_the_columns_that_changed(routed_model, tmp_path, caplog):
    header, *rows = files.clinic_rows(60, seed=1)
    changed = [[a, age, "", ward.replace("east", "E"), e] for a, age, _, ward, e in rows]
    found = ["The column 'dose'", "The column 'ward'", "Like no client"]
    for own, expected in ((rows, []), (changed, found)):
        file = files.write_csv(tmp_path / "in.csv", [header, *own])
        pipelines.predict(routed_model, file, tmp_path / "out.csv")
        warnings = [one.getMessage() for one in caplog.records if one.levelname == "WARNING"]
        assert [" ".join(warning.split()[:3]) for warning in warnings] == expected
