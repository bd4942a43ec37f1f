import json
import shutil

import numpy as np
import pytest

import pipelines
from pipelines.data.dataset import Dataset
from pipelines.data.unlabelled import read_unlabelled
from support import files, processes
from support.shapley import by_definition
from tfx_artifacts.export.explanation import reference_cell
from tfx_artifacts.export.saved_model import Export
from tfx_artifacts.store import folders


@pytest.fixture(scope="module", autouse=True)
def load_each_export_once():
    """Loading takes seconds, and these tests predict many files with few exports."""
    load, loaded = Export.session, {}

    def cached(export):
        if export.path not in loaded:
            loaded[export.path] = load(export)
        return loaded[export.path]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Export, "session", cached)
        yield


def test_the_exports_predictions_are_those_of_evaluation(
    routed_run, routed_model, clinics_file, tmp_path
):
    summary = json.loads((routed_run / "summary.json").read_text())
    answers = files.read_csv(
        pipelines.predict(routed_model, clinics_file, tmp_path / "out.csv", client_column="clinic")
    )
    truth = files.read_csv(clinics_file)
    assert [row["client"] for row in answers] == [row["clinic"] for row in truth]
    for name, accuracy in summary["accuracy_by_client"].items():
        pairs = [(a, b) for a, b in zip(answers, truth, strict=True) if b["clinic"] == name]
        assert np.mean([a["label"] == b["outcome"] for a, b in pairs]) == pytest.approx(accuracy)
        assert (
            np.bincount([int(a["expert"]) for a, _ in pairs], minlength=3).tolist()
            == summary["rows_by_expert"][name]
        )


def test_images_are_predicted_from_x_test_or_from_a_folder(digits_file, tmp_path):
    data = pipelines.partition(digits_file, tmp_path / "data")
    quick = {"model": "cnn-4-8-16", "rounds": 1, "pretrain_steps": 60, "trial_rounds": 0}
    summary = pipelines.train(data, tmp_path / "run", method="ddome", **quick)
    pipelines.export(tmp_path / "run", tmp_path / "model")
    answers = files.read_csv(
        pipelines.predict(tmp_path / "model", digits_file, tmp_path / "out.csv", each_row=True)
    )
    truth = np.array(Dataset(data).classes)[np.load(digits_file)["y_test"]]
    accuracy = np.mean([row["label"] for row in answers] == truth)
    assert accuracy == pytest.approx(summary["accuracy_by_protocol"]["global_test"])
    assert len({row["label"] for row in answers}) > 2

    for n, image in enumerate(np.load(digits_file)["x_test"][:3]):
        files.write_image(tmp_path / "photos" / f"{n}.png", np.repeat(image, 3, axis=2))
    out = pipelines.predict(
        tmp_path / "model", tmp_path / "photos", tmp_path / "out.csv", each_row=True
    )
    assert [(row["file"], row["label"]) for row in files.read_csv(out)] == [
        (f"{n}.png", answers[n]["label"]) for n in range(3)
    ]


def test_versions_count_up_and_a_label_that_looks_like_a_formula_stays_text(tmp_path):
    rows = [["x", "label"], *([str(n % 2), ["=1+1", "-1"][n % 2]] for n in range(80))]
    data = pipelines.partition(
        files.write_csv(tmp_path / "in.csv", rows), tmp_path / "data", scheme="iid"
    )
    pipelines.train(data, tmp_path / "run", method="fedavg", rounds=5, pretrain_steps=20)
    first, model = (pipelines.export(tmp_path / "run", tmp_path / "model") for _ in range(2))
    assert (first.name, model.name) == ("1", "2")
    assert pipelines.inspect(model)["signatures"] == ["serving_default", "zero_shot"]
    (tmp_path / "new.csv").write_text("X\n0\n1\n")
    for _ in range(2):  # earlier predictions may be replaced
        answers = files.read_csv(
            pipelines.predict(model, tmp_path / "new.csv", tmp_path / "out.csv")
        )
    assert [row["label"] for row in answers] == ["'=1+1", "-1"]
    assert list(answers[0]) == ["label", "probability", "probability_=1+1"]


def test_after_training_on_decimal_commas_a_doubtful_number_is_not_guessed(routed_model, tmp_path):
    model = shutil.copytree(routed_model, tmp_path / "model")
    assets = model / "1" / "assets.extra"
    changed = {**folders.read_manifest(assets, "export"), "decimal_commas": True}
    folders.write_manifest(assets, "export", changed)
    (tmp_path / "new.tsv").write_text("Age (years)\tdose\tward\n40\t9.500\teast\n")
    with pytest.raises(pipelines.InputError, match="--decimal"):
        pipelines.predict(model, tmp_path / "new.tsv", tmp_path / "out.csv")


def test_every_format_gets_the_same_predictions(routed_model, tmp_path):
    rows, answers = files.typed_clinic_rows(20), []
    for name in ("in.csv", "in.xlsx", "in.parquet", "in.jsonl.gz"):
        path = files.write_table(tmp_path / name, rows)
        answers.append(files.read_csv(pipelines.predict(routed_model, path, tmp_path / "out.csv")))
    assert len(answers[0]) == 20 and answers == [answers[0]] * 4


def test_a_date_is_read_as_in_training_and_a_doubtful_one_in_its_order(tmp_path):
    rows = [["day", "y"], *([f"3/{n % 28 + 1}/2024", n % 2] for n in range(40))]
    data = pipelines.partition(files.write_csv(tmp_path / "in.csv", rows), tmp_path / "data")
    (tmp_path / "new.csv").write_text("Day\n3/1/2024\n2024-03-02\n")
    table, _ = read_unlabelled(tmp_path / "new.csv", Dataset(data).manifest)
    stored = Dataset(data).read(0)
    assert table["day"].to_pylist() == [19783, 19784]
    assert (stored.inputs["day"] == 19783 + stored.rows % 28).all()


def test_kept_columns_come_through_as_typed_beside_the_positive_class(routed_model, tmp_path):
    (tmp_path / "new.csv").write_text(
        "MRN,label,Age (years),dose,ward\n007,NA,40,1.50,east\n12345678901234567890,,80,2,west\n"
    )
    asked = routed_model, tmp_path / "new.csv", tmp_path / "out.csv"
    for _ in range(2):
        answers = files.read_csv(pipelines.predict(*asked, keep="MRN,label,dose"))
    assert [(row["MRN"], row["input_label"], row["dose"]) for row in answers] == [
        ("007", "NA", "1.50"),
        ("12345678901234567890", "", "2"),
    ]
    positive = pipelines.inspect(routed_model)["classes"][1]
    for row in answers:
        chosen = float(row["probability"])
        expected = chosen if row["label"] == positive else 1 - chosen
        assert float(row[f"probability_{positive}"]) == pytest.approx(expected, abs=1e-6)
    with pytest.raises(pipelines.InputError, match="holds something else"):
        pipelines.predict(*asked)


COLUMNS = ["Age (years)", "dose", "ward"]


def contributions_in(answers):
    """Also checks that each row's baseline and contributions add up to its explained number."""
    found = np.array([[float(row[f"contribution_{name}"]) for name in COLUMNS] for row in answers])
    totals = [float(row[row["explained"]]) - float(row["baseline"]) for row in answers]
    np.testing.assert_allclose(found.sum(axis=1), totals, atol=2e-7)
    return found


@pytest.mark.parametrize("each_row", [False, True])
def test_contributions_are_the_shapley_values_with_each_clients_route_held_fixed(
    routed_model, tmp_path, each_row
):
    cells = [[30, 1.5, "east"], [70, np.nan, ""], [np.nan, 3, "new"], [66, 2, "west"]] * 2
    clients = np.array([*"aaababbb"])
    rows = [[*map(str, row), client] for row, client in zip(cells, clients, strict=True)]
    file = files.write_csv(tmp_path / "in.csv", [[*COLUMNS, "clinic"], *rows])
    asked = {"out": tmp_path / "out.csv", "client_column": "clinic", "each_row": each_row}
    plain = files.read_csv(pipelines.predict(routed_model, file, **asked))
    answers = files.read_csv(pipelines.predict(routed_model, file, explain=True, **asked))
    assert all(old.items() < new.items() for old, new in zip(plain, answers, strict=True))

    export, table = Export(routed_model), np.array(cells, object)
    signatures = export.load().signatures
    reference = np.array([*map(reference_cell, export.manifest["features"])], object)

    def call(name, x, **route):
        numbers = {"age_years": np.float32(x[:, 0]), "dose": np.float32(x[:, 1])}
        return signatures[name](**numbers, ward=x[:, 2], **route)

    for row, client, found in zip(table, clients, contributions_in(answers), strict=True):
        route = {} if each_row else call("route", table[clients == client])

        def probability(x, route=route):
            name = "with_experts" if route else "serving_default"
            return call(name, x, **route)["probabilities"].numpy()[:, 1]

        np.testing.assert_allclose(found, by_definition(probability, row, reference), atol=1e-5)


@pytest.mark.parametrize("model", ["1/model", "2/routed_model", "6/model"])
def test_stored_exports_are_explained_also_without_typical_values(model, tmp_path):
    model = processes.ROOT / "tests" / "stored" / model
    out = pipelines.predict(model, model.parent / "rows.csv", tmp_path / "out.csv", explain=True)
    assert contributions_in(files.read_csv(out))[:, 0].any()


def test_explanations_are_replaced_and_a_kept_baseline_is_not(routed_model, tmp_path):
    (tmp_path / "new.csv").write_text("baseline,Age (years),dose,ward\n007,40,1.5,east\n")
    asked = routed_model, tmp_path / "new.csv", tmp_path / "out.csv"
    heading = 'prediction,explained,baseline,"contribution_dose\r\n(""mg"")"'
    asked[2].write_text(heading + ",contribution_x" * 10_000 + "\r\n", newline="")
    for _ in range(2):
        pipelines.predict(*asked, explain=True)
    (row,) = files.read_csv(pipelines.predict(*asked, keep="baseline"))
    assert row["baseline"] == "007"
    with pytest.raises(pipelines.InputError, match="holds something else"):
        pipelines.predict(*asked, explain=True)
    asked[2].unlink()
    for _ in range(2):
        (row,) = files.read_csv(pipelines.predict(*asked, keep="baseline", explain=True))
    assert row["input_baseline"] == "007" != row["baseline"]


def test_wrong_options_of_an_explanation_are_refused(routed_model, clinics_file, refused):
    line = f"predict {routed_model} {clinics_file} --out out.csv"
    assert "Did you mean 'ill'?" in refused(f"{line} --explain --explain_for il")
    assert "applies only to --explain" in refused(f"{line} --explain_orders 8")
