"""`train` and `evaluate`, and the one place that decides whether clients are simulated or real."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from keras_models.base.options import parse_options
from pipelines.data.dataset import Dataset
from pipelines.evaluation.protocols import evaluator_for
from pipelines.evaluation.summary import cost_of_reaching, summarize
from pipelines.options.training import EvaluateOptions
from pipelines.privacy.evaluator import PrivateEvaluator
from pipelines.runs.run import Run
from pipelines.sites.connection import open_dataset
from pipelines.training import setup, stage
from pipelines.training.diagnostics import diagnose
from pipelines.training.federation import Federation, SimulatedFederation


def open_federation(
    path: Path, options: Mapping[str, Any] | None = None, resumed: Dataset | None = None
) -> Federation:
    """Returns the federation that `path` stands for. `open_dataset` describes the arguments."""
    dataset = open_dataset(path, options or {}, resumed)
    if not dataset.sites:
        return SimulatedFederation(dataset)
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
    federation = open_federation(Path(data), options, stage.resumed_dataset(Path(out), resume))
    return stage.train_and_evaluate(federation, Path(out), resume, options)


def evaluate(run: str | PathLike[str], **options: Any) -> dict[str, Any]:
    """Scores a run's model on its dataset again, and rewrites its `summary.json`.

    Args:
        run: The run's folder.
        **options: The flags of `fedweave evaluate`, such as `diagnostics=True`.

    Returns:
        The run's summary.
    """
    (settings,) = parse_options(options, EvaluateOptions)
    stored = Run(Path(run))
    federation = open_federation(stored.dataset().path)
    with stored.lock(), federation.connected(settings, stored.path):
        if stored.ledger() and settings.diagnostics and not settings.exact:
            raise InputError("--diagnostics reads clients' rows without noise. Pass --exact too.")
        return _evaluate(federation, stored, settings)


def _evaluate(federation: Federation, run: Run, settings: EvaluateOptions) -> dict[str, Any]:
    server, ledger = setup.server_data_of(run, settings.cache_megabytes), run.ledger()
    clients = federation.clients(server, run.manifest["options"])
    with setup.serving(clients, run, settings.cache_megabytes):
        secure_sum, extras = run.manifest["options"]["secure_sum"], {}
        evaluator = evaluator_for(server, run.manifest["predictor"], secure_sum)
        if ledger and not settings.exact:
            evaluator = PrivateEvaluator(server, evaluator, run.path)
        if settings.target_accuracy is not None:
            history = run.last_checkpoint().history
            extras["target"] = cost_of_reaching(history, settings.target_accuracy)
        if settings.diagnostics:
            extras["diagnostics"] = diagnose(run, federation)
        summary = federation.completed(summarize(run, evaluator)) | extras
    if ledger and settings.exact:
        summary["privacy"]["exact"] = True
    else:
        run.write_summary(summary)
    return summary
