"""Codes, units, lists, years, quotes and spaces are read as they were meant, or are named."""

import datetime
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from keras_models.base.errors import InputError
from keras_models.preprocessing.encoders import Encoder
from pipelines.data.unlabelled import read_unlabelled
from support import files
from support.partitioning import column_of, notes_of, partition, write_columns

ROWS = np.arange(200)
AGES, LDL = 20 + ROWS * 7 % 71, 2 + ROWS * 13 % 41 / 10
FLAGS = {"clients": 1, "server_share": 0}


@pytest.fixture
def read(tmp_path):
    def run(columns, **flags):
        table = {"w": ROWS * 37 % 101 / 4, "y": ROWS % 7 % 2} | columns
        return partition(write_columns(tmp_path / "in.csv", table), **FLAGS | flags)

    return run


@pytest.fixture
def predicted(tmp_path):
    """Reads cells of `v` as `predict` does."""

    def run(dataset, *cells, column="v"):
        file = write_columns(tmp_path / "new.csv", {"w": [1] * len(cells), column: cells})
        return read_unlabelled(file, dataset.manifest)[0][column].to_numpy()

    return run


@pytest.mark.parametrize(
    ("values", "code", "every"),
    [
        (LDL, -999, 12),
        (LDL, -999, 1.4),
        (LDL, -9, 100),
        (LDL, -1, 5),
        (AGES, 999, 5),
        (ROWS % 5 + 1, 99, 4),
        (AGES + 1900, 0, 3),
        (LDL, 12345, 9),
        (ROWS % 50, -1, 7),
        (ROWS % 5 + 1, 9, 7),
    ],
)
def test_a_code_is_missing_however_common_it_is(values, code, every, read, predicted):
    is_code = ROWS % every < 1
    dataset = read({"v": np.where(is_code, code, values)})
    expected = np.float32(np.where(is_code, np.nan, values))
    np.testing.assert_array_equal(column_of(dataset, "v"), expected)
    assert f"{code} in 'v'" in notes_of(dataset) and np.isnan(predicted(dataset, code))
    served = Encoder(dataset.features).encode({"w": [1.0, 1.0], "v": np.float32([code, np.nan])})
    np.testing.assert_array_equal(*served)
    assert code in column_of(read({"v": np.where(is_code, code, values)}, missing_values="v="), "v")


@pytest.mark.parametrize(
    "values", [np.minimum(AGES + 15, 99), ROWS % 3 - 1, ROWS % 2 * 99, ROWS % 3 * AGES]
)
def test_a_real_value_is_no_code(values, read):
    np.testing.assert_array_equal(column_of(read({"v": values}), "v"), values)


@pytest.mark.parametrize("value", [8023.5, -9123.5, -9123])
def test_a_far_value_in_all_of_one_persons_visits_is_no_code(value, read):
    values = np.where(ROWS // 8 == 3, value, LDL)
    dataset = read({"v": values, "patient": ROWS // 8}, group_column="patient")
    np.testing.assert_array_equal(column_of(dataset, "v"), np.float32(values))
    assert not any("missing_values" in feature for feature in dataset.features)


def test_named_codes_hold_in_every_column_or_in_one(read, predicted):
    columns = {
        "v": np.where(ROWS % 2, "ND", LDL),
        "u": ROWS % 9,
        "k": np.array(["nd", "a", "b", "."])[ROWS % 4],
    }
    dataset = read(columns | {"t": ROWS % 8}, missing_values="ND,u=0.0")
    assert [np.isnan(column_of(dataset, name)).sum() for name in "vut"] == [100, 23, 0]
    assert {*column_of(dataset, "k")} == {"", "a", "b"}
    assert np.isnan(predicted(read({"v": columns["v"]}, missing_values="ND"), "nd"))
    with pytest.raises(InputError, match="80 numbers or dates, and 120 cells of other text"):
        read({"v": np.where(ROWS % 5 > 1, "ND", AGES)})
    with pytest.raises(InputError, match="column in --missing_values: 'q'"):
        read({}, missing_values="q=1")


@pytest.mark.parametrize(
    ("labels", "code"), [(LDL, "-99"), (ROWS % 2, "-9"), (ROWS % 2, "."), (ROWS % 2, "NA")]
)
def test_a_label_that_means_missing_stops_the_job_until_it_is_named(labels, code, read):
    columns = {"y": np.where(ROWS % 20 == 3, code, labels)}
    with pytest.raises(InputError, match="--missing_values") as caught:
        read(columns)
    assert "'y'" in str(caught.value) and code in str(caught.value)
    dataset = read(columns, missing_values=code)
    assert (dataset.manifest["examples"], dataset.manifest["rejects"]) == (190, 10)
    assert code not in dataset.classes


def test_labels_in_another_case_are_one_class_unless_case_may_matter(read):
    assert read({"y": np.array(["yes", "no", "Yes", "NO", "yes", "no"])[ROWS % 6]}).classes == [
        "no",
        "yes",
    ]
    assert read({"y": np.array(["AA", "Aa", "aa"])[ROWS % 3]}).classes == ["AA", "Aa", "aa"]


@pytest.mark.parametrize(
    "spellings", [["{} kg"], ["{}kg", "{} KG", "{}", "{} kgs"], ["{} tablets"], ["{} mg/dL"]]
)
def test_a_unit_in_a_cell_is_left_off(spellings, read, predicted):
    dataset = read({"v": [spellings[n % len(spellings)].format(age) for n, age in enumerate(AGES)]})
    np.testing.assert_array_equal(column_of(dataset, "v"), AGES)
    assert predicted(dataset, spellings[0].format(5), 6).tolist() == [5, 6]
    with pytest.raises(InputError, match="'5 lb' is not a finite number in"):
        predicted(dataset, "5 lb")


@pytest.mark.parametrize("column", ["v", "y"])
@pytest.mark.parametrize(
    ("usual", "other"), [("{} kg", "{}0 lb"), ("{}", "{}0 lb"), ("{}.5 C", "{} F"), ("{}.5", "{}%")]
)
def test_mixed_units_are_named(column, usual, other, read):
    cells = [(usual if n % 4 else other).format(age) for n, age in enumerate(AGES)]
    with pytest.raises(InputError, match=rf"in the column '{column}'.*line \d.*line \d"):
        read({column: cells}, task="regression")


def test_percentages_in_one_file_and_plain_targets_in_another_are_refused(tmp_path):
    for name, sign in (("a", "%"), ("b", "")):
        write_columns(
            tmp_path / "in" / f"{name}.csv", {"w": LDL, "y": [f"{n}.5{sign}" for n in AGES]}
        )
    with pytest.raises(InputError, match=r"percentages and plain numbers.*a\.csv.*b\.csv"):
        partition(tmp_path / "in")


def test_each_file_may_write_its_lists_in_its_own_way(tmp_path):
    styles = [
        ["", "cough", "cough|fever", "fever|rash"],
        ["", "Cough", "cough;fever", "fever; rash"],
        ["[]", "['cough']", "['cough', 'fever']", '["fever","rash"]'],
        ["character(0)", "cough", 'c("cough", "fever")', 'c("fever", "rash")'],
        ["", "cough", "cough|fever", "fever, rash", "rash"],
    ]
    for number, cells in enumerate(styles):
        table = {"w": np.arange(len(cells) * 10) + number / 10, "y": cells * 10}
        write_columns(tmp_path / "in" / f"{number}.csv", table)
    dataset = partition(tmp_path / "in", task="multilabel", **FLAGS)
    assert dataset.classes == ["cough", "fever", "rash"]
    rows = dataset.read(0)
    first = rows.rows < 160
    expected = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 1]])[rows.rows[first] % 4]
    np.testing.assert_array_equal(rows.labels[first], expected)


def test_a_short_year_is_no_birth_in_the_future(read, predicted):
    year = datetime.date.today().year
    years = year - 97 + ROWS % 97

    def years_of(days):
        return np.datetime64(0, "D") + days.astype(int).astype("timedelta64[D]")

    cells = [f"15-Mar-{year % 100:02}" for year in years]
    dataset = read({"born": cells})
    assert years_of(column_of(dataset, "born")).tolist() == [datetime.date(y, 3, 15) for y in years]
    assert years_of(predicted(dataset, cells[0], column="born")).item().year == years[0]
    with pytest.raises(InputError, match="may lie in the future, or a century earlier"):
        read({"seen": cells})


@pytest.mark.parametrize("apart", [1, 100])
def test_stray_quotes_are_named_and_a_cell_of_several_lines_is_not(apart, tmp_path):
    lines = [f"{150 + n % 37},n{n},{'ab'[n % 2]}" for n in range(200)]
    lines[20], lines[20 + apart] = '170,"tall,a', '150,x 5",b'
    (file := tmp_path / "in.csv").write_text("\n".join(["height,note,y", *lines]))
    with pytest.raises(
        InputError, match=f"line 22 opens a quote that ends only in line {22 + apart}"
    ):
        partition(file)
    letters = {"y": ROWS % 2, "note": [f"Dear {n}\nwell, then\nyes, {n}" for n in ROWS]}
    assert partition(write_columns(file, letters), text="note").manifest["examples"] == 200


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_spaces_count_where_the_next_token_is_predicted(suffix, tmp_path):
    texts = ["red ", "red", "a big owl  ", "fox\n"]
    file = files.write_table(tmp_path / f"in{suffix}", [["text", "n"], *([t, 1] for t in texts)])
    dataset = partition(file, task="next_token", text="text", **FLAGS)
    assert column_of(dataset, "text").tolist() == texts
    assert read_unlabelled(file, dataset.manifest)[0]["text"].to_pylist() == texts


def test_leafs_next_character_may_be_a_space_or_a_period(tmp_path):
    data = {"u": {"x": [f"line {n}" for n in ROWS], "y": [" .e?"[n % 4] for n in ROWS]}}
    (file := tmp_path / "in.json").write_text(json.dumps({"users": ["u"], "user_data": data}))
    assert partition(file, text="x").classes == [" ", ".", "?", "e"]


def test_arff_may_have_tabs_between_values(tmp_path):
    head = "@relation r\n@attribute v numeric\n@attribute k {'a b',c}\n@attribute y {p,q}\n@data\n"
    kinds = ["c", "'a b'", "'a b'"]
    rows = (f"{age}\t{kinds[n % 3]}\t{'pq'[n % 2]}\n" for n, age in enumerate(AGES))
    (file := tmp_path / "in.arff").write_text(head + "".join(rows))
    assert column_of(partition(file, **FLAGS), "k")[:2].tolist() == ["c", "a b"]


@pytest.mark.parametrize("suffix", ["sav", "dta", "xpt"])
def test_spss_stata_and_sas_files_give_their_labels_and_missing_values(suffix, tmp_path):
    """pyreadstat wrote the files. `v` declares 77 or .a as missing, and `pain` labels only its ends."""
    file = Path(shutil.copy(Path(__file__).parent / "statistical" / f"visits.{suffix}", tmp_path))
    dataset, rows = partition(file, drop="shop", **FLAGS), np.arange(24)
    assert dataset.classes == ["ill", "well"]
    np.testing.assert_array_equal(column_of(dataset, "v"), np.where(rows % 6, rows + 0.5, np.nan))
    assert column_of(dataset, "sex").tolist() == ["male", "female"] * 12
    assert column_of(dataset, "pain").tolist() == (rows % 5 + 1).tolist()
    assert column_of(dataset, "seen").tolist() == (19723 + rows).tolist()
    if suffix != "xpt":
        assert {*column_of(partition(file, numeric="sex", **FLAGS), "sex")} == {1, 2}
        assert "worst" in column_of(partition(file, categorical="pain", **FLAGS), "pain")
    file.write_bytes(file.read_bytes()[:400])
    with pytest.raises(InputError, match=r"is not a whole (SPSS|Stata|SAS) file"):
        partition(file)
