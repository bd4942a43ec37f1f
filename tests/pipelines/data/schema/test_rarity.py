import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from pipelines.data.schema import rarity


def fit(kind, cells, people, pieces=3):
    feature, people = {"column": "x", "input": "x", "type": kind}, np.asarray(people)
    cells = np.float32(cells) if kind == "number" else np.asarray(cells, str)
    measured = [
        rarity.measure(pa.table({"x": cells[rows]}), feature, people[rows], has_group=True)
        for rows in np.array_split(np.arange(len(cells)), pieces)
    ]
    return rarity.fitted(feature, measured, rarity.rows_of_enough_people(people))


@given(st.lists(st.tuples(st.sampled_from("aabbcd"), st.integers(0, 9)), min_size=9, max_size=60))
def test_a_vocabulary_has_the_values_of_five_people(rows):
    common = {v for v, _ in rows if len({person for value, person in rows if value == v}) >= 5}
    assert set(fit("category", *zip(*rows, strict=True))["vocabulary"]) == common


@given(
    st.lists(st.tuples(st.sampled_from([2, 3.5, 9]), st.integers(0, 7)), min_size=1, max_size=20),
    st.sampled_from([0, 100, np.nan]),
)
def test_numbers_are_used_only_if_five_people_differ_from_any_value(rows, usual):
    cells, people = map(np.array, zip(*rows, *((usual, n) for n in range(200)), strict=True))
    present = ~np.isnan(cells)
    fewest = min(len(set(people[present & (cells != value)])) for value in cells[present])
    found = fit("number", cells, people.astype(int))
    assert bool(found["scale"]) == (fewest >= 5) or found["outliers"]
    assert found["scale"] or not found["mean"]


def test_a_rare_flag_is_kept_since_its_mean_is_only_a_count():
    assert fit("number", np.arange(300) < 2, np.arange(300))["scale"] > 0


def test_the_usual_range_does_not_reach_one_person_with_many_rows(random):
    people = np.repeat(np.arange(60), 10)
    cells = np.where(people == 0, 400, random.normal(100, 30, 600))
    assert fit("number", cells, people)["high"] < 300 < fit("number", cells, np.arange(600))["high"]
