import json
import shutil

from keras_models.adaptation.profiles import Strengths
from pipelines.evaluation.protocols import Evaluator, named_predictor
from pipelines.loading.trained_model import trained_model
from pipelines.reports.text.run import describe_adaptation
from pipelines.runs.run import Run
from pipelines.training.setup import server_data_of
from tfx_artifacts.export.saved_model import MODEL_CARD, Export


def test_the_summary_and_the_export_say_what_was_chosen(routed_run, routed_model):
    report = json.loads((routed_run / "summary.json").read_text())["adaptation"]
    export = Export(routed_model)
    assert export.manifest["adaptation"] == report
    assert (
        "calibrates" in next(describe_adaptation(report))
        and "calibrates" in (export.path / MODEL_CARD).read_text()
    )
    assert trained_model(Run(routed_run), best=True).adaptation["metric"] == "accuracy"


def test_a_model_that_was_not_fitted_says_so(routed_run, tmp_path, caplog):
    run = shutil.copytree(routed_run, tmp_path / "run", ignore=lambda *_: ["adaptations"])
    assert trained_model(Run(run)).adaptation is None and "adapts to nothing" in caplog.text


def test_fixed_strengths_always_apply_and_are_never_fitted(routed_run, tmp_path):
    run = Run(shutil.copytree(routed_run, tmp_path / "run", ignore=lambda *_: ["adaptations"]))
    run.amend({"predictor": {**run.manifest["predictor"], "adaptation": {"label_mix": 1.0}}})
    adaptation = trained_model(Run(run.path)).parameters.fixed["adaptation"]
    assert adaptation.strengths == Strengths(label_mix=1.0)
    evaluator = Evaluator(server_data_of(run, 0), named_predictor(run.manifest["predictor"]))
    snapshot = run.snapshot(run.kept_checkpoint(), evaluator.parameter_spec)
    assert evaluator.adapted(run, snapshot)[1] is None and not (run.path / "adaptations").exists()
