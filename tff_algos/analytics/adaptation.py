"""Fits `--adapt`: it chooses how much of each correction to apply, on clients that are held out."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_models.adaptation import statistics
from keras_models.adaptation.calibration import ADAPT_TEMPERATURES, best_temperature
from keras_models.adaptation.profiles import Adaptation, Strengths
from keras_models.predictors.adapted import Adapted
from keras_models.predictors.base import Parameters
from tff_algos import runtime
from tff_algos.analytics.adaptation_queries import Trials, TrialSums, build_statistics, build_trials

Report = dict[str, Any]  # the JSON of `adaptation` in docs/formats.md
Clients = Sequence[Any]  # each is `(x, y)`, or a handle or function that loads it

# These are the weights of the model and of the class means, from mild to strong.
_WEIGHTS = [(1, 0), (1, 0.03), (0.5, 0.03), *itertools.product((1, 0.5, 0.25), (0.1, 0.3))]
CANDIDATES = [  # the first is "none"
    Strengths(label_mix=mix, class_means=means, model=model)
    for (model, means), mix in itertools.product(_WEIGHTS, (0, 1))
]
# These scores do not depend on calibration, which follows the choice. For others, accuracy decides.
_CHOOSING_METRICS = ("accuracy", "balanced_accuracy", "macro_f1", "auc")
_ENOUGH_VALIDATION_CLIENTS = 5
_MAX_FOR_STATISTICS, _MAX_VALIDATION, _MAX_IN_TURN = 100, 30, 12  # clients
_ONE_STANDARD_ERROR = 0.84  # the level of a one-sided bound
_FAMILIARITY = 1.5  # a model may be this much surer on its training clients than it should be


class FittingClients(NamedTuple):
    training: Clients
    validation: Clients = ()  # clients that never trained
    validation_shares: Clients = ()  # rows that training clients set aside, if there are none


class AdaptationFitter:
    """Builds the federated computations once, and fits any weights of one predictor."""

    def __init__(
        self, predictor: Adapted, metric: str = "accuracy", secure_sum: bool = False
    ) -> None:
        self._predictor = predictor
        self._metric = metric if metric in _CHOOSING_METRICS else "accuracy"
        self._statistics = build_statistics(predictor, secure_sum)
        self._trials = build_trials(predictor, self._metric, 2 * len(CANDIDATES), secure_sum)

    def fit(self, parameters: Parameters, clients: FittingClients) -> tuple[Adaptation, Report]:
        """Returns the adaptation for these parameters, and the report of how it was chosen.

        With too few validation clients, training clients are also held out of the statistics in
        turn. The gain of such a client is the mean of two: that of the model, which has seen the
        client, and that of a stand-in classifier, which has not.
        """
        parameters = self._predictor.complete(parameters)
        training = _evenly(clients.training, _MAX_FOR_STATISTICS)
        with runtime.missing_clients() as missing:
            sums = self._statistics(parameters, training)["sums"]
        # A client may only subtract sums that it has added.
        training = [client for index, client in enumerate(training) if index not in missing]
        validation = _evenly(clients.validation, _MAX_VALIDATION)
        too_few = len(validation) < _ENOUGH_VALIDATION_CLIENTS and len(training) > 1
        in_turn = _evenly(training, _MAX_IN_TURN) if too_few else []

        basis = statistics.principal_components(sums)
        sums = sums.projected(basis)

        def ask(
            asked: Clients, with_model: Sequence[Strengths], with_stand_in: Sequence[Strengths] = ()
        ) -> TrialSums:
            """Has clients try some strengths on the model's logits, then some on the stand-in's."""
            strengths = np.array([*with_model, *with_stand_in], np.float32)
            stand_in = np.arange(len(strengths)) >= len(with_model)
            trials = Trials(sums, basis, np.float64(asked is in_turn), strengths, stand_in)
            return self._trials((parameters, trials), asked)["sums"]

        if validation:
            temperature = _best_temperature(ask(validation, [Strengths()]))
        elif shares := _evenly(clients.validation_shares, _MAX_VALIDATION):
            temperature = _best_temperature(ask(shares, [Strengths()]))
            temperature = max(temperature, min(1.0, temperature * _FAMILIARITY))
        else:
            temperature = 1.0
        candidates = _candidates(temperature)
        gains, stand_ins = _Gains(), []
        if validation:
            gains.add(ask(validation, candidates), [1, 0])
        if in_turn:
            stand_ins = _candidates(_best_temperature(ask(in_turn, [], [Strengths()])))
            gains.add(ask(in_turn, candidates, stand_ins), [0.5, 0.5])

        best = gains.best()
        chosen = candidates[best]
        if chosen.class_means:
            results = [ask(validation, [chosen])] if validation else []
            if in_turn:
                results.append(ask(in_turn, [], [stand_ins[best]]))
            chosen = chosen._replace(final_temperature=_best_temperature(*results))
        variation = statistics.estimate_variation(sums, basis)
        adaptation = Adaptation(variation, chosen)
        report = {
            **describe(chosen),
            "metric": self._metric,
            "gain": float(gains.mean[best]),
            "standard_error": float(gains.error[best]) if gains.clients > 1 else None,
            "validation_clients": len(validation),
            "training_clients_in_turn": len(in_turn),
        }
        return tf.nest.map_structure(
            lambda value: np.asarray(value, np.float32), adaptation
        ), report


def describe(strengths: Strengths) -> Report:
    """Names the corrections that apply, and lists their strengths."""
    applied = [name for name in ("label_mix", "class_means") if getattr(strengths, name)]
    return {
        "chosen": "+".join(applied) or "none",
        "strengths": {name: round(float(value), 4) for name, value in strengths._asdict().items()},
    }


def _candidates(temperature: float) -> list[Strengths]:
    return [strengths._replace(temperature=temperature) for strengths in CANDIDATES]


class _Gains:
    """Accumulates each candidate's gain over "none", paired by client."""

    def __init__(self) -> None:
        self.clients = 0
        self._sums, self._squares = np.zeros([2, len(CANDIDATES)])

    def add(self, results: TrialSums, weights: list[float]) -> None:
        """Adds clients. `weights` are those of the model's gain and of the stand-in's."""
        identity = np.eye(len(CANDIDATES))
        contrasts = np.kron(weights, identity - identity[0])
        self.clients += int(results.clients)
        self._sums += contrasts @ results.scores
        self._squares += np.sum(contrasts @ results.score_products * contrasts, axis=1)

    @property
    def mean(self) -> np.ndarray:
        return self._sums / max(self.clients, 1)

    @property
    def error(self) -> np.ndarray:
        scatter = np.maximum(self._squares - self._sums * self.mean, 0)
        return np.sqrt(scatter / (self.clients - 1) / self.clients)

    def best(self) -> int:
        """Picks the highest lower confidence bound. That of "none" is 0, and it wins ties."""
        if self.clients < 2:
            return 0
        from scipy.special import stdtrit  # slow to import

        margin = stdtrit(self.clients - 1, _ONE_STANDARD_ERROR) * self.error
        return int(np.argmax(np.round(self.mean - margin, 6)))


def _best_temperature(*results: TrialSums) -> float:
    return best_temperature(ADAPT_TEMPERATURES, *(result.losses for result in results))


def _evenly(clients: Clients, limit: int) -> list[Any]:
    """Picks at most `limit` clients, evenly spaced."""
    count = min(len(clients), limit)
    return [clients[index * len(clients) // count] for index in range(count)]
