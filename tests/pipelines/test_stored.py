"""What earlier versions wrote must open, and damage to any of it must be found."""

import json
import re
import shutil
from pathlib import Path

import pytest

import pipelines
from pipelines.data.dataset import Dataset
from pipelines.runs.run import Run
from support import files, processes
from tfx_artifacts.export.saved_model import Export
from tfx_artifacts.store import folders

SETS = sorted((processes.ROOT / "tests" / "stored").iterdir())
MANIFESTS = {
    "dataset": ("data", "inspect data"),
    "run": ("personal", "train data --out personal --resume"),
    "checkpoint": ("personal/checkpoints/0000002", "train data --out personal --resume"),
    "ledger": ("private/privacy", "export private --out other"),
    "export": ("model/1/assets.extra", "predict model rows.csv --out new.csv"),
}


def cut(content):
    return content[: len(content) // 2]


def flipped(content):
    """One bit. In text, that of a number's first digit, so that it may still parse."""
    digits = [found.start() for found in re.finditer(rb"(?<=[ ,[])\d", content)]
    at = digits[len(digits) // 2] if content.isascii() else len(content) // 8
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.fixture
def newest(tmp_path):
    return shutil.copytree(SETS[-1], tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("stored", SETS, ids=lambda path: path.name)
def test_what_each_version_wrote_still_evaluates_resumes_and_predicts(stored, tmp_path):
    here = shutil.copytree(stored, tmp_path / "copy")
    for run in filter(Path.exists, (here / "personal", here / "routed")):
        before = json.loads((run / "summary.json").read_text())
        after = pipelines.evaluate(run)
        assert after["weights_sha256"] == before["weights_sha256"]
        assert after["accuracy_by_client"] == before["accuracy_by_client"]

    pipelines.export(here / "private", here / "again")
    for model in ("model", "again"):
        found = pipelines.predict(here / model, here / "rows.csv", here / f"{model}.csv")
        pairs = zip(files.read_csv(found), files.read_csv(here / "predictions.csv"), strict=True)
        for new, old in pairs:
            assert new["label"] == old["label"]
            assert float(new["probability"]) == pytest.approx(float(old["probability"]), abs=1e-4)

    resumed = pipelines.train(here / "data", here / "private", resume=True, rounds=3)
    assert (resumed["rounds"], resumed["privacy"]["releases"]) == (3, 3 + 3)


@pytest.mark.parametrize("kind", MANIFESTS)
def test_todays_version_has_a_fixture_and_a_newer_one_is_refused(kind, newest, refused):
    folder, command = MANIFESTS[kind]
    manifest = json.loads((path := newest / folder / "manifest.json").read_text())
    assert manifest["version"] == folders.VERSIONS[kind]
    path.write_text(json.dumps({**manifest, "version": manifest["version"] + 1}))
    assert "Upgrade fedweave" in refused(command)


@pytest.mark.parametrize("damage", [cut, flipped])
def test_a_damaged_checkpoint_or_state_gives_way_to_the_checkpoint_before(damage, newest):
    run = newest / "personal"
    of_last = [*run.glob("checkpoints/0000002/*"), *run.glob("clients/*/*-2-*")]
    assert len(of_last) == 4 + 2 and Run(run).checkpoint_to_resume().round == 2
    for path in of_last:
        path.write_bytes(damage(content := path.read_bytes()))
        assert Run(run).checkpoint_to_resume().round == 1, path
        path.write_bytes(content)


@pytest.mark.parametrize("damage", [cut, flipped])
@pytest.mark.parametrize(
    ("pattern", "command"),
    [
        ("data/*.json", "train data --out new --method fedavg"),
        ("personal/[!s]*.json", "train data --out personal --resume"),
        ("personal/*.npz", "train data --out personal --resume"),
        ("personal/*.npz", "export personal --out new --client 007"),
        ("personal/checkpoints/0000000/*", "train data --out personal --resume"),
        ("private/privacy/*", "train data --out private --resume"),
        ("model/1/assets.extra/*.json", "predict model rows.csv --out new.csv"),
        ("model/1/saved_model.pb", "predict model rows.csv --out new.csv"),
        ("model/1/variables/*", "predict model rows.csv --out new.csv"),
    ],
)
def test_any_other_damaged_file_is_named(pattern, command, damage, newest, refused):
    paths = list(newest.glob(pattern))
    assert paths
    for path in paths:
        path.write_bytes(damage(content := path.read_bytes()))
        message = refused(command)
        assert "damaged" in message and pattern.partition("/")[0] in message, path
        path.write_bytes(content)


@pytest.mark.parametrize("damage", [cut, flipped])
def test_a_damaged_part_or_summary_is_found_on_reading(damage, newest):
    for path in (newest / "data/parts/0000/0000000.parquet", newest / "private/summary.json"):
        path.write_bytes(
            cut(path.read_bytes()) if path.suffix == ".json" else damage(path.read_bytes())
        )
    with pytest.raises(pipelines.InputError, match=r"0\.parquet is missing or damaged"):
        Dataset(newest / "data").read(0)
    with pytest.raises(pipelines.InputError, match=r"summary\.json is missing or damaged"):
        pipelines.inspect(newest / "private")


def test_a_damaged_export_is_not_passed_over_for_an_older_one(newest):
    second = shutil.copytree(newest / "model" / "1", newest / "model" / "2")
    (second / "assets.extra" / "manifest.json").write_text("{")
    with pytest.raises(pipelines.InputError, match="damaged"):
        Export(newest / "model")
