import numpy as np
import pytest

import pipelines
from pipelines.cli.main import main
from pipelines.data.dataset import Dataset
from pipelines.runs.run import Run
from pipelines.training.config import RunConfig
from pipelines.training.stage import options_of
from support import files

TOML = """
method = "takfl"
lambdas = "adamerging"
rounds = 1
pretrain_steps = 20

[[prototypes]]
name = "phone"
model = "cnn-4-4-8"
participation = 0.5

[[prototypes]]
model = "mlp-32"
"""


def test_each_prototype_exports_what_was_evaluated(digits_file, tmp_path, random):
    data = pipelines.partition(
        digits_file, tmp_path / "data", clients=10, data_shares="1:3", client_shares="4:1"
    )
    np.savez(tmp_path / "public.npz", x=random.integers(255, size=(50, 12, 12, 3), dtype=np.uint8))
    (tmp_path / "run.toml").write_text(TOML)
    line = f"train {data} --out {tmp_path}/run --config {tmp_path}/run.toml --public_data {tmp_path}/public.npz"
    assert main([*line.split(), "--distill_epochs", "1"]) == 0
    summary = pipelines.evaluate(tmp_path / "run", diagnostics=True)
    assert summary["protocol"] == "global_test"
    assert summary["accuracy"] == pytest.approx(
        np.mean(list(summary["accuracy_by_prototype"].values()))
    )
    own_test = summary["protocols"]["own_test"]
    assert [len(scores["accuracy_by_client"]) for scores in own_test["prototypes"].values()] == [
        8,
        2,
    ]
    assert own_test["accuracy"] == pytest.approx(
        np.mean(list(own_test["accuracy_by_client"].values()))
    )
    assert files.read_csv(tmp_path / "run" / "metrics.csv")[1]["clients"] == "6"
    page = pipelines.report(tmp_path / "run").read_text()
    assert page.count("<figcaption>t-SNE") == 2 and "each student&#x27;s λ" in page

    file = np.load(digits_file)
    for asked, name in ((None, "mlp-32"), ("phone", "phone")):
        model = pipelines.export(tmp_path / "run", tmp_path / name, prototype=asked)
        result = files.read_csv(pipelines.predict(model, digits_file, tmp_path / "out.csv"))
        right = [row["label"] for row in result] == file["class_names"][file["y_test"]]
        assert right.mean() == pytest.approx(summary["accuracy_by_prototype"][name])


def test_a_baseline_runs_on_a_table_with_no_other_flag_than_the_method(clinics, tmp_path):
    summary = pipelines.train(clinics, tmp_path / "run", method="fedet", rounds=2)
    assert list(summary["accuracy_by_prototype"]) == ["small", "medium", "large"]
    assert summary["accuracy"] > summary["trivial"]["accuracy"] + 0.15


def test_a_run_from_before_the_scale_was_searched_goes_on_without_it(clinics, tmp_path):
    run = tmp_path / "run"
    pipelines.train(clinics, run, method="feddf", rounds=0, prototypes="mlp-4", pretrain_steps=0)
    options = Run(run).manifest["options"]
    assert options.pop("distill_scale") == "search"
    Run(run).amend({"options": options, "version": 1})
    config = RunConfig.of(Dataset(clinics), options_of(Run(run), {}))
    assert config.method_options.distill_scale == "full"


def test_missing_public_data_is_refused(clinics_file, tmp_path):
    data = pipelines.partition(clinics_file, tmp_path / "data", label="outcome", server_share=0)
    with pytest.raises(pipelines.InputError, match="--public_data"):
        pipelines.train(data, tmp_path / "run", method="takfl")
