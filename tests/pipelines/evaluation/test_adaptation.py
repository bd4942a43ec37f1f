import json
import shutil

import pipelines
from keras_models.predictors.adapted import Adapted
from pipelines.data.dataset import Dataset
from pipelines.loading.trained_model import trained_model
from pipelines.reports.text.adaptation import sentences
from pipelines.runs.run import Run
from pipelines.training import stage
from tfx_artifacts.export.saved_model import MODEL_CARD, Export


def test_the_summary_and_the_export_say_what_was_chosen(routed_run, routed_model):
    report = json.loads((routed_run / "summary.json").read_text())["adaptation"]
    export = Export(routed_model)
    assert export.manifest["adaptation"] == report
    assert (
        "calibrates" in next(sentences(report))
        and "calibrates" in (export.path / MODEL_CARD).read_text()
    )
    assert trained_model(Run(routed_run), best=True).adaptation["metric"] == "accuracy"


def test_a_model_that_was_not_fitted_says_so(routed_run, tmp_path, caplog):
    run = shutil.copytree(routed_run, tmp_path / "run", ignore=lambda *_: ["adaptations"])
    assert trained_model(Run(run)).adaptation is None and "adapts to nothing" in caplog.text


def test_a_run_with_the_first_formats_adapt_keeps_it_when_resumed(clinics, tmp_path):
    options = {"method": "fedavg", "model": "mlp-8", "adapt": True, "pretrain_steps": 0}
    with stage.trained(Dataset(clinics), tmp_path / "run", False, {**options, "rounds": 0}):
        run = Run(tmp_path / "run")
    del run.manifest["predictor"]["adaptation"]  # which that format does not have
    run.amend({})
    assert pipelines.train(clinics, run.path, resume=True, rounds=1)["adaptation"] is None
    predictor = trained_model(Run(run.path)).predictor
    assert predictor.adapt and not isinstance(predictor, Adapted)
