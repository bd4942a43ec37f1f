import numpy as np
import pytest

from pipelines import InputError
from pipelines.data.dataset import Dataset
from pipelines.sites.paths import open_dataset
from support.sites import Federation

MARKER = "zqxmarker"


def agree(federation):
    return open_dataset(federation.kit, {})


def test_sites_agree_on_the_statistics_of_all_their_training_rows(two_sites, tmp_path):
    two_sites["b"] = [row[::-1] for row in two_sites["b"]]
    with Federation(tmp_path, two_sites, label="outcome") as federation:
        dataset = agree(federation)
    at_sites = [Dataset(tmp_path / site / "data" / "0") for site in two_sites]
    (age,) = (feature for feature in dataset.features if feature["column"] == "Age (years)")
    ages = np.concatenate([site.read(0).inputs[age["input"]] for site in at_sites]).astype(float)
    assert (age["mean"], age["scale"]) == pytest.approx((ages.mean(), ages.std()))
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
        dataset = agree(federation)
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
    assert task.settings["mean"] == pytest.approx(ages.mean(axis=0))
    assert task.settings["scale"] == pytest.approx(ages.std(axis=0))
