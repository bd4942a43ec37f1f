"""Trains or evaluates a run. It is the one place that decides if clients are simulated or real."""

from collections.abc import Mapping
from os import PathLike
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
from tfx_artifacts.store import folders


def open_federation(
    path: Path, options: Mapping[str, Any] | None = None, resumed: Dataset | None = None
) -> Federation:
    """Returns the federation that `path` stands for. `open_dataset` describes the arguments."""
    dataset = open_dataset(path, options or {}, resumed)
    if not dataset.sites:
        return Federation(dataset)
    from pipelines.sites.real_sites import RealSites  # it needs the extra `sites`

    return RealSites(dataset)


def train(
    data: str | PathLike[str], out: str | PathLike[str], *, resume: bool = False, **options: Any
) -> dict[str, Any]:
    """Trains a model, and evaluates it.

    Args:
        data: A folder that `partition` wrote, or a coordinator's kit.
        out: The run's folder.
        resume: Whether to continue the run in `out`, if there is one. Options that are left out
            then keep the values that the run has.
        **options: The flags of `fedweave train`, such as `method="fedavg"` and `rounds=20`.

    Returns:
        The run's summary, which is also in `out/summary.json`.
    """
    resumed = stage.resumed_dataset(Path(out), resume)
    is_resumed = resume and folders.kind_of(Path(out)) == "run"
    require_consent(Path(data), options, Run(Path(out)) if is_resumed else None)
    all_options = stage.options_of(Run(Path(out)), options) if is_resumed else options
    federation = open_federation(Path(data), all_options, resumed)
    return stage.train_and_evaluate(federation, Path(out), resume, options)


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
