import numpy as np
import pyarrow as pa
import pytest

from pipelines.data.schema import statistics
from pipelines.sites import cells

FEATURE = {"input": "x", "type": "number"}
COLUMNS = {
    "ages": lambda random, n: random.normal(55, 10, n).round(),
    "long tail": lambda random, n: random.lognormal(0, 1.5, n),
    "days": lambda random, n: random.normal(19000, 30, n),
    "tiny": lambda random, n: random.normal(0, 1e-20, n),
    "flag": lambda random, n: random.random(n) < 0.97,
    "constant": lambda random, n: np.full(n, 0.1),
    "sentinel": lambda random, n: np.where(np.arange(n) % 40, random.normal(36.6, 0.5, n), 1e36),
}


def summed(by_site, keys=None):
    groups = [cells.grouped(values, np.arange(len(values))) for values in by_site]
    keys = np.unique(np.concatenate(groups)["key"]) if keys is None else keys
    terms = [cells.in_bins(bins, keys) for bins in groups]
    sums = sum(term.rows[:, None] * term.moments for term in terms)
    return cells.from_sums(keys, sum(term.rows for term in terms), sums)


@pytest.mark.parametrize("name", COLUMNS)
def test_the_sums_fit_a_column_as_its_pooled_rows_do(name):
    values = COLUMNS[name](np.random.default_rng(0), 1200).astype(np.float32)
    pooled = statistics.fitted(FEATURE, [statistics.measure(pa.table({"x": values}), FEATURE)])
    fitted = statistics.fitted(FEATURE, [(summed(np.split(values, 3)), 0)])
    usual = values[values < 1e30].astype(float)
    assert fitted["scale"] == pytest.approx(usual.std(), rel=0.1, abs=1e-30)
    assert fitted["outliers"] == len(values) - len(usual)
    assert fitted["mean"] == pytest.approx(pooled["mean"], abs=0.03 * pooled["scale"])
    for end in ("low", "high"):  # which may be the edge of the next bin
        assert fitted[end] == pytest.approx(pooled[end], abs=0.7 * pooled["scale"])


@pytest.mark.parametrize("usual", [[0] * 60, [0] * 30 + [1] * 30])
def test_the_values_of_four_people_change_nothing_however_many_rows_they_have(usual):
    people = np.concatenate([np.arange(60), np.repeat(np.arange(60, 64), 10)])
    first, second = (
        cells.grouped(np.concatenate([usual, np.repeat(planted, 10)]), people)
        for planted in ([1.1, 1.1, 37.2, 0.4], [1.2, 5, 5, 80])
    )
    assert first.tolist() == second.tolist() and first["count"].sum() == 60


def test_the_moments_of_a_small_group_do_not_give_its_values():
    first, second = (
        cells.grouped(np.array(ages, float), np.arange(5))
        for ages in ([65, 65, 65, 65, 75], [64, 64, 65, 68, 74])
    )
    assert first.tolist() == second.tolist()


def test_a_total_minus_its_cells_tells_nothing_of_a_rare_cell():
    codes, people = np.repeat([0, 1, 2], [20, 9, 12]), np.r_[:29, [29, 30, 31] * 4]
    kept = cells.tally(codes, people, 3).without(np.zeros(3, bool), len(codes))
    assert kept.rows.tolist() == [32, 9, 0]


def test_a_group_outside_the_shared_bins_joins_the_nearest_unless_it_is_an_outlier():
    ages = np.repeat(np.arange(20.0, 80), 5)
    bins = summed([np.r_[ages, [9999] * 5]], statistics.keys_of(np.array([0, 40.0, 50.0])))
    assert statistics.mean_and_deviation(bins) == pytest.approx((ages.mean(), ages.std()))
    assert 0 not in bins["key"]
