"""Fits `--adapt` within a private run's ε.

The clients' statistics are never gathered. The temperature comes from the server's rows, and the
clients vote, with noise and at the price of a round, on whether to adapt to their label mix.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from keras_models.adaptation.profiles import Strengths
from keras_models.predictors.adapted import Adapted, with_adaptation
from keras_models.predictors.base import Parameters
from pipelines.loading.server_data import ServerData
from pipelines.runs.adaptations import Fitted
from pipelines.runs.ledger import Ledger
from tff_algos.adaptation.calibration import best_temperature, losses_by_temperature
from tff_algos.adaptation.fitting import describe
from tfx_artifacts.store import arrays

_STANDARD_ERRORS = 2  # by which the vote must be won


def fit_privately(
    predictor: Adapted,
    server: ServerData,
    ledger: Ledger,
    score_clients: Callable[[Parameters], Sequence[float]],
    parameters: Parameters,
) -> Fitted:
    """`score_clients` returns each training client's accuracy, which only the ledger may see."""

    def having(strengths: Strengths) -> Parameters:
        own = predictor.none._replace(strengths=Strengths._make(np.array(strengths, np.float32)))
        return with_adaptation(parameters, own)

    logits_of = tf.function(predictor.logits_and_features, autograph=False, reduce_retracing=True)
    rows = (load() for load in server.parts("validation"))
    losses = [losses_by_temperature(logits_of(parameters, x)[0], y) for x, y in rows]
    calibrated = Strengths(temperature=best_temperature(*losses))
    adapted = calibrated._replace(label_mix=1.0)

    def votes() -> list[float]:
        gains = np.subtract(score_clients(having(adapted)), score_clients(having(calibrated)))
        return list((np.sign(gains) + 1) / 2)  # a tie is half a vote

    share = ledger.score(f"adapt-{arrays.sha256(parameters.model)}", votes)
    cohort = ledger.expected_cohort
    error = math.sqrt(0.25 / cohort + 0.5 * (ledger.noise_multiplier / cohort) ** 2)
    chosen = adapted if share > 0.5 + _STANDARD_ERRORS * error else calibrated
    return having(chosen).fixed["adaptation"], {**describe(chosen), "share_helped": share}
