"""Who the people of a file are taken to be, in a simulation and at a site."""

import json

import numpy as np
import pytest
from PIL import Image

from keras_models.base.errors import InputError
from pipelines.data.dataset import SHARES
from support import files, partitioning

PEOPLE = np.repeat(np.arange(30), 6)
CODES = [f"K-{7100 + person}" for person in PEOPLE]
NAMES = [f"{['Anna', 'Omar', 'Wei'][person % 3]} Z{'o' * person}g" for person in PEOPLE]


@pytest.fixture
def read():
    return partitioning.partition


@pytest.fixture
def table(tmp_path):
    def write(file="visits.csv", rows=slice(None), **columns):
        columns |= {"bp": (100 + np.arange(180) * 7 % 41).tolist(), "y": (PEOPLE % 2).tolist()}
        cells = list(zip(*columns.values(), strict=True))[rows]
        return files.write_table(tmp_path / file, [list(columns), *cells])

    return write


def people_of(dataset):
    """Returns the person of each row, in the order of the file."""
    pools = [part for pool in dataset.pools.values() for part in pool["parts"]]
    shares = [dataset.read(*range(len(dataset.clients)), *pools, share=share) for share in SHARES]
    rows, people = (np.concatenate([share[field] for share in shares]) for field in (2, 3))
    return people[np.argsort(rows)].tolist()


def features_of(dataset):
    return [feature["column"] for feature in dataset.features]


def notes_of(dataset):
    return " ".join(dataset.manifest["notes"])


BY_FIRST_ROW = (6 * PEOPLE).tolist()


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet", "jsonl"])
def test_a_named_group_is_no_feature_and_its_ids_are_not_stored(suffix, read, table):
    spelled = [code.lower() if row % 2 else code for row, code in enumerate(CODES)]
    dataset = read(table(f"visits.{suffix}", Ref=spelled), group_column="REF", drop="ref")
    assert (features_of(dataset), people_of(dataset)) == (["bp"], BY_FIRST_ROW)
    assert not any(b"-71" in file.read_bytes() for file in dataset.path.rglob("0*.parquet"))


def test_an_npz_names_people_by_an_array_or_a_column(read, tmp_path):
    x = np.c_[np.arange(180) % 17, PEOPLE]
    np.savez(tmp_path / "a.npz", x=x, y=PEOPLE % 2, Who=CODES)
    np.savez(tmp_path / "b.npz", x=x, y=PEOPLE % 2, patient_id=PEOPLE, user=[{}])
    for name, group, columns in (("a", "who", 2), ("a", "X1", 1), ("b", None, 2)):
        dataset = read(tmp_path / f"{name}.npz", group_column=group)
        assert (people_of(dataset), len(dataset.features)) == (BY_FIRST_ROW, columns)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"group_column": "reff"}, "reff"),
        ({"group_column": "y"}, "both --label and --group_column"),
        ({"group_column": "ref", "categorical": "ref"}, "never a feature"),
        ({"group_column": "ref", "text": "ref"}, "never a feature"),
        ({"group_column": "ref"}, "line 2: the row has no person"),
    ],
)
def test_a_group_that_cannot_be_used_is_refused(flags, reason, read, table):
    with pytest.raises(InputError, match=reason):
        read(table(ref=["NA", *CODES[1:]]), **flags)


@pytest.mark.parametrize("site", [None, "north"])
@pytest.mark.parametrize(
    ("columns", "flags", "group"),
    [
        ({"patient": NAMES, "mrn": CODES, "visit_id": range(180)}, {}, "mrn"),
        ({"PatientID": PEOPLE.tolist(), "ref": CODES}, {"drop": "patientid"}, "PatientID"),
        ({"c1": [f"{code}@example.org" for code in CODES]}, {"drop": "c1"}, "c1"),
        ({"first": NAMES, "name": NAMES, "user": PEOPLE // 3}, {"drop": "user"}, "name"),
        ({"forename": PEOPLE % 5 + 2, "surname": PEOPLE % 6}, {}, "forename + surname"),
    ],
)
def test_a_clear_identifier_is_the_group_and_no_feature(columns, flags, group, site, read, table):
    dataset = read(table(**columns), site, **flags)
    assert (dataset.manifest["group"], features_of(dataset)) == (group, ["bp"])
    assert people_of(dataset) == BY_FIRST_ROW
    assert f"person is taken from {group!r}" in notes_of(dataset)


@pytest.mark.parametrize(
    ("columns", "group"),
    [
        ({"ref": CODES}, "ref"),
        ({"id": PEOPLE}, "id"),
        ({"who": NAMES}, "who"),
        ({"mrn": np.arange(180) // 2, "name": NAMES}, "name"),
        ({"mrn": [""] * 6 + CODES[6:]}, "mrn"),
    ],
)
def test_in_doubt_a_site_asks_and_partition_plays_safe(columns, group, read, table):
    file = table(**columns)
    with pytest.raises(InputError, match=f"'{group}'.*--group_column.*--(drop|categorical)"):
        read(file, "north")
    dataset = read(file)
    assert (features_of(dataset), people_of(dataset)) == (["bp"], BY_FIRST_ROW)
    assert repr(group) in notes_of(dataset)


@pytest.mark.parametrize(
    ("flags", "group", "features"),
    [
        ({"group_column": "ref"}, "ref", ["bp"]),
        ({"drop": "ref"}, None, ["bp"]),
        ({"categorical": "ref"}, None, ["ref", "bp"]),
        ({"group_column": "row"}, None, ["ref", "bp"]),
    ],
)
def test_each_flag_settles_a_sites_question(flags, group, features, read, table):
    dataset = read(table(ref=CODES), "north", **flags)
    assert (dataset.manifest["group"], features_of(dataset)) == (group, features)


def test_row_numbers_that_restart_are_left_out_and_move_no_row(read, table):
    ids = {"id": np.arange(180) % 90, "site": ["a"] * 90 + ["b"] * 90}
    with_ids = read(table(**ids), client_column="site")
    without = read(table(site=ids["site"]), client_column="site")
    assert with_ids.manifest["fingerprint"] == without.manifest["fingerprint"]
    assert "identifiers, and are left out: id" in notes_of(with_ids)


def test_a_site_refuses_a_label_that_names_people(read, table):
    with pytest.raises(InputError, match="label 'name' seems to name people"):
        read(table(name=NAMES), "north", label="name")


def test_clients_that_are_people_are_the_group_only_at_a_site(read, table):
    file = table(subject=PEOPLE, hand=["left"] * 18 + ["right"] * 162)
    simulated, flags = read(file, client_column="subject"), {"client_column": "subject"}
    assert not simulated.manifest["group"] and "left" in simulated.features[0]["vocabulary"]
    grouped = read(file, **flags, group_column="subject")
    assert grouped.features[0]["vocabulary"] == ["right"]

    assert people_of(read(file, "north", **flags)) == BY_FIRST_ROW


@pytest.mark.parametrize(
    ("name", "group"), [("patient_{:02}.csv", None), ("{:02}.csv", "file"), ("{:02}.csv", None)]
)
def test_files_may_be_people(name, group, read, table, tmp_path):
    for person in range(30):
        table(f"in/{name.format(person)}", slice(6 * person, 6 * person + 6))
    expected = BY_FIRST_ROW if group or "patient" in name else list(range(180))
    assert people_of(read(tmp_path / "in", "north", group_column=group)) == expected


def test_images_name_people_by_their_folders_or_their_files(read, tmp_path):
    for row in range(24):
        for path in (f"a/{row // 3}/cat/{row:02}.png", f"b/cat/patient{row // 3}_{row:02}.png"):
            path = tmp_path / path.replace("cat", "cat" if row < 12 else "dog")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (2, 2), row).save(path)
    expected = (np.arange(24) // 3 * 3).tolist()
    assert people_of(read(tmp_path / "a", group_column="client", clients=1)) == expected
    assert people_of(read(tmp_path / "b", clients=1)) == expected
    with pytest.raises(InputError, match="holds images, and has no column 'patient'"):
        read(tmp_path / "b", group_column="patient")


def test_people_in_the_test_split_too_are_left_out(read, table, tmp_path):
    table("in/train.csv", slice(153), mrn=CODES)
    table("in/test.csv", slice(153, None), mrn=CODES)
    dataset = read(tmp_path / "in", server_share=0)
    assert "3 rows are left out, since they are of people who also train." in notes_of(dataset)
    assert dataset.pools["global_test"]["examples"] == 24


def test_no_manifest_has_a_value_of_a_few_people(read, table):
    town = ["Tiny"] * 24 + ["Large"] * 156
    dose = np.where(PEOPLE < 4, 7777, 0)
    flags = {"server_share": 0, "test_share": 0.01, "clients": 1}
    dataset = read(table(mrn=CODES, town=town, dose=dose), **flags)
    assert dataset.features[0]["vocabulary"] == ["large"]
    assert (dataset.features[1]["mean"], dataset.features[1]["scale"]) == (0, 0)
    assert "tiny" not in json.dumps(dataset.manifest).lower()
    assert "Rare values of town" in notes_of(dataset) and "in dose are not" in notes_of(dataset)
