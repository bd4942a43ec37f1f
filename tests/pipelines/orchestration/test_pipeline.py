import importlib
import sys

import pytest

import pipelines
from keras_models.tasks.classification import Classification
from pipelines.cli.main import main
from pipelines.orchestration.pipeline import PipelineFile
from support import files, processes
from tfx_artifacts.export import saved_model
from tfx_artifacts.release import lineage
from tfx_artifacts.store import folders

PIPELINE = """
[partition]
input = "clinics.csv"
label = "outcome"
client_column = "clinic"

[train]
method = "fedavg"
rounds = 1
pretrain_steps = 50
"""


def test_a_pipeline_redoes_only_what_a_change_affects(tmp_path):
    file, out = tmp_path / "nightly.toml", tmp_path / "nightly-out"
    table = files.write_csv(tmp_path / "clinics.csv", files.clinic_rows())

    def work(text=PIPELINE):
        file.write_text(text)
        stages = pipelines.run(file)["stages"].items()
        return [
            name if stage["state"] == "done" else stage["state"]
            for name, stage in stages
            if stage["state"] != "up to date"
        ]

    assert work() == ["partition", "train", "evaluate", "export", "bless", "push"]
    before, blocked = files.snapshot(out), "sys.modules.update(tensorflow=None, apache_beam=None)"
    program = f"import sys; {blocked}; from pipelines.cli.main import run; run()"
    done = processes.run(sys.executable, "-c", program, "run", file)
    assert (done.returncode, done.stdout.count("up to date")) == (0, 6), done.stderr
    assert files.snapshot(out) == before

    assert work(PIPELINE + "workers = 1\n") == []
    assert work(PIPELINE + "[evaluate]\ntarget_accuracy = 0.5\n") == ["evaluate"]
    assert work(PIPELINE + "[evaluate]\ntarget_accuracy = 0.5\n") == []
    assert work(PIPELINE + "[bless]\nfloor = 0.6\n") == ["evaluate", "bless"]
    table.write_text(table.read_text())  # other line ends, and so the same dataset
    assert work(PIPELINE + "[bless]\nfloor = 0.6\n") == ["partition"]

    untrained = PIPELINE.replace("= 50", "= 0").replace("= 1", "= 0")
    assert work(untrained) == ["train", "evaluate", "export", "bless", "not blessed"]
    assert work(untrained) == ["not blessed"]
    assert main(["run", str(file)]) == 1
    assert saved_model.versions(out / "serving") == [out / "serving" / "1"]

    lenient = untrained + "[bless]\nagainst = false\nfloor = 0\nworst_floor = 0\n"
    assert work(lenient) == ["bless", "push"]
    if lineage.is_installed():
        assert pipelines.lineage(out / "serving")["run"]["options"]["pretrain_steps"] == 0
    pipelines.rollback(out / "serving")
    assert work(lenient) == ["rolled back"]


def test_a_verdict_stays_current_if_the_task_judges_by_another_metric(tmp_path, monkeypatch):
    # As next_token does, which judges by bits_per_byte whatever the run's metric is.
    monkeypatch.setattr(Classification, "export_metric", lambda *_: "balanced_accuracy")
    files.write_csv(tmp_path / "clinics.csv", files.clinic_rows())
    (file := tmp_path / "nightly.toml").write_text(PIPELINE)
    assert pipelines.run(file)["verdict"]["metric"] == "balanced_accuracy"
    assert pipelines.run(file)["stages"]["bless"]["state"] == "up to date"


@pytest.mark.parametrize(("stage", "name"), [("partition", "sites/b.csv"), ("train", "own.keras")])
def test_the_content_of_every_file_that_a_stage_reads_counts(stage, name, tmp_path):
    (tmp_path / "sites").mkdir()
    for item in ("sites/a.csv", "sites/b.csv", "own.keras"):
        (tmp_path / item).write_text("first")
    file = tmp_path / "nightly.toml"
    file.write_text(
        PIPELINE.replace("clinics.csv", "sites/*.csv") + 'prototypes = ["a=own.keras:2"]'
    )
    before = PipelineFile(file)
    assert before.tables["train"]["prototypes"] == [f"a={tmp_path}/own.keras:2"]
    (tmp_path / name).write_text("second")
    changed = [
        item for item in ("partition", "train") if PipelineFile(file).key(item) != before.key(item)
    ]
    assert changed == [stage]


def test_the_export_table_takes_the_options_of_export(tmp_path):
    (tmp_path / "clinics.csv").write_text("rows")
    (file := tmp_path / "nightly.toml").write_text(PIPELINE + "[export]\nbest = true")
    assert PipelineFile(file).tables["export"] == {"best": True}


def test_the_source_of_a_model_function_counts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "clinics.csv").write_text("rows")
    (tmp_path / "nets.py").write_text("WIDTH = 8")
    (file := tmp_path / "nightly.toml").write_text(PIPELINE + 'model = "nets:build"')
    importlib.invalidate_caches()
    before = PipelineFile(file).key("train")
    (tmp_path / "nets.py").write_text("WIDTH = 16")
    assert PipelineFile(file).key("train") != before


def test_a_folder_of_weights_counts_too_and_a_name_on_the_hub_is_no_path(tmp_path):
    (tmp_path / "bert").mkdir()
    (tmp_path / "bert" / "config.json").write_text("first")
    file = tmp_path / "nightly.toml"
    (tmp_path / "clinics.csv").write_text("rows")
    file.write_text(PIPELINE + 'prototypes = "a=./bert+lora:2,hf:org/name"')
    before = PipelineFile(file)
    assert before.tables["train"]["prototypes"] == f"a={tmp_path}/bert+lora:2,hf:org/name"
    (tmp_path / "bert" / "config.json").write_text("second")
    assert PipelineFile(file).key("train") != before.key("train")


@pytest.mark.parametrize("method", ["ddome", "takfl", "lss", "pfedmoe"])
def test_the_shipped_pipelines_hold_only_known_options(method):
    file = PipelineFile(processes.ROOT / "examples" / "pipelines" / f"{method}.toml")
    file.check_training()
    assert file.tables["train"]["method"] == method


BAD = {
    "[partition": "Can't read",
    "": "[partition]: Name the data",
    "version = 2" + PIPELINE: "Upgrade",
    "out = 'clinics.csv'" + PIPELINE: "Can't create",
    "out = '.'" + PIPELINE: "holds something else",
    "push = 'serving'" + PIPELINE: "must be one table",
    PIPELINE.replace("[train]", "[trian]"): "Did you mean 'train'",
    PIPELINE.replace("clinics.csv", "other.csv"): "does not exist",
    PIPELINE.replace("outcome", "outcom"): "[partition]: Unknown column",
    PIPELINE.replace("fedavg", "fedavgg"): "Did you mean 'fedavg'",
    PIPELINE + "rouds = 3": "[train]: Unknown option 'rouds'",
    PIPELINE + "seed = 2026-01-01": "in quotes",
    PIPELINE + "[export]\nclient = 7": "[export]: client must be text",
    PIPELINE + "[bless]\nfloor = 80": "[bless]: floor is a share",
    PIPELINE + "[push]\nto = '.'": "holds something else",
}


@pytest.mark.parametrize("text", BAD, ids=BAD.values())
def test_a_bad_pipeline_is_refused_before_any_work(text, tmp_path, refused):
    files.write_csv(tmp_path / "clinics.csv", files.clinic_rows(50))
    (tmp_path / "nightly.toml").write_text(text)
    assert BAD[text] in refused("run nightly.toml")


def test_only_one_pipeline_works_in_a_folder(tmp_path, refused):
    files.write_csv(tmp_path / "clinics.csv", files.clinic_rows(50))
    (tmp_path / "nightly.toml").write_text(PIPELINE)
    with folders.locked(tmp_path / "nightly-out"):
        assert "Another process" in refused("run nightly.toml")
