"""Chooses how much to adapt, on clients that are held out. "None" is among the choices."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_models.adaptation import statistics
from keras_models.adaptation.profiles import Adaptation, Strengths
from keras_models.predictors.adapted import Adapted, with_adaptation
from keras_models.predictors.base import Parameters
from tff_algos import runtime
from tff_algos.adaptation.calibration import best_temperature
from tff_algos.adaptation.computations import Trials, TrialSums, build_statistics, build_trials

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

    def __init__(self, predictor: Adapted, metric: str = "accuracy") -> None:
        self._predictor = predictor
        self._metric = metric if metric in _CHOOSING_METRICS else "accuracy"
        self._statistics = build_statistics(predictor)
        self._trials = build_trials(predictor, self._metric, 2 * len(CANDIDATES))

    def fit(self, parameters: Parameters, clients: FittingClients) -> tuple[Adaptation, Report]:
        """Takes the parameters of the wrapped predictor.

        With too few validation clients, training clients are also held out of the statistics in
        turn. The gain of such a client is the mean of two: that of the model, which has seen the
        client, and that of a stand-in classifier, which has not.
        """
        parameters = with_adaptation(parameters, self._predictor.none)
        training = _evenly(clients.training, _MAX_FOR_STATISTICS)
        with runtime.missing_clients() as missing:
            sums = self._statistics(parameters, training)
        # A client may only subtract sums that it has added.
        training = [client for at, client in enumerate(training) if at not in missing]
        validation = _evenly(clients.validation, _MAX_VALIDATION)
        too_few = len(validation) < _ENOUGH_VALIDATION_CLIENTS and len(training) > 1
        in_turn = _evenly(training, _MAX_IN_TURN) if too_few else []

        basis = statistics.principal_components(sums)
        sums = sums.projected(basis)
        ask = _Asker(functools.partial(self._trials, parameters), sums, basis)

        if validation:
            temperature = _best_temperature(ask(validation, [Strengths()]))
        elif shares := _evenly(clients.validation_shares, _MAX_VALIDATION):
            temperature = _best_temperature(ask(shares, [Strengths()]))
            temperature = max(temperature, min(1.0, temperature * _FAMILIARITY))
        else:
            temperature = 1.0
        own = [one._replace(temperature=temperature) for one in CANDIDATES]
        gains, stand_ins = _Gains(), []
        if validation:
            gains.add(ask(validation, own), [1, 0])
        if in_turn:
            found = ask(in_turn, [], [Strengths()], leave_out=True)
            stand_ins = [one._replace(temperature=_best_temperature(found)) for one in CANDIDATES]
            gains.add(ask(in_turn, own, stand_ins, leave_out=True), [0.5, 0.5])

        best = gains.best()
        chosen = own[best]
        if chosen.class_means:
            results = [ask(validation, [chosen])] if validation else []
            if in_turn:
                results.append(ask(in_turn, [], [stand_ins[best]], leave_out=True))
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
        return tf.nest.map_structure(lambda one: np.asarray(one, np.float32), adaptation), report


def describe(strengths: Strengths) -> Report:
    """Names the corrections that apply, and lists their strengths."""
    applied = [name for name in ("label_mix", "class_means") if getattr(strengths, name)]
    return {
        "chosen": "+".join(applied) or "none",
        "strengths": {name: round(float(one), 4) for name, one in strengths._asdict().items()},
    }


@dataclasses.dataclass(frozen=True)
class _Asker:
    """Has clients try some strengths with the model's logits, then some with the stand-in's."""

    run: Any
    sums: statistics.Sums
    basis: tf.Tensor

    def __call__(
        self,
        clients: Clients,
        own: Sequence[Strengths],
        stand_ins: Sequence[Strengths] = (),
        *,
        leave_out: bool = False,
    ) -> TrialSums:
        trials = Trials(
            self.sums,
            self.basis,
            leave_out=np.float64(leave_out),
            strengths=np.array([*own, *stand_ins], np.float32),
            stand_in=np.arange(len(own) + len(stand_ins)) >= len(own),
        )
        return self.run(trials, clients)


class _Gains:
    """Accumulates each candidate's gain over "none", paired by client."""

    def __init__(self) -> None:
        self.clients = 0
        self._sums, self._squares = np.zeros([2, len(CANDIDATES)])

    def add(self, results: TrialSums, weights: list[float]) -> None:
        """A client's gain weighs that of the model and that of the stand-in by `weights`."""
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
    return best_temperature(*(one.losses for one in results))


def _evenly(clients: Clients, most: int) -> list[Any]:
    count = min(len(clients), most)
    return [clients[at * len(clients) // count] for at in range(count)]
