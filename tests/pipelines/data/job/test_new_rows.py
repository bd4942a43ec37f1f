"""A test row is new: no copy of it trains, this month or next, and no feature is its label."""

import numpy as np
import pytest

from keras_models.base.errors import InputError
from support.partitioning import notes_of, partition, sides_of, write_columns

NAMED = {"client_column": "site"}


def measured(random, rows, sites="abc"):
    numbers = {f"x{n}": random.normal(size=rows).round(2) for n in range(4)}
    return {"site": random.choice([*sites], rows), **numbers, "y": random.integers(2, size=rows)}


def coarse(random, rows):
    """Many rows are equal by chance."""
    cells = {"age": random.integers(40, 60, rows), "sex": random.choice([*"fm"], rows)}
    return {"site": random.choice([*"abc"], rows), **cells, "y": random.integers(2, size=rows)}


def taken(table, rows):
    return {name: cells[rows] for name, cells in table.items()}


@pytest.mark.parametrize("make", [measured, coarse])
@pytest.mark.parametrize("flags", [NAMED, {"drop": "site", "clients": 10}])
def test_next_months_test_holds_none_of_this_months_training_rows(make, flags, random, tmp_path):
    table = make(random, 900)
    trained, tested = sides_of(
        partition(write_columns(tmp_path / "1.csv", taken(table, slice(700))), **flags)
    )
    _, later = sides_of(partition(write_columns(tmp_path / "2.csv", table), **flags))
    assert not trained & later and len(later) > len(tested) > 100


@pytest.mark.parametrize("flags", [NAMED, {"drop": "site", "clients": 10}])
def test_neither_the_order_of_rows_nor_of_columns_moves_a_row(flags, random, tmp_path):
    table, order = measured(random, 500), random.permutation(500)
    shuffled = dict(reversed(taken(table, order).items())) | {"id": np.arange(500)}
    before = sides_of(partition(write_columns(tmp_path / "1.csv", table), **flags))
    after = sides_of(partition(write_columns(tmp_path / "2.csv", shuffled), **flags))
    assert tuple(set(order[list(side)]) for side in after) == before


def test_a_patient_keeps_their_side_when_their_cells_change_and_they_return(random, tmp_path):
    first = measured(random, 300, "a") | {"patient_id": np.arange(300)}
    second = measured(random, 600, "a") | {"patient_id": np.arange(600) % 300}
    (_, tested), (_, later) = (
        sides_of(partition(write_columns(tmp_path / f"{n}.csv", table), **NAMED))
        for n, table in enumerate((first, second))
    )
    assert {row % 300 for row in later} == tested


def test_copies_stay_together_and_those_at_another_client_are_left_out(random, tmp_path):
    table = taken(measured(random, 200, "ab"), np.arange(700) % 200)
    table["site"][600:] = "c"
    dataset = partition(write_columns(tmp_path / "in.csv", table), server_share=0, **NAMED)
    trained, tested = ({row % 200 for row in side} for side in sides_of(dataset))
    assert not trained & tested and len(tested) > 15
    assert "stay on its side of every split: 400." in notes_of(dataset)
    unused = dataset.manifest["unused_examples"]
    assert dataset.manifest["left_out"] == [
        f"{unused} rows are left out, since they copy training rows."
    ]
    shares, people = (dataset.clients[0][key]["test"] for key in ("shares", "people"))
    assert shares == 3 * people


def test_a_test_split_loses_its_copies_and_a_client_of_nothing_else_is_named(random, tmp_path):
    table = measured(random, 330, "ab")
    write_columns(tmp_path / "in" / "train.csv", taken(table, slice(300)))
    write_columns(tmp_path / "in" / "test.csv", taken(table, slice(220, None)))
    dataset = partition(tmp_path / "in", **NAMED)
    assert dataset.pools["global_test"]["examples"] == 30 and "80 rows" in notes_of(dataset)

    trained = sorted(sides_of(dataset)[0])[:40]
    table = taken(table, [*range(300), *trained])
    table["site"][300:] = "c"
    dataset = partition(write_columns(tmp_path / "2.csv", table), unseen_ids="c", **NAMED)
    assert [client["id"] for client in dataset.clients] == ["a", "b"]
    assert "No row is left of c." in notes_of(dataset)


def test_rows_that_are_equal_by_chance_are_all_kept(random, tmp_path):
    table = coarse(random, 2000) | {"ward": random.choice([*"pqrst"], 2000)}
    table["y"] = (table["age"] + random.normal(size=2000) > 50).astype(int)
    dataset = partition(write_columns(tmp_path / "in.csv", table), **NAMED)
    assert not dataset.manifest["unused_examples"]
    assert len(sides_of(dataset)[1]) == pytest.approx(400, rel=0.15)


@pytest.mark.parametrize(("step", "flags"), [(1, NAMED), (20, NAMED), (5, {"clients": 3})])
def test_no_tested_window_overlaps_one_that_trains(step, flags, random, tmp_path):
    texts = ["".join(random.choice([*"abcdefghij"], 2000)) for _ in "abc"]
    places = random.permutation([(n, at) for n in range(3) for at in range(0, 1960, step)])
    table = {"site": places[:, 0], "text": [texts[n][at : at + 40] for n, at in places]}
    file = write_columns(tmp_path / "in.csv", table)
    dataset = partition(file, task="next_token", text="text", **flags)
    trained, tested = (
        {(n, at + offset) for n, at in places[list(side)] for offset in range(40)}
        for side in sides_of(dataset)
    )
    assert not trained & tested and len(tested) > 400 and len(trained) > 3000
    assert "overlap text on the other side" in notes_of(dataset)


def test_one_persons_devices_are_held_out_together_but_restarted_ids_are_not(random, tmp_path):
    people = np.arange(1200) % 12
    table = measured(random, 1200) | {"subject": [f"s{person}" for person in people]}
    table["site"] = [f"{person}-{row // 600}" for row, person in enumerate(people)]
    dataset = partition(write_columns(tmp_path / "1.csv", table), unseen_clients=3, **NAMED)
    trained, _ = sides_of(dataset)
    unseen = dataset.read(*dataset.numbers("unseen")).rows
    assert len(unseen) == 200 and not {*people[unseen]} & {*people[list(trained)]}

    table["site"] = np.arange(1200) // 120
    dataset = partition(write_columns(tmp_path / "2.csv", table), **NAMED)
    assert not dataset.manifest["unused_examples"] and len(dataset.numbers("unseen")) == 2
    assert "each is taken to number its own people" in notes_of(dataset)


GIVEAWAYS = {
    "is_first": lambda y: (y == 0).astype(int),
    "other_code": lambda y: 10 * (y + 1),
    "days_in_icu": lambda y: (y == 1) * np.arange(1, len(y) + 1),
    "again": lambda y: np.where(np.arange(len(y)) == 7, 0, y),
    "discharge_note": lambda y: np.array(["home", "ward", "icu"])[y],
    "date_of_death": lambda y: np.where(
        y == 2, np.datetime64("2020-01-01") + np.arange(len(y)), None
    ),
}


@pytest.mark.parametrize("column", GIVEAWAYS)
def test_a_column_that_gives_the_class_away_is_no_feature_unless_asked_for(
    column, random, tmp_path
):
    table = measured(random, 300) | {"y": random.integers(3, size=300)}
    table["scan"] = np.array(["clear", "spot", "mass"])[table["y"]]  # a perfect test is no copy
    file = write_columns(tmp_path / "in.csv", table | {column: GIVEAWAYS[column](table["y"])})
    dataset = partition(file, **NAMED)
    assert [feature["column"] for feature in dataset.features] == ["x0", "x1", "x2", "x3", "scan"]
    assert f"give the label away, and are left out: {column}." in notes_of(dataset)
    assert partition(file, categorical=column, **NAMED).features[-1]["column"] == column


def test_a_target_in_another_unit_is_no_feature_and_a_good_predictor_is(random, tmp_path):
    hba1c = random.normal(7, 1, 300).round(1)
    table = {"hba1c_ifcc": ((hba1c - 2.15) * 10.93).round(), "hba1c": hba1c}
    with pytest.raises(InputError, match="given away by hba1c_ifcc, twice"):
        partition(write_columns(tmp_path / "1.csv", table | {"twice": 2 * hba1c}), label="hba1c")
    table["glucose"] = (hba1c + random.normal(0, 0.1, 300)).round(2)
    dataset = partition(write_columns(tmp_path / "2.csv", table), label="hba1c")
    assert [feature["column"] for feature in dataset.features] == ["glucose"]


def test_an_id_under_any_name_is_known_by_what_its_rows_share(random, tmp_path):
    people = np.repeat(np.arange(80), 5)
    table = taken(measured(random, 80), people) | {
        "c3": people,
        "bp": random.integers(100, 160, 400),
    }
    dataset = partition(write_columns(tmp_path / "in.csv", table), **NAMED)
    trained, tested = ({*people[list(side)]} for side in sides_of(dataset))
    assert dataset.manifest["group"] == "c3" and tested and not trained & tested
