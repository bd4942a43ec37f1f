"""Trains or evaluates a run. It is the one place that decides if clients are simulated or real."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from pipelines.data.dataset import Dataset
from pipelines.evaluation.protocols import Evaluator, named_predictor
from pipelines.evaluation.summary import cost_of_reaching, summarize
from pipelines.options.training import EvaluateOptions
from pipelines.privacy.evaluation import PrivateEvaluator
from pipelines.runs.ledger import without_privacy
from pipelines.runs.run import Run
from pipelines.sites.paths import open_dataset
from pipelines.sites.withdrawal import require_consent
from pipelines.training import setup, stage
from pipelines.training.diagnostics import diagnose
from pipelines.training.federation import Federation


def open_federation(
    path: Path, options: Mapping[str, Any] | None = None, resumed: Dataset | None = None
) -> Federation:
    """Returns the federation that `path` stands for. `open_dataset` describes the arguments."""
    dataset = open_dataset(path, options or {}, resumed)
    if not dataset.sites:
        return Federation(dataset)
    from pipelines.sites.real_sites import RealSites  # it needs the extra `sites`

    return RealSites(dataset)


def train_run(data: Path, out: Path, resume: bool, options: dict[str, Any]) -> dict[str, Any]:
    """Trains the method that `options` name, or resumes the run in `out`, and evaluates it."""
    run = stage.existing_run(out, resume)
    require_consent(data, options, run)
    all_options = stage.options_of(run, options) if run else options
    federation = open_federation(data, all_options, run.dataset_if_there() if run else None)
    return stage.train_and_evaluate(federation, out, resume, options)


def evaluate_run(path: Path, settings: EvaluateOptions) -> dict[str, Any]:
    """Scores a run's model on its dataset again, and rewrites and returns its summary."""
    stored = Run(path)
    federation = open_federation(stored.dataset().path)
    with stored.lock(), federation.connected(settings, stored.path):
        manifest, is_private = stored.manifest, bool(stored.ledger())
        if is_private and settings.diagnostics and not settings.exact:
            raise InputError("--diagnostics reads clients' rows without noise. Pass --exact too.")
        server, extras = setup.server_data_of(stored, settings.cache_megabytes), {}
        # Sites treat exact scores as those of a run without privacy, which they may refuse.
        told = without_privacy(manifest["options"]) if settings.exact else manifest["options"]
        clients = federation.clients(server, told)
        with setup.serving(clients, stored, settings.cache_megabytes):
            predictor = named_predictor(manifest["predictor"])
            evaluator = Evaluator(server, predictor)
            if is_private and not settings.exact:
                evaluator = PrivateEvaluator(evaluator, stored.path)
            if settings.target_accuracy is not None:
                history = stored.last_checkpoint().history
                extras["target"] = cost_of_reaching(history, settings.target_accuracy)
            if settings.diagnostics:
                extras["diagnostics"] = diagnose(stored, federation)
            summary = federation.completed(summarize(stored, evaluator)) | extras
        if is_private and settings.exact:
            summary["privacy"]["exact"] = True
        else:
            stored.write_summary(summary)
        return summary
