"""What earlier versions wrote must open, and damage to any of it must be found."""

import json
import math
import re
import shutil

import numpy as np
import pytest
import tf_keras
from pytest import approx

import pipelines
from keras_models.core.random import seeded
from keras_models.importing import keras_config
from pipelines.data.dataset import Dataset
from pipelines.runs.run import Run
from support import files, processes
from support.serving import COLUMNS, serving
from tfx_artifacts.export.saved_model import Export
from tfx_artifacts.store import arrays, folders, upgrade

SETS = sorted((processes.ROOT / "tests" / "stored").iterdir(), key=lambda path: int(path.name))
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
    digits = [match.start() for match in re.finditer(rb"(?<=[ ,[])\d", content)]
    index = digits[len(digits) // 2] if content.isascii() else len(content) // 8
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


@pytest.fixture
def newest(tmp_path):
    return shutil.copytree(SETS[-1], tmp_path, dirs_exist_ok=True)


def assert_same_predictions(new, old):
    for row, expected in zip(files.read_csv(new), files.read_csv(old), strict=True):
        assert (row["label"], row.get("expert")) == (expected["label"], expected.get("expert"))
        probability = approx(float(expected["probability"]), abs=1e-4)
        assert float(row["probability"]) == probability


def predict_by_clinic(model, here):
    return pipelines.predict(model, here / "rows.csv", here / "new.csv", client_column="clinic")


@pytest.mark.parametrize("stored", SETS, ids=lambda path: path.name)
def test_what_each_version_wrote_still_evaluates_resumes_and_predicts(stored, tmp_path):
    here = shutil.copytree(stored, tmp_path / "copy")
    pipelines.export(here / "private", here / "again")
    for model in ("model", "again"):
        predictions = pipelines.predict(here / model, here / "rows.csv", here / f"{model}.csv")
        assert_same_predictions(predictions, here / "predictions.csv")
    for folder in ("data", "private", "model"):  # reading rewrites nothing
        for file in (stored / folder).rglob("*.json"):
            assert (here / file.relative_to(stored)).read_bytes() == file.read_bytes()

    for run in (here / "personal", here / "routed", *here.glob("chosen")):
        before = json.loads((run / "summary.json").read_text())
        after = pipelines.evaluate(run)
        assert after["weights_sha256"] == before["weights_sha256"]
        assert after["accuracy_by_client"] == before["accuracy_by_client"]

    resumed = pipelines.train(here / "data", here / "private", resume=True, rounds=3)
    assert (resumed["rounds"], resumed["privacy"]["releases"]) == (3, 3 + 3)


@pytest.mark.parametrize("name", ["routed", "adapted"])
def test_a_first_run_with_adapt_keeps_its_model_and_resumes(name, tmp_path, caplog):
    here = shutil.copytree(SETS[0], tmp_path / "copy")
    upgrade._warn_of_adapt.cache_clear()
    model = pipelines.export(run := here / name, here / "again")
    assert caplog.text.count("label mix in another way") == 1
    alone = pipelines.predict(model, here / "rows.csv", here / "alone.csv", each_row=True)
    assert_same_predictions(alone, run / "each_row.csv")

    def second_class(file):
        rows = files.read_csv(file)
        return np.array([abs((row["label"] == "ill") - float(row["probability"])) for row in rows])

    adapted, before = map(second_class, (predict_by_clinic(model, here), run / "predictions.csv"))
    assert np.abs(adapted - before).max() < 0.06
    assert np.abs(second_class(alone) - before).mean() > 0.12  # so it does adapt
    assert pipelines.train(here / "data", run, resume=True, rounds=3)["rounds"] == 3


@pytest.mark.parametrize(
    "name",
    ["one_sigmoid", "normalized", "nested", "with_a_decoder", "with_a_decoder_and_three_classes"],
)
def test_a_users_model_in_a_first_run_predicts_as_it_did(name, tmp_path):
    here = shutil.copytree(SETS[0], tmp_path / "copy")
    model = pipelines.export(run := here / f"own_{name}", here / "again")
    assert_same_predictions(predict_by_clinic(model, here), run / "predictions.csv")
    if name == "with_a_decoder":  # DDOME, whose experts' loss now counts
        assert pipelines.train(here / "data", run, resume=True, rounds=3)["rounds"] == 3


def test_a_first_run_whose_encoder_has_a_lookup_layer_resumes_and_exports(tmp_path):
    """The run is a stored one, with its encoder replaced."""
    here = shutil.copytree(SETS[0], tmp_path / "copy")
    run, layers = here / "own_normalized", tf_keras.layers
    with seeded(0):  # about one encoder in forty gives every row the same probability
        lookup = [layers.IntegerLookup(vocabulary=[0, 1]), layers.Embedding(3, 2), layers.Flatten()]
        encoder = tf_keras.Sequential([tf_keras.Input([7]), *lookup, layers.Dense(4)])
    weights = {"encoder": {"weights": {"trainable": encoder.get_weights()}}}
    arrays.save(run / "fixed.npz", arrays.load_named(run / "fixed.npz") | arrays.named(weights))
    manifest = folders.read_json(run / "manifest.json")
    manifest["encoder"]["config"] = keras_config.to_config(encoder)
    manifest["sha256"]["fixed.npz"] = folders.sha256_of(run / "fixed.npz")
    del manifest["checksum"]
    folders.write_json(run / "manifest.json", manifest)

    assert pipelines.train(here / "data", run, resume=True, rounds=3)["rounds"] == 3
    rows = files.read_csv(predict_by_clinic(pipelines.export(run, here / "again"), here))
    assert len({row["probability"] for row in rows}) > 1


def test_a_softmax_that_the_first_release_applied_twice_is_applied_once(tmp_path, caplog):
    here = shutil.copytree(SETS[0], tmp_path / "copy")
    model = pipelines.export(run := here / "own_hidden_softmax", here / "again")
    rows = files.read_csv(predict_by_clinic(model, here)), files.read_csv(run / "predictions.csv")
    for new, old in zip(*rows, strict=True):
        once = float(new["probability"])
        twice = 1 / (1 + math.exp(1 - 2 * once))
        assert (old["label"], float(old["probability"])) == (new["label"], approx(twice, abs=1e-4))
    assert "Both now work as in Keras" in caplog.text


def test_an_export_with_a_packed_route_still_predicts_serves_and_is_judged(tmp_path, caplog):
    here = shutil.copytree(SETS[1], tmp_path / "copy")
    model = here / "routed_model"
    assert_same_predictions(predict_by_clinic(model, here), here / "routed_predictions.csv")
    assert "Like no client" not in caplog.text
    header, *rows = files.clinic_rows(300)
    strange = [[clinic, "900", "-90", ward, label] for clinic, _, _, ward, label in rows]
    pipelines.predict(model, files.write_csv(here / "odd.csv", [header, *strange]), here / "o.csv")
    assert "Like no client" in caplog.text

    with serving(model) as client:
        route = client.predict(signature_name="route", inputs=COLUMNS)["outputs"]
        assert ":" in route["model_id"][0]  # its class means follow
        answers = (
            client.predict(signature_name=name, inputs=COLUMNS | extra)["outputs"]["probabilities"]
            for name, extra in (("with_experts", route), ("zero_shot", {}))
        )
        np.testing.assert_allclose(*answers, atol=1e-5)
    assert pipelines.bless(model, here / "data")["checks"]


@pytest.mark.parametrize("stored", SETS[:2], ids=lambda path: path.name)
def test_each_releases_comparison_still_gets_its_report(stored, tmp_path):
    here = shutil.copytree(stored, tmp_path / "copy")
    page = pipelines.report(here / "comparison").read_text()
    assert "fedprox" in page and ("What to ship" in page) == (stored.name != "1")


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
