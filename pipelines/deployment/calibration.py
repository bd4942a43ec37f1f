"""Chooses an export's temperature and decision threshold, from a run's sums on validation data."""

import logging
from typing import Any

import numpy as np
from scipy.special import expit, logit

from keras_models.base.errors import InputError
from keras_models.tasks.histogram import EDGES, TEMPERATURES, at_or_above
from keras_models.tasks.metrics import CLASSIFICATION, task_kind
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
    manifest = model.run.manifest
    if (kind := task_kind(manifest)) != CLASSIFICATION:
        raise InputError(f"--calibrate and --threshold are for classes, and this task is {kind}.")
    if threshold is not None and (classes := len(manifest["classes"])) != 2:
        raise InputError(f"--threshold needs two classes, not {classes:,}. Leave it out.")
    found: dict[str, Any] = {"temperature": None, "threshold": _share(threshold)}
    rule = None if found["threshold"] or threshold is None else str(threshold)
    if not calibrate and not rule:
        return found
    sums = _validation_sums(model, summary)
    histogram = np.array(sums["histogram"])
    found |= {"rule": rule, "validation_rows": round(histogram.sum())}
    if calibrate:
        found["temperature"] = best_temperature(sums["log_loss_by_temperature"])
        _log.info("The temperature is %.3g.", found["temperature"])
    if rule:
        edge, recall, specificity = best_threshold(histogram, rule)
        found["threshold"] = float(expit(logit(edge) / (found["temperature"] or 1)))
        _log.info(
            "The answer is %r from a probability of %.3g. On validation data, that has a recall of "
            "%.1f%% and a specificity of %.1f%%.",
            manifest["classes"][1],
            found["threshold"],
            100 * recall,
            100 * specificity,
        )
    if found["validation_rows"] < _FEW_ROWS:
        _log.warning("That rests on only %d validation rows.", found["validation_rows"])
    return found


def best_temperature(losses: list[float]) -> float:
    if not 0 < (at := int(np.argmin(losses))) < len(losses) - 1:
        raise InputError(
            f"No temperature from {TEMPERATURES[0]:g} to {TEMPERATURES[-1]:g} fits the validation "
            "rows: the model gets all of them right, or is no better than a guess. Leave out "
            "--calibrate."
        )
    return float(TEMPERATURES[at])


def best_threshold(histogram: np.ndarray, rule: str) -> tuple[float, float, float]:
    """Returns the threshold, its recall and its specificity. Of equals, the nearest to a half."""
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
    at = best[np.argmin(abs(EDGES[best] - 0.5))]
    return float(EDGES[at]), float(recall[at]), float(specificity[at])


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
    found = summary.get("validation") or {}
    found = found.get("prototypes", {}).get(model.prototype, found)
    if "calibration" not in found:
        raise InputError(
            f"{model.run.path} has no sums for calibration. A run gets them from validation rows, "
            "with at most 1,000 clients and without privacy or real sites, and an older one from "
            "`fedweave evaluate`."
        )
    return found["calibration"]
