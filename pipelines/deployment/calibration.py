"""Chooses an export's temperature and decision threshold, from a run's sums on validation data."""

import logging
from typing import Any

import numpy as np

from keras_models.adaptation.calibration import Losses, best_temperature
from keras_models.base.errors import InputError, check_choice
from keras_models.base.lazy import special
from keras_models.tasks.histogram import EDGES, TEMPERATURES, at_or_above
from keras_models.tasks.ranking import positive_class
from pipelines.loading.trained_model import TrainedModel
from pipelines.options.commands import ExportOptions
from pipelines.runs.carried import places_in

_FEW_ROWS = 100
_CLEARLY_RARER = 0.4  # a smaller share of the rows makes "no" the class that a rule is about
_BY_CLASS = ("recall", "specificity", "balanced_accuracy")  # no client's label mix may move these
_log = logging.getLogger("fedweave")


def choose_calibration(
    model: TrainedModel, summary: dict[str, Any] | None, options: ExportOptions
) -> dict[str, Any]:
    """Returns the `calibration` of an export's manifest."""
    classes, task = model.run.manifest["classes"], model.predictor.task
    threshold = options.threshold
    if not task.has_classes:
        raise InputError(
            f"--calibrate and --threshold are for classes, and this task is {task.kind}."
        )
    if threshold is not None and len(classes) != 2:
        raise InputError(f"--threshold needs two classes, not {len(classes):,}. Leave it out.")
    chosen: dict[str, Any] = {"temperature": None, "threshold": _probability(threshold)}
    rule = None if chosen["threshold"] else threshold
    if threshold is not None:
        chosen["positive"] = _positive_class(model, options.positive_class, is_rule=bool(rule))
    if not options.calibrate and not rule:
        _log.info(
            "The answer is %r from a probability of %s.", classes[chosen["positive"]], threshold
        )
        return chosen
    sums = _validation_sums(model, summary)
    chosen |= {"rule": rule, "validation_rows": round(np.sum(sums["histogram"]))}
    if options.calibrate:
        chosen["temperature"] = _temperature(sums)
    if rule:
        chosen |= _threshold(model, sums, rule, chosen["positive"], chosen["temperature"] or 1)
    if chosen["validation_rows"] < _FEW_ROWS:
        _log.warning("That was chosen on only %d validation rows.", chosen["validation_rows"])
    if lacking := sums["examples"] - chosen["validation_rows"]:
        _log.warning(
            "That leaves out %d validation rows, at sites with too few people for curves.",
            lacking,
        )
    return chosen


def _positive_class(model: TrainedModel, asked: str | None, *, is_rule: bool) -> int:
    """Takes the class that the user names, or else the rarer. A class called yes or 1 stays
    positive under a plain probability, and wherever the other is not clearly rarer."""
    classes, mix = model.run.manifest["classes"], model.parameters.fixed["label_mix"]
    if asked is not None:
        (place,) = places_in(classes, [asked])
        return (
            place if place >= 0 else classes.index(check_choice("--positive_class", asked, classes))
        )
    is_clear = is_rule and min(mix) < _CLEARLY_RARER
    return int(mix[1] <= mix[0]) if is_clear else positive_class(classes, mix)


def _temperature(sums: dict[str, Any]) -> float:
    losses = Losses(np.sum(sums["histogram"]), sums["log_loss_by_temperature"])
    temperature = best_temperature(TEMPERATURES, losses)
    if temperature in (TEMPERATURES[0], TEMPERATURES[-1]):
        raise InputError(
            f"No temperature from {TEMPERATURES[0]:g} to {TEMPERATURES[-1]:g} fits the "
            "validation rows: the model gets all of them right, or is no better than a guess. "
            "Leave out --calibrate."
        )
    _log.info("The temperature is %.3g.", temperature)
    return temperature


def _threshold(
    model: TrainedModel, sums: dict[str, Any], rule: str, positive: int, temperature: float
) -> dict[str, Any]:
    """Under `--adapt`, a client with few positives gets lower probabilities, and would find fewer
    of them. So a goal for each class is met on the probabilities at the population's label mix."""
    at_usual_mix = bool(model.adaptation) and rule.partition("=")[0] in _BY_CLASS
    if at_usual_mix and "histogram_at_usual_mix" not in sums:
        raise InputError(f"{model.run.path} lacks sums for this. Run `fedweave evaluate` first.")
    histogram = np.array(sums["histogram_at_usual_mix" if at_usual_mix else "histogram"])
    edge, recall, specificity = best_threshold(histogram if positive else np.flip(histogram), rule)
    threshold, classes = (
        float(special.expit(special.logit(edge) / temperature)),
        model.run.manifest["classes"],
    )
    _log.info(
        "The answer is %r from a probability of %.3g%s. On all validation rows together, that has "
        "a recall of %.1f%% for %r and of %.1f%% for %r, which is the specificity.",
        *(classes[positive], threshold, ", before the correction for a label mix" * at_usual_mix),
        *(100 * recall, classes[positive], 100 * specificity, classes[1 - positive]),
    )
    return {"threshold": threshold, "at_usual_mix": at_usual_mix}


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
    if name in ("recall", "specificity") and (least := _probability(level)):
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


def _probability(value: str | None) -> float | None:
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
            "1,000 clients, and a run without privacy. A real site's --validation_share needs five "
            "people of each of two classes, or with more classes five right and five wrong "
            "answers. If it is such a run, run `fedweave evaluate` first."
        )
    return {**scores["calibration"], "examples": scores["examples"]}
