"""The migration, on the files that each release wrote."""

import dataclasses
import json

import pytest

from pipelines.data.dataset import Dataset
from pipelines.data.options import PartitionOptions
from pipelines.options.registry import load_method
from pipelines.options.training import TrainOptions
from support import processes
from tff_algos.options.local import LocalOptions
from tfx_artifacts.store import folders, upgrade

SETS = sorted((processes.ROOT / "tests" / "stored").iterdir(), key=lambda path: int(path.name))
FIRST, NEWEST = SETS[0], SETS[-1]


def names_of(*classes):
    return {field.name for options in classes for field in dataclasses.fields(options)}


def keys_of(content, path=""):
    """Lists the paths of all keys, other than those that are checksums or clients' ids."""
    if isinstance(content, list):
        return {key for item in content for key in keys_of(item, path)}
    if not isinstance(content, dict) or path.endswith(("sha256/", "scores/", "environment/")):
        return set()
    inner = (keys_of(value, f"{path}{key}/") for key, value in content.items())
    return {path + key for key in content}.union(*inner)


@pytest.mark.parametrize("stored", SETS[:-1], ids=lambda path: path.name)
@pytest.mark.parametrize(
    ("kind", "folder"),
    [
        ("dataset", "data"),
        ("run", "private"),
        ("run", "personal"),
        ("run", "routed"),
        ("checkpoint", "private/checkpoints/0000002"),
        ("ledger", "private/privacy"),
        ("export", "model/1/assets.extra"),
    ],
)
def test_an_old_manifest_gets_every_key_of_a_new_one(stored, kind, folder):
    old, new = (folders.read_manifest(root / folder, kind) for root in (stored, NEWEST))
    only_for_notes = {"features/outliers"}
    assert keys_of(new) - keys_of(old) <= only_for_notes
    assert old["version"] == upgrade.VERSIONS[kind]
    written = json.loads((stored / folder / "manifest.json").read_text())
    assert all(old[key] == written[key] for key in ("fingerprint", "sha256") if key in written)


@pytest.mark.parametrize("stored", SETS, ids=lambda path: path.name)
def test_every_stored_dataset_and_run_gets_every_option_of_today(stored):
    """A new option fails this until the migration says what earlier runs did."""
    dataset = folders.read_manifest(stored / "data", "dataset")
    assert names_of(PartitionOptions) <= dataset["options"].keys()
    for run in ("private", "personal", "routed"):
        options = folders.read_manifest(stored / run, "run")["options"]
        classes = TrainOptions, LocalOptions, load_method(options["method"]).options_class
        assert names_of(*classes) <= options.keys()


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({"distill_epochs": 6}, {"distill_scale": "full"}),
        ({"distill_epochs": 6, "distill_scale": "search"}, {"distill_scale": "search"}),
        ({"entropy_bonus": 0.8}, {"served_gates": 0}),
    ],
)
def test_a_missing_option_says_what_the_run_did_and_not_todays_default(written, expected):
    manifest = json.loads((FIRST / "private" / "manifest.json").read_text())
    manifest["options"] |= written
    assert upgrade.upgraded("run", manifest)["options"].items() >= expected.items()


@pytest.mark.parametrize("stored", SETS[6:], ids=lambda path: path.name)
def test_adapt_changed_the_training_only_before_version_8(stored):
    written = json.loads((stored / "routed" / "manifest.json").read_text())
    options = upgrade.upgraded("run", written)["options"]
    assert options["adapt"] and bool(options["logit_adjustment"]) == (written["version"] < 8)


@pytest.mark.parametrize("stored", SETS[:4], ids=lambda path: path.name)
def test_an_earlier_dataset_has_a_person_a_row_and_passes_no_outlier_on(stored):
    dataset = Dataset(stored / "data")
    assert all(client["people"] == client["shares"] for client in dataset.clients)
    assert (dataset.read(0).people == dataset.read(0).rows).all()
    assert ("clients_split_together" in dataset.manifest) == (stored == FIRST)
    for features in (dataset.features, folders.read_manifest(stored / "routed", "run")["features"]):
        assert not any("farthest_outlier" in feature for feature in features)


def test_a_file_for_each_client_holds_the_same_rows_as_a_pack():
    apart, packed = (Dataset(stored / "data") for stored in SETS[8:10])
    assert (apart.manifest["packs"], packed.manifest["packs"]) == ([], [[0, 3]])
    for part in range(6):
        (old,), (new,) = apart.row_groups(part), packed.row_groups(part)
        assert old.schema == new.schema and str(old.to_pydict()) == str(new.to_pydict())  # has NaN


def test_a_first_summary_gets_its_trivial_score_under_todays_name():
    file = FIRST / "personal" / "summary.json"
    written, summary = folders.read_json(file), folders.read_result(file)
    assert summary["trivial"] == {"accuracy": written["majority_accuracy"]}
    assert "majority_accuracy" not in json.dumps(summary)
    assert (summary["task"], summary["kept_round"]) == ("classification", 2)


def test_both_shapes_of_a_version_1_comparison_come_out_alike():
    first, second = (folders.read_result(s / "comparison" / "comparison.json") for s in SETS[:2])
    assert first.keys() == second.keys()
    assert (first["metric"], first["worst_tenth_metric"]) == ("macro_f1", "accuracy")
    assert first["verdict"] is None and second["verdict"]


@pytest.mark.parametrize(
    ("content", "reason"),
    [([], "damaged"), ({}, "damaged"), ({"version": 1}, "damaged"), ({"version": 99}, "Upgrade")],
)
def test_a_damaged_or_newer_summary_is_refused(content, reason, tmp_path):
    folders.write_json(tmp_path / "summary.json", content)
    with pytest.raises(folders.InputError, match=reason):
        folders.read_result(tmp_path / "summary.json")
