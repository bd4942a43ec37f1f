"""Chooses an export's temperature and decision threshold, from a run's sums on validation data."""

import logging
from typing import Any

import numpy as np
from scipy.special import expit, logit

from keras_models.adaptation.calibration import Losses, best_temperature
from keras_models.base.errors import InputError
from keras_models.tasks.histogram import EDGES, TEMPERATURES, at_or_above
from pipelines.loading.trained_model import TrainedModel

_FEW_ROWS = 100
_log = logging.getLogger("fedweave")


def choose_calibration(
    model: TrainedModel,
    summary: dict[str, Any] | None,
    calibrate: bool,
    threshold: str | float | None,
) -> dict[str, Any] | None:
    """Returns the `calibration` of an export's manifest, or None if neither is asked for."""
    if not calibrate and threshold is None:
        return None
    manifest, task = model.run.manifest, model.predictor.task
    if not task.has_classes:
        raise InputError(
            f"--calibrate and --threshold are for classes, and this task is {task.kind}."
        )
    if threshold is not None and (classes := len(manifest["classes"])) != 2:
        raise InputError(f"--threshold needs two classes, not {classes:,}. Leave it out.")
    chosen: dict[str, Any] = {"temperature": None, "threshold": _share(threshold)}
    rule = None if chosen["threshold"] or threshold is None else str(threshold)
    if not calibrate and not rule:
        return chosen
    sums = _validation_sums(model, summary)
    histogram = np.array(sums["histogram"])
    chosen |= {"rule": rule, "validation_rows": round(histogram.sum())}
    if calibrate:
        chosen["temperature"] = _temperature(
            Losses(histogram.sum(), sums["log_loss_by_temperature"])
        )
        _log.info("The temperature is %.3g.", chosen["temperature"])
    if rule:
        edge, recall, specificity = best_threshold(histogram, rule)
        chosen["threshold"] = float(expit(logit(edge) / (chosen["temperature"] or 1)))
        _log.info(
            "The answer is %r from a probability of %.3g. On validation data, that has a recall of "
            "%.1f%% and a specificity of %.1f%%.",
            manifest["classes"][1],
            chosen["threshold"],
            100 * recall,
            100 * specificity,
        )
    if chosen["validation_rows"] < _FEW_ROWS:
        _log.warning("That was chosen on only %d validation rows.", chosen["validation_rows"])
    return chosen


def _temperature(losses: Losses) -> float:
    temperature = best_temperature(TEMPERATURES, losses)
    if temperature in (TEMPERATURES[0], TEMPERATURES[-1]):
        raise InputError(
            f"No temperature from {TEMPERATURES[0]:g} to {TEMPERATURES[-1]:g} fits the validation "
            "rows: the model gets all of them right, or is no better than a guess. Leave out "
            "--calibrate."
        )
    return temperature


def best_threshold(histogram: np.ndarray, rule: str) -> tuple[float, float, float]:
    """Returns the best threshold under `rule`, with its recall and its specificity.

    Of equally good thresholds it takes the one nearest to 0.5.
    """
    negatives, positives = histogram.sum(axis=1)
    if not negatives or not positives:
        raise InputError("The validation rows have only one class. Give --threshold a number.")
    false, true = at_or_above(histogram)
    recall, specificity, rejected = true / positives, 1 - false / negatives, negatives - false
    wrong = false + positives - true
    scores = {
        "accuracy": -wrong,
        "balanced_accuracy": recall + specificity,
        "macro_f1": true / (2 * true + wrong) + rejected / (2 * rejected + wrong),
    }
    name, _, level = rule.partition("=")
    if name in ("recall", "specificity") and (least := _share(level)):
        held, other = (recall, specificity) if name == "recall" else (specificity, recall)
        if held.max() < least:
            raise InputError(
                f"No threshold gives a {name} of {least} on validation data. Lower it."
            )
        scores[rule] = np.where(held >= least, other, -1)
    if rule not in scores:
        raise InputError(
            "--threshold takes a probability above 0 and below 1, accuracy, balanced_accuracy, "
            f"macro_f1, or a goal such as recall=0.9 or specificity=0.9, not {rule!r}."
        )
    best = np.flatnonzero(scores[rule] >= scores[rule].max() - 1e-12)
    edge = best[np.argmin(abs(EDGES[best] - 0.5))]
    return float(EDGES[edge]), float(recall[edge]), float(specificity[edge])


def _share(value: str | float | None) -> float | None:
    try:
        return float(value) if value is not None and 0 < float(value) < 1 else None
    except ValueError:
        return None


def _validation_sums(model: TrainedModel, summary: dict[str, Any] | None) -> dict[str, Any]:
    if not summary:
        raise InputError(
            f"Round {model.round} of {model.run.path} has not been scored. Run `fedweave evaluate` "
            "first. In place of --best, train with --patience."
        )
    scores = summary.get("validation") or {}
    scores = scores.get("prototypes", {}).get(model.prototype, scores)
    if "calibration" not in scores:
        raise InputError(
            f"{model.run.path} has no sums for calibration. They need validation rows, at most "
            "1,000 clients, and a run without privacy or real sites. If it is such a run, run "
            "`fedweave evaluate` first."
        )
    return scores["calibration"]
