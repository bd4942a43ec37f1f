"""Export, bless, push, roll back and trace."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import pipelines
from pipelines.cli.main import main
from pipelines.data.dataset import Dataset
from support import files
from tfx_artifacts.export import saved_model


@pytest.fixture(scope="module")
def judged(routed_model, clinics, tmp_path_factory):
    model = shutil.copytree(routed_model, tmp_path_factory.mktemp("judged") / "model")
    return model, pipelines.bless(model, clinics)


@pytest.fixture
def good(judged, tmp_path):
    return shutil.copytree(judged[0], tmp_path / "good ?#%41")


def test_an_export_scores_as_its_run_did_on_validation_clients(judged, routed_run):
    model, verdict = judged
    validation = json.loads((routed_run / "summary.json").read_text())["validation"]
    assert verdict["score_by_client"] == pytest.approx(validation["accuracy_by_client"])
    assert verdict["checks"][0]["needed"] == pytest.approx(validation["trivial"]["accuracy"])
    assert (model / "1" / "blessing" / "BLESSED").exists()


def test_a_machine_without_tff_gives_the_same_verdict(judged, good, clinics, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_federated", None)
    monkeypatch.setitem(sys.modules, "pipelines.deployment.export_scores", None)
    verdict = pipelines.bless(good, clinics)
    assert verdict["score_by_client"] == pytest.approx(judged[1]["score_by_client"])
    assert verdict["checks"] == [*map(pytest.approx, judged[1]["checks"])]


def test_a_column_is_found_in_any_letter_case(good, tmp_path):
    header, *rows = files.clinic_rows(300)
    file = files.write_csv(tmp_path / "upper.csv", [[name.upper() for name in header], *rows])
    data = pipelines.partition(file, tmp_path / "data", label="outcome", client_column="clinic")
    assert pipelines.bless(good, data)["checks"][0]["score"] > 0.6


def test_a_worse_model_is_not_pushed(good, clinics, tmp_path, refused):
    rows = [
        [*row[:-1], {"ill": "well", "well": "ill"}.get(row[-1], row[-1])]
        for row in files.clinic_rows()
    ]
    swapped = files.write_csv(tmp_path / "swapped.csv", rows)
    pipelines.partition(swapped, "data", label="outcome", client_column="clinic", drop="ward")
    pipelines.train("data", "run", method="fedavg", rounds=0, pretrain_steps=50)
    pipelines.export("run", "worse")
    pipelines.push(good, "serving")
    assert "Run `fedweave bless`" in refused("push worse --to serving")

    assert main(f"bless worse {clinics} --against serving --floor 0 --worst_floor 0".split()) == 1
    assert (tmp_path / "worse" / "1" / "blessing" / "NOT_BLESSED").exists()
    assert "failed served, worst_served" in refused("push worse --to serving")

    # On its own data it wins, though that lacks a column which the served model takes.
    assert main(["bless", "worse", "data", "--against", "serving"]) == 0
    assert not (tmp_path / "worse" / "1" / "blessing" / "NOT_BLESSED").exists()
    assert pipelines.push("worse", "serving").name == "2"

    pipelines.rollback("serving")
    shutil.copytree("serving/1", "other/1")
    (tmp_path / "other" / "1" / saved_model.MODEL_CARD).write_text("another model")
    assert "was not compared with other/1" in refused("push worse --to other")


def test_pushes_at_once_get_a_version_each_and_a_rollback_frees_no_number(good, tmp_path):
    serving = tmp_path / "serving"
    with ThreadPoolExecutor(3) as pool:
        pushed = list(pool.map(lambda _: pipelines.push(good, serving), range(3)))
    assert sorted(pushed) == saved_model.versions(serving) == sorted(serving.iterdir())
    assert files.snapshot(good / "1").items() <= files.snapshot(serving / "3").items()
    assert pipelines.rollback(serving) == serving / "2"
    assert pipelines.push(good, serving) == serving / "4"


def test_an_export_that_changed_after_its_blessing_is_not_pushed(good, refused):
    model = good.rename(good.with_name("model"))
    next((model / "1" / "variables").glob("*.data-*")).write_bytes(b"other weights")
    assert "has changed since" in refused("push model --to new/serving")


def test_a_served_version_is_traced_to_its_input_after_a_move(
    good, clinics, routed_run, tmp_path, capsys
):
    mlmd = pytest.importorskip("ml_metadata")
    pipelines.push(good, tmp_path / "serving")
    moved = tmp_path / "moved"
    moved.mkdir()
    for folder in (good, tmp_path / "serving"):
        folder.rename(moved / folder.name)
    traced = pipelines.lineage(moved / "serving")
    assert (traced["pushed"]["pushed_version"], traced["blessing"]["blessed"]) == ("1", 1)
    assert (traced["run"]["path"], traced["run"]["options"]["top_k"]) == (str(routed_run), 2)
    assert traced["dataset"]["options"]["client_column"] == "clinic"
    assert traced.get("inputs", {}).get("files") == Dataset(clinics).manifest.get("inputs")
    assert main(["lineage", str(moved / "serving" / "1")]) == 0
    assert str(clinics) in capsys.readouterr().out

    sqlite = {"filename_uri": (moved / good.name / "lineage.sqlite").as_uri()}
    store = mlmd.MetadataStore(mlmd.proto.ConnectionConfig(sqlite=sqlite))
    for kind in (
        "Examples",
        "ModelRun",
        "ModelEvaluation",
        "Model",
        "ModelBlessing",
        "PushedModel",
    ):
        assert len(store.get_artifacts_by_type(kind)) == 1


def test_without_ml_metadata_only_lineage_itself_is_refused(
    routed_run, clinics, refused, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, "ml_metadata", None)
    steps = [
        f"export {routed_run} --out model",
        f"bless model {clinics}",
        "push model --to serving",
    ]
    for line in steps:
        assert main(line.split()) == 0
        assert "no lineage was recorded" in capsys.readouterr().err
    assert "ML Metadata is not installed" in refused("lineage serving")


def test_the_store_may_be_named_by_a_connection_config(good, tmp_path):
    pytest.importorskip("ml_metadata")
    config = tmp_path / "store.pbtxt"
    config.write_text(f'sqlite {{ filename_uri: "{tmp_path}/shared.db" }}')
    pipelines.push(good, tmp_path / "serving", metadata=config)
    traced = pipelines.lineage(tmp_path / "serving")
    assert traced == pipelines.lineage(tmp_path / "serving", metadata=tmp_path / "shared.db")
    assert set(traced) == {"pushed", "blessing", "model", "sites", "withdrawn"}


BAD = {
    "bless taken {data}": "holds no export",
    "bless model taken": "not a fedweave dataset",
    "bless model {digits}": "no class in common",
    "bless model {data} --against taken": "holds no export",
    "bless model {data} --floor 80": "from 0 to 1",
    "bless model {data} --metric f1": "Unknown metric",
    "push model --to taken": "Choose another --to",
    "push model --to model": "is in model already",
    "push model --to serving/1": "is one version",
    "push model --to taken/mine/deep": "Can't create",
    "push model --to new --metadata taken/mine": "taken/mine: file is not a database",
    "rollback serving": "no version before 1",
    "rollback serving/1": "is one version",
    "rollback nowhere": "does not exist",
    "lineage serving --metadata nowhere.sqlite": "does not exist",
    "lineage taken": "holds no export",
    "serve taken": "holds no export",
    "serve model --model_name a/b": "letters, digits",
    "serve model --port 70000": "below 65536",
    "export {run} --out new --slim taken/mine": "Unknown column",
}


@pytest.mark.parametrize("line", BAD)
def test_bad_input_gets_one_message_and_changes_nothing(
    line, good, clinics, digits, routed_run, tmp_path, refused
):
    if "--metadata" in line:
        pytest.importorskip("ml_metadata")
    pipelines.push(good.rename(tmp_path / "model"), "serving")
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "mine").write_text("a,b\n1,2\n" * 100)
    assert BAD[line] in refused(line.format(data=clinics, digits=digits, run=routed_run))


def test_a_personal_export_names_no_other_client_and_is_judged_on_its_own_rows(
    clinics, tmp_path, capsys
):
    run, model = tmp_path / "run", tmp_path / "model"
    training = [*Dataset(clinics).ids(("anchor", "train"), "main")]
    owner, other = training[0], "Zürich"
    assert other in training[1:]
    architectures = ["mlp-8", f"{other}=mlp-8"]
    summary = pipelines.train(
        clinics,
        run,
        method="pfedmoe",
        model="mlp-8",
        architectures=architectures,
        rounds=1,
        pretrain_steps=0,
    )
    device = files.write_csv(tmp_path / "device.csv", files.clinic_rows(5))
    version = pipelines.export(run, model, client=owner, slim=device)
    assert (version / saved_model.TFLITE).exists()
    capsys.readouterr()
    main(["bless", str(model), str(clinics), "--json"])
    said = capsys.readouterr()
    assert json.loads(said.out)["score_by_client"] == {owner: summary["accuracy_by_client"][owner]}
    assert "no validation share" in said.err
    assert other.encode() not in b"".join(files.snapshot(version).values())
    assert (version / saved_model.MODEL_CARD).read_text().count("%") == 1
