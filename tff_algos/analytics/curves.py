"""Asks real sites for what curves, pooled areas and calibration need, in masked sums.

`keras_models.tasks.ranking` says how a site keeps its single rows out of them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.adaptation.calibration import calibration_losses, ranked_outcomes
from keras_models.base import screening
from keras_models.predictors.base import Parameters, Predictor
from keras_models.predictors.scoring import Rows
from keras_models.tasks import ranking
from tff_algos import runtime
from tff_algos.core.tracing import reusable
from tff_algos.rounds.query import build_query
from tff_algos.rounds.uploads import Sum

_LOSSES = "log_loss_by_temperature"
_NO_TOTAL = np.zeros([2, ranking.BINS], np.float32)


@runtime.registered
def build_curves(predictor: Predictor, *, each_row: bool, with_state: bool) -> tff.Computation:
    """Builds the computation that sums the sites' blurred histograms, for a classifier.

    Args:
        predictor: The model.
        each_row: Whether each row is predicted alone, or else a client's rows together.
        with_state: Whether each client also gives the state that `predictor.for_client` takes.

    Returns:
        `(<Parameters, total>@SERVER, {<x, y>}@CLIENTS[, {state}@CLIENTS] -> <curves=...@SERVER>)`.
        The sums have the keys of `calibration_sums`. Given a `total` of their histograms, the sites
        add only to the `correction` of its areas, and to the count of `rows`.
    """

    def predict(sent: tuple[Parameters, tf.Tensor], rows: Rows, state: Any = ()) -> dict[str, Any]:
        (parameters, total), (x, y) = sent, rows
        parameters = predictor.for_client(parameters, state) if state else parameters
        prediction = (predictor.each_row if each_row else predictor.zero_shot)(parameters, x)
        ranked, losses = ranked_outcomes(y, prediction), calibration_losses(y, prediction)
        curves = {name: tf.zeros_like(total) for name in ranked}
        curves |= {_LOSSES: losses, "correction": tf.zeros([3], tf.float64)}
        curves["rows"] = tf.constant(0)
        return {"curves": curves, "usage": {"ranked": ranked, "total": total}}

    sent_spec = predictor.parameter_spec, tf.TensorSpec(_NO_TOTAL.shape)
    specs = [sent_spec, predictor.rows_spec, *[predictor.state_spec] * with_state]

    @reusable((), *specs)
    def step(_: Any, *arguments: Any) -> Any:
        return tf.function(predict, autograph=False)(*arguments)

    return build_query(step, {"curves": Sum(is_score=True, screen=_screen)})


def _screen(values: list[Any], usages: list[Any], by_client: list[Any]) -> runtime.Screened:
    """A site gives all of its terms if each outcome has five people or none, and else zeros."""
    people, total = np.concatenate(by_client), usages[0]["total"]
    ranked = {
        name: [*map(np.concatenate, zip(*(usage["ranked"][name] for usage in usages), strict=True))]
        for name in usages[0]["ranked"]
    }
    outcomes = ranked["histogram"][0]
    counts = screening.people_behind(outcomes[:, None] == np.arange(2), people)
    counts *= not screening.are_few(counts).any()

    def without(is_rare: np.ndarray) -> dict[str, np.ndarray]:
        nothing = {name: np.zeros_like(value) for name, value in values[0].items()}
        if is_rare.any() or not counts.any():
            return nothing
        terms = {name: ranking.blurred(y, p, people) for name, (y, p) in ranked.items()}
        terms[_LOSSES] = np.sum([value[_LOSSES] for value in values], axis=0)
        if total.any():
            correction = ranking.correction(total, terms["histogram"], *ranked["histogram"])
            terms = {"correction": correction, "rows": np.array(len(people))}
        return {name: terms.get(name, zero).astype(zero.dtype) for name, zero in nothing.items()}

    return runtime.Screened(counts, without)


def calibration(curves: Callable[..., Any], parameters: Parameters, *clients: Any) -> Any:
    """Returns the sums of `calibration_sums` from the computation of `build_curves`, or None if
    no site could give them."""
    sums = dict(curves((parameters, _NO_TOTAL), *clients)["curves"])
    if not sums["histogram"].any():
        return None
    histograms = {name: ranking.coarsened(sums[name]) for name in sums if "histogram" in name}
    return {**histograms, _LOSSES: sums[_LOSSES]}


def pooled_areas(curves: Callable[..., Any], parameters: Parameters, *clients: Any) -> np.ndarray:
    """Returns `ranking.areas` of all the sites' rows, or NaN. It asks twice."""

    def ask(total: np.ndarray) -> Any:
        return curves((parameters, total), *clients)["curves"]

    total = ask(_NO_TOTAL)["histogram"]
    if not total.any() or (again := ask(total))["rows"] != round(total.sum(dtype=float)):
        return np.full(3, np.nan)  # no site gives any, or one has come or gone
    return np.clip(ranking.areas(total.astype(float)) + again["correction"], 0, 1)
