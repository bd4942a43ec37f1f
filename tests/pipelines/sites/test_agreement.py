import shutil

import numpy as np
import pytest

from pipelines import InputError
from pipelines.data.dataset import Dataset
from pipelines.sites.paths import open_dataset
from support import files
from support.sites import READING, Federation
from tff_algos.runtime.backends.sites import wire

MARKER = "zqxmarker"


def agree(federation, **options):
    return open_dataset(federation.kit, {"method": "fedavg", **options})


def test_sites_agree_on_the_statistics_of_all_their_training_rows(two_sites, tmp_path):
    two_sites["b"] = [row[::-1] for row in two_sites["b"]]
    with Federation(tmp_path, two_sites, label="outcome") as federation:
        dataset = agree(federation)
    at_sites = [Dataset(tmp_path / site / "data" / "0") for site in two_sites]
    (age,) = (feature for feature in dataset.features if feature["column"] == "Age (years)")
    ages = np.concatenate([site.read(0).inputs[age["input"]] for site in at_sites]).astype(float)
    assert (age["mean"], age["scale"]) == pytest.approx((ages.mean(), ages.std()), rel=0.01)
    labels = np.concatenate([site.read(0).labels for site in at_sites])
    assert dataset.label_counts().tolist() == np.bincount(labels).tolist()
    assert dataset.classes == ["ill", "well"]
    assert [client["id"] for client in dataset.clients] == ["a", "b"]
    with pytest.raises(InputError, match="never leave"):
        dataset.read(0)


def test_nothing_that_four_rows_hold_leaves_a_site_even_in_an_error(two_sites, tmp_path):
    for row in two_sites["a"][1:5]:
        row[2:] = MARKER, MARKER
    header, *rows = two_sites["b"]
    two_sites["c"] = [header, *([f"{MARKER}{n}", *row[1:]] for n, row in enumerate(rows))]
    with Federation(tmp_path, two_sites, label="outcome") as federation:
        with pytest.raises(InputError, match=r"^c seems to have 'Age \(years\)' in another coding"):
            agree(federation)
        dataset = agree(federation, min_sites=2)
    assert sorted(dataset.sites) == ["a", "b"]
    assert "'Age (years)' as number" in (tmp_path / "c" / "messages.csv").read_text()
    stored = [path.read_bytes() for path in federation.kit.rglob("*.json")]
    assert stored and not any(MARKER.encode() in content for content in stored)
    assert not any(MARKER.encode() in answer for _, answer in federation.answers)


def test_a_site_that_lacks_a_column_is_told_so_and_the_others_go_on(two_sites, tmp_path):
    two_sites["c"] = [row[1:] for row in two_sites["b"]]
    with Federation(tmp_path, two_sites, label="outcome") as federation:
        assert sorted(agree(federation).sites) == ["a", "b"]
    assert "it lacks the column 'Age (years)'" in (tmp_path / "c" / "messages.csv").read_text()


def test_sites_pool_the_mean_and_scale_of_a_regression_target(two_sites, tmp_path):
    with Federation(tmp_path, two_sites, label="Age (years)", task="regression") as federation:
        task = agree(federation).task
    at_sites = [Dataset(tmp_path / site / "data" / "0") for site in two_sites]
    ages = np.concatenate([site.read(0).labels for site in at_sites]).astype(float)
    assert task.settings["mean"] == pytest.approx(ages.mean(axis=0), rel=0.01)
    assert task.settings["scale"] == pytest.approx(ages.std(axis=0), rel=0.01)


def test_the_same_files_give_the_same_dataset_and_deleted_rows_are_gone(two_sites, tmp_path):
    with Federation(tmp_path, two_sites, label="outcome") as federation:
        first = agree(federation).manifest
        shutil.rmtree(federation.kit / "datasets")
        assert agree(federation).manifest == first
        files.write_csv(tmp_path / "a.csv", two_sites["a"][:61])
        assert agree(federation).manifest["examples"] == first["examples"] - 60


def test_the_clients_inside_a_site_are_not_named(tmp_path):
    header, *rows = files.clinic_rows(400)
    rows = [[f"{MARKER}{row[0]}", *row[1:]] for row in rows]
    sites = {"a": [header, *rows[:200]], "b": [header, *rows[200:]]}
    with Federation(tmp_path, sites, **READING, unseen_clients=2) as federation:
        parties = {party["id"]: party for party in agree(federation).clients}
    assert parties["a/unseen"]["clients"] == 2 and parties["b"]["clients"] > 2
    assert not any(MARKER.encode() in answer for _, answer in federation.answers)


def test_a_site_is_measured_under_one_schema_only(two_sites, tmp_path):
    with Federation(tmp_path, two_sites, label="outcome") as federation:
        agree(federation)
        sent = (wire.decode(content) for _, content in federation.requests if b"measure" in content)
        request = next(request for request in sent if request["kind"] == "measure")
        request["body"]["schema"][1].pop()
        answer = wire.decode(federation.ask("a", wire.encode(request), 0, None))
    assert "second schema" in answer["refused"]


def test_a_site_that_hides_its_terms_adds_nothing_to_a_cell_that_only_it_has(two_sites, tmp_path):
    for site, (header, *rows) in two_sites.items():
        flags = ([int(site == "b" and n % 3 == 0), *row] for n, row in enumerate(rows))
        two_sites[site] = [["flag", *header], *flags]
    for row in two_sites["b"][1:13]:
        row[-1] = "other"
    with Federation(tmp_path, two_sites, label="outcome") as federation:
        plain = agree(federation)
        federation.start("b", require_secure_sum=True)
        hidden = agree(federation)
    assert hidden.manifest["hidden_sites"] == ["b"] and hidden.classes == ["ill", "other", "well"]
    assert plain.features[0]["scale"] > 0 and hidden.features[0]["scale"] == 0
    (party,) = (party for party in hidden.clients if party["id"] == "b")
    assert plain.label_counts()[1] <= 12 < party["shares"]["main"] // 3 == hidden.label_counts()[1]
    for key in ("mean", "scale"):
        assert hidden.features[1][key] == pytest.approx(plain.features[1][key], rel=0.01)


def test_for_a_private_run_a_site_tells_only_its_outline(two_sites, tmp_path):
    with Federation(tmp_path, two_sites, label="outcome") as federation:
        dataset = agree(federation, epsilon=1)
        before = {answer for _, answer in federation.answers if b"fingerprint" not in answer}
        files.write_csv(tmp_path / "a.csv", two_sites["a"][:41])
        federation.answers.clear()
        agree(federation, epsilon=1)
    assert {answer for _, answer in federation.answers if b"fingerprint" not in answer} == before
    assert not any(b"east" in answer or b"parties" in answer for _, answer in federation.answers)
    assert "mean" not in dataset.features[0] and not dataset.label_counts().any()


def test_a_header_that_is_a_row_stops_the_site(tmp_path):
    rows = [["unknown", "east", "ill"], *([n, "west", ("ill", "well")[n % 2]] for n in range(40))]
    with pytest.raises(InputError, match="header"), Federation(tmp_path, {"a": rows}, label="ill"):
        pass
