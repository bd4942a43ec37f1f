"""A client in another unit or coding is refused, and one that really differs is not."""

import numpy as np
import pytest

from keras_models.base.errors import InputError
from support.partitioning import notes_of, partition, write_columns


def hospital(random, rows=150):
    return {
        "age": random.integers(30, 85, rows),
        "weight": random.normal(76, 13, rows).round(),
        "temp": random.normal(37.1, 0.6, rows).round(1),
        "lab": random.lognormal(0, 0.4, rows).round(2),
        "sex": random.choice(["M", "F"], rows),
        "smoker": random.choice(["yes", "no"], rows),
        "ward": random.choice(["a1", "a2"], rows),
        "cp": random.integers(0, 4, rows),
        "y": random.integers(2, size=rows),
    }


def read(folder, random, changes, odd=("south",), others=("east", "north"), **flags):
    for name in (*others, *odd):
        table = hospital(random)
        if name in odd:
            table |= {column: change(table[column]) for column, change in changes.items()}
        write_columns(folder / "in" / f"{name}.csv", table)
    return partition(folder / "in", client_column="file", **flags)


def words(**spellings):
    return lambda cells: [spellings[cell] for cell in cells]


@pytest.mark.parametrize(
    ("column", "change"),
    [
        ("lab", lambda x: x * 88.4),
        ("lab", lambda x: x / 10),
        ("age", lambda x: x * 12),
        ("weight", lambda x: x * 2.2046),
        ("temp", lambda x: x * 1.8 + 32),
        ("sex", words(M="Male", F="Female")),
        ("sex", words(M="1", F="2")),
        ("smoker", words(yes="Y", no="N")),
        ("smoker", words(yes="tak", no="nie")),
        ("cp", lambda x: x + 1),
        ("y", lambda y: y + 1),
        ("y", lambda y: np.where(y, "yes", "no")),
    ],
)
def test_another_unit_or_coding_is_named_with_its_client(column, change, random, tmp_path):
    with pytest.raises(InputError, match=f"^south seems to have '{column}' in another") as caught:
        read(tmp_path, random, {column: change})
    assert str(caught.value).endswith(f"--may_differ {column}.")
    assert len(partition(tmp_path / "in", client_column="file", may_differ=column).clients) == 3


@pytest.mark.parametrize(("odd", "others"), [("c", "a"), ("cd", "ab")])
def test_a_conflict_needs_no_majority(odd, others, random, tmp_path):
    changes = {"lab": lambda x: x * 18, "sex": words(M="male", F="female")}
    with pytest.raises(InputError, match=r"Convert 'lab' and 'sex'"):
        read(tmp_path, random, changes, odd, others)


@pytest.mark.parametrize(
    "changes",
    [
        {"age": lambda x: x // 9, "weight": lambda x: x / 2.2},  # children
        {"age": lambda x: x / 500, "weight": lambda x: x / 24},  # newborns
        {"lab": lambda x: x * 4, "temp": lambda x: x + 2},  # the very ill
        {"sex": words(M="F", F="F"), "cp": lambda x: np.maximum(x, 2)},
        {"ward": words(a1="b1", a2="b2")},
        {"y": lambda y: y * (np.arange(150) < 20)},
    ],
)
def test_a_real_difference_is_no_conflict(changes, random, tmp_path):
    assert len(read(tmp_path, random, changes).clients) == 3


def test_absent_classes_and_empty_columns_are_said(random, tmp_path):
    dataset = read(tmp_path, random, {"y": lambda y: y * 0, "lab": lambda x: [""] * 150})
    assert "Empty columns: 'lab' at south. Absent classes: '1' at south." in notes_of(dataset)


def test_clients_that_each_have_their_own_scale_agree(random, tmp_path):
    home = np.arange(3000) % 30
    table = {"home": home, "kwh": 1.3**home * random.lognormal(0, 0.2, 3000), "y": home % 3 % 2}
    assert (
        len(partition(write_columns(tmp_path / "in.csv", table), client_column="home").clients)
        == 30
    )
