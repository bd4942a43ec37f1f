import re

import numpy as np
import pyarrow as pa
import pytest

import pipelines
from pipelines.data.dataset import Dataset
from pipelines.data.schema import statistics
from support import files

FEATURE = {"column": "x", "input": "x", "type": "number"}


def fit(values, pieces=3):
    tables = (pa.table({"x": np.float32(piece)}) for piece in np.array_split(values, pieces))
    return statistics.fitted(FEATURE, [statistics.measure(table, FEATURE) for table in tables])


@pytest.mark.parametrize(
    "draw",
    [
        lambda random: random.normal(0, 1, 600),
        lambda random: random.normal(19736, 0.5, 600),
        lambda random: random.lognormal(0, 1.5, 600),
        lambda random: np.arange(600) < 2,
        lambda random: np.r_[np.zeros(590), 0.01, random.uniform(100, 900, 9)],
        lambda random: np.r_[random.normal(1, 0.1, 400), random.normal(900, 1, 200)],
    ],
    ids=["normal", "narrow", "long tail", "rare flag", "mostly zeros", "two groups"],
)
def test_a_column_without_outliers_gets_its_mean_and_deviation(draw, random):
    values = np.float32(draw(random)).astype(float)
    found = fit(values)
    assert found["outliers"] == 0
    assert (found["mean"], found["scale"]) == pytest.approx((values.mean(), values.std()), 1e-9)


@pytest.mark.parametrize(
    "wild", [[99999], [-999] * 20, [3e38], [900, -4000, 30000, 99999]], ids=str
)
@pytest.mark.parametrize("flag", [False, True])
def test_outliers_leave_the_scaling_as_it_is_without_them(wild, flag, random):
    clean = random.random(600) < 0.2 if flag else random.normal(100, 10, 600)
    found, expected = fit(random.permutation(np.r_[clean, wild])), fit(clean)
    assert found["outliers"] == len(wild)
    piece = statistics.measure(pa.table({"x": np.r_[clean, wild]}), FEATURE)
    assert statistics.farthest_outlier([piece]) == pytest.approx(wild[-1])
    assert (found["mean"], found["scale"]) == pytest.approx((expected["mean"], expected["scale"]))


def test_the_statistics_do_not_depend_on_who_holds_which_rows(random):
    values = np.r_[random.normal(5, 3, 300), 1e6, [np.nan] * 7]
    assert fit(np.sort(values), 40) == pytest.approx(fit(values, 1))


def test_a_constant_is_ignored_and_a_few_cells_get_no_range():
    assert not statistics.is_informative(fit([0.1] * 9000))
    assert fit([np.nan] * 50 + [61.5])["mean"] == 0
    assert fit([np.nan] * 50 + [61.5, 70])["high"] is None


def test_the_usual_range_does_not_follow_the_most_extreme_rows(random):
    values = np.sort(random.lognormal(0, 1, 2000))
    closer = np.r_[values[:-2], values[-2:] + np.array([0.01, -0.01])]
    assert [fit(closer)[key] for key in ("low", "high")] == [
        fit(values)[k] for k in ("low", "high")
    ]
    assert np.quantile(values, 0.95) < fit(values)["high"] < values[-5]


def test_an_outlier_is_quoted_to_the_user_and_not_stored(tmp_path, caplog):
    rows = files.clinic_rows(300)
    for row in rows[1:5]:  # so that some are training rows, and too few for a code
        row[1] = "54321"
    file = files.write_csv(tmp_path / "in.csv", rows)
    data = Dataset(pipelines.partition(file, tmp_path / "data", label="outcome", clients=4))
    (note,) = [note for note in data.manifest["notes"] if "far from the rest" in note]
    assert "'Age (years)' has" in note and "54321 in 'Age (years)'" in caplog.text
    assert not re.search(r"\b54321\b", (data.path / "manifest.json").read_text())
    assert data.features[1]["scale"] < 15
