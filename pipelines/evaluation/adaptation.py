"""Fits a run's adaptation once for each set of weights, and keeps it in the run."""

from collections.abc import Callable

from keras_models.predictors.adapted import Adapted, with_adaptation
from keras_models.predictors.base import Parameters
from pipelines.runs.adaptations import Fitted, load_adaptation, save_adaptation
from pipelines.runs.checkpoint import Snapshot
from pipelines.runs.run import Run
from tff_algos.adaptation.fitting import Report

AdaptedSnapshot = tuple[Snapshot, Report | None]


def adapted_snapshot(
    run: Run, snapshot: Snapshot, predictor: Adapted, fit: Callable[[Parameters], Fitted] | None
) -> AdaptedSnapshot:
    """Adds the stored adaptation. If there is none yet, `fit`, if it is given, makes it."""
    parameters = snapshot.parameters
    fitted = load_adaptation(run.path, parameters.model, predictor.none)
    if not fitted and fit:
        fitted = fit(parameters)
        save_adaptation(run.path, parameters.model, fitted)
    if not fitted:
        return snapshot, None
    return snapshot._replace(parameters=with_adaptation(parameters, fitted[0])), fitted[1]
