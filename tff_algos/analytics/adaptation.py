"""Fits `--adapt`: it chooses how much of each correction to apply, on clients that are held out.

The server gets only sums over clients from the two queries. At real sites, each member of a cohort
is a party of one or more clients, so clients are counted in those sums.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.adaptation import at_sites, calibration, profiles, statistics
from keras_models.adaptation.profiles import Adaptation, Rows, Strengths
from keras_models.adaptation.statistics import Sums
from keras_models.base import screening
from keras_models.base.people import MIN_PEOPLE
from keras_models.core.structures import Tensors
from keras_models.predictors.adapted import Adapted
from keras_models.predictors.base import Parameters
from tff_algos import runtime
from tff_algos.core.tracing import reusable
from tff_algos.rounds.query import build_query
from tff_algos.rounds.uploads import Sum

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
# The level of the one-sided bound on a gain. The best of many candidates often passes a lenient one
# by chance, but the stand-in's gains are lower than the model's would be.
_LEVEL, _LEVEL_WITH_STAND_IN = 0.975, 0.84
# Fewer clients than this can't show how the next one may differ. On three hospitals, corrections
# that gained one point cost a fourth hospital twenty. So there the bound must be above this gain.
_FEW_JUDGES, _CLEAR_GAIN = 5, 0.02
_FAMILIARITY = 1.5  # a model may be this much surer on its training clients than it should be
_SMALL_PARTY = 0.25  # of the largest party's rows
_MAX_ROWS = 2000  # of one client; more would cost time and change little


class FittingClients(NamedTuple):
    training: Clients
    validation: Clients = ()  # clients that never trained
    validation_shares: Clients = ()  # rows that training clients set aside, if there are none
    parties: Sequence[
        Mapping[str, Any]
    ] = ()  # the dataset's entry for each of `training`, at sites


class Trials(NamedTuple):
    """Tells clients which strengths to try, and with what statistics."""

    sums: Sums  # of the training clients, projected on `basis`
    basis: tf.Tensor
    # 1 if the client is among those. It then subtracts its own sums, and takes `_stand_in_logits`.
    leave_out: tf.Tensor
    strengths: tf.Tensor  # [trials, fields of Strengths]


class TrialSums(NamedTuple):
    """Holds the float64 results of one client or, added up, of many."""

    clients: tf.Tensor
    gains: tf.Tensor  # each candidate's score minus that of "none", if the candidates were tried
    squared_gains: tf.Tensor
    losses: calibration.Losses  # of the last trial


class AdaptationFitter:
    """Builds the federated computations once, and fits any weights of one predictor."""

    def __init__(self, predictor: Adapted, metric: str = "accuracy", remote: bool = False) -> None:
        self._predictor = predictor
        self._metric = metric if metric in _CHOOSING_METRICS else "accuracy"
        self._statistics = build_statistics(predictor, remote)
        self._trials = build_trials(predictor, self._metric, remote)

    def fit(
        self, parameters: Parameters, clients: FittingClients
    ) -> tuple[Adaptation, Report] | None:
        """Returns the adaptation for these parameters, and the report of how it was chosen. It
        returns None if no training client gives its statistics.

        With too few validation clients, training clients are also held out of the statistics in
        turn. The model has seen them, so their gains are those of a stand-in that has not.
        """
        parameters = self._predictor.complete(parameters)
        if not (gathered := self._gather(parameters, clients)):
            return None
        sums, basis, training, at_real_sites = gathered
        validation, in_turn = _evenly(clients.validation, _MAX_VALIDATION), list[Any]()

        def ask(asked: Clients, strengths: Sequence[Strengths]) -> TrialSums:
            is_in_turn = np.float64(asked is in_turn)
            trials = Trials(sums, basis, is_in_turn, np.array(strengths, np.float32))
            return self._trials((parameters, trials), asked)["sums"]

        unadapted = ask(validation, [Strengths()]) if validation else None
        if not (unadapted and unadapted.losses.rows):  # none of them may be scored
            validation = []
        if (not unadapted or unadapted.clients < _ENOUGH_VALIDATION_CLIENTS) and sums.clients > 1:
            in_turn = _evenly(training, _MAX_IN_TURN)
        if unadapted and validation:
            temperature = _best_temperature(unadapted)
        elif shares := _evenly(clients.validation_shares, _MAX_VALIDATION):
            temperature = _best_temperature(ask(shares, [Strengths()]))
            temperature = max(temperature, min(1.0, temperature * _FAMILIARITY))
        else:
            temperature = 1.0
        candidates = _candidates(temperature)
        compared = [ask(validation, candidates)] if validation else []
        if in_turn:
            stand_ins = _candidates(_best_temperature(ask(in_turn, [Strengths()])))
            compared.append(ask(in_turn, stand_ins))

        best, gain, error = _best_candidate(compared, _LEVEL_WITH_STAND_IN if in_turn else _LEVEL)
        chosen = candidates[best]
        if chosen.class_means:
            results = [ask(validation, [chosen])] if validation else []
            if in_turn:
                results.append(ask(in_turn, [stand_ins[best]]))
            chosen = chosen._replace(final_temperature=_best_temperature(*results))
        adaptation = Adaptation(statistics.estimate_variation(sums, basis), chosen)
        report = {
            **describe(chosen),
            "metric": self._metric,
            "gain": gain,
            "standard_error": error,
            "validation_clients": int(compared[0].clients) if validation else 0,
            "training_clients_in_turn": int(compared[-1].clients) if in_turn else 0,
            **at_real_sites,
        }
        return tf.nest.map_structure(lambda part: np.asarray(part, np.float32), adaptation), report

    def _gather(
        self, parameters: Parameters, clients: FittingClients
    ) -> tuple[Sums, tf.Tensor, Clients, Report] | None:
        """Returns the projected sums, their basis, the clients that are in them, and what a report
        says of real sites. A client may only subtract sums that it has added."""
        width = len(self._predictor.unfitted.variation.projection)
        everyone = range(len(clients.training))
        asked = _large_enough(clients.parties, width) if clients.parties else everyone
        if not (asked := _evenly(asked, _MAX_FOR_STATISTICS)):
            return None
        with runtime.missing_clients() as missing:
            result = self._statistics(parameters, [clients.training[n] for n in asked])["sums"]
        if not (added := [number for index, number in enumerate(asked) if index not in missing]):
            return None
        sums, report = result["sums"], {}
        # A unit that any site hides is dropped for all, so every client subtracts what it added.
        shown = np.equal(result.get("hidden_units", np.zeros(width)), 0)
        if clients.parties:
            left_out = len(clients.parties) - len(added)  # not by name, since exports hold it
            report = {"left_out": left_out, "units": int(shown.sum()), "of_units": width}
            sums = sums.projected(np.diag(shown).astype(float))
        basis = statistics.principal_components(sums) * shown[:, None].astype(float)
        return sums.projected(basis), basis, [clients.training[n] for n in added], report


def describe(strengths: Strengths) -> Report:
    """Names the corrections that apply, and lists their strengths."""
    applied = [name for name in ("label_mix", "class_means") if getattr(strengths, name)]
    return {
        "chosen": "+".join(applied) or "none",
        "strengths": {name: round(float(value), 4) for name, value in strengths._asdict().items()},
    }


@runtime.registered
def build_statistics(predictor: Adapted, remote: bool) -> tff.Computation:
    """Builds `(Parameters@SERVER, {<x, y>}@CLIENTS -> <sums=<sums=Sums>@SERVER>)`.

    `remote` clients are at real sites, which also count their `hidden_units`.
    """
    classes, inputs = predictor.network.classes, predictor.rows_spec[0].shape[1:].num_elements()

    def measure(parameters: Parameters, x: tf.Tensor, y: tf.Tensor) -> tuple[Any, tf.Tensor]:
        _, features = predictor.logits_and_features(parameters, x)
        hidden = {"hidden_units": tf.zeros(features.shape[1:], tf.int32)} if remote else {}
        return {"sums": statistics.client_sums(features, y, classes), **hidden}, features

    def screen(_: list[Any], usages: list[Any], people: list[Any]) -> runtime.Screened:
        features = [usage["features"] for usage in usages]
        site = at_sites.SiteStatistics(features, *_sampled(usages, people), classes, inputs)
        return runtime.Screened(site.people_by_cell(), site.without)

    upload = Sum(screen=screen if remote else None)
    return _summed(measure, predictor.parameter_spec, predictor.rows_spec, upload)


@runtime.registered
def build_trials(predictor: Adapted, metric: str, remote: bool) -> tff.Computation:
    """Builds `(<Parameters, Trials>@SERVER, {<x, y>}@CLIENTS -> <sums=TrialSums@SERVER>)`.

    A client adapts without its labels, and then scores the result by `metric`.
    """
    task, classes = predictor.task, predictor.network.classes
    width, components = predictor.unfitted.variation.projection.shape
    spec = Trials(
        sums=Sums.spec(classes, components),
        basis=tf.TensorSpec([width, components], tf.float64),
        leave_out=tf.TensorSpec([], tf.float64),
        strengths=tf.TensorSpec([None, len(Strengths._fields)]),
    )

    def measure(sent: tuple[Parameters, Trials], x: tf.Tensor, y: tf.Tensor) -> tuple[Any, ...]:
        parameters, trials = sent
        logits, features = predictor.logits_and_features(parameters, x)
        projected = tf.cast(features, tf.float64) @ trials.basis
        if remote:  # a class that only this site has was withheld
            terms = at_sites.site_terms(projected, y, trials.sums.rows > 0, trials.sums.weights > 0)
        else:
            terms = statistics.client_sums(projected, y, classes)
        pairs = zip(trials.sums, terms, strict=True)
        others = Sums._make(total - trials.leave_out * term for total, term in pairs)
        variation = statistics.estimate_variation(others, trials.basis)
        seen = Rows(logits, variation.coordinates(features), parameters.fixed["label_mix"])
        stand_in = _stand_in_logits(variation, seen)
        shown = seen._replace(logits=tf.where(trials.leave_out > 0, stand_in, logits))

        def attempt(trial: tf.Tensor, scores: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, ...]:
            strengths = Strengths._make(tf.unstack(trials.strengths[trial]))
            profile = profiles.estimate_profile(Adaptation(variation, strengths), shown)
            adapted = profiles.adapted_logits(strengths, shown, profile)
            score = task.scores(task.measure(y, task.predict(adapted)))[metric]
            return trial + 1, tf.tensor_scatter_nd_update(scores, [[trial]], [score]), adapted

        start = (0, tf.zeros([len(CANDIDATES)], tf.float64), logits)
        _, scores, last = tf.while_loop(
            lambda trial, *_: trial < tf.shape(trials.strengths)[0],
            attempt,
            start,
            parallel_iterations=1,
        )
        scores = tf.where(tf.math.is_nan(scores), tf.zeros_like(scores), scores)  # one class's AUC
        gains = scores - scores[0]
        losses = calibration.losses_by_temperature(last, y, calibration.ADAPT_TEMPERATURES)
        return TrialSums(tf.ones([], tf.float64), gains, gains**2, losses), ()

    def screen(values: list[Any], usages: list[Any], people: list[Any]) -> runtime.Screened:
        labels, people = _sampled(usages, people)
        judges = np.array(at_sites.judges(task, metric, labels, people))  # for losses, for gains
        cells = np.repeat(judges.T, [*map(len, people)], axis=0)

        def without(is_rare: np.ndarray) -> dict[str, Any]:
            of_losses, of_gains = (_total(values, kept) for kept in judges & ~is_rare[:, None])
            return {**of_gains, "losses": of_losses["losses"]}

        return runtime.Screened(screening.people_behind(cells, np.concatenate(people)), without)

    upload = Sum(is_score=True, screen=screen if remote else None)
    return _summed(measure, (predictor.parameter_spec, spec), predictor.rows_spec, upload)


def _stand_in_logits(variation: statistics.ClientVariation, rows: Rows) -> tf.Tensor:
    """Classifies by the other clients' class means (linear discriminant analysis).

    A model makes few errors on a client that it trained on, which hides what adapting would gain
    on a new one. This classifier has not seen the client, so it errs as on a new one.
    """
    weights = variation.class_means / (1 + variation.shift_variance)
    bias = tf.math.log(rows.population_mix) - tf.reduce_sum(weights * variation.class_means, 1) / 2
    return tf.matmul(rows.coordinates, weights, transpose_b=True) + bias


def _summed(
    measure: Callable[..., Any], server_spec: Any, rows_spec: Any, upload: Sum
) -> tff.Computation:
    """Builds the query that sums the first result of `measure`. The second is for the screen."""
    has_screen = bool(upload.screen)

    @reusable((), server_spec, rows_spec)
    def step(_: tuple[()], sent: Any, rows: Tensors) -> dict[str, Any]:
        # It picks the same rows on every call, so that a client can subtract what it once added.
        order = tf.argsort(tf.random.stateless_uniform(tf.shape(rows[1]), [0, 0]), stable=True)
        x, y = (tf.gather(values, order[:_MAX_ROWS]) for values in rows)
        sums, features = tf.function(measure, autograph=False)(sent, x, y)
        usage = {"rows": order[:_MAX_ROWS], "y": y, "features": features}
        return {"sums": sums, "usage": usage} if has_screen else {"sums": sums}

    return build_query(step, {"sums": upload})


def _sampled(usages: list[Any], people: list[Any]) -> tuple[list[Any], list[Any]]:
    """Returns each client's labels and people, for the rows that `_summed` picked."""
    pairs = zip(usages, people, strict=True)
    return [usage["y"] for usage in usages], [behind[usage["rows"]] for usage, behind in pairs]


def _total(values: list[Any], kept: np.ndarray) -> Any:
    return tf.nest.map_structure(lambda *terms: np.array(terms)[kept].sum(axis=0), *values)


def _large_enough(parties: Sequence[Mapping[str, Any]], width: int) -> list[int]:
    """Leaves out a party that is so small that the units it must hide would cost the others."""
    rows = [party["shares"]["main"] for party in parties]
    least = min(screening.ROWS_PER_UNIT * width, max(rows) * _SMALL_PARTY)
    people = [party["people"]["main"] for party in parties]
    return [n for n in range(len(parties)) if rows[n] >= least and people[n] >= MIN_PEOPLE]


def _candidates(temperature: float) -> list[Strengths]:
    return [strengths._replace(temperature=temperature) for strengths in CANDIDATES]


def _best_candidate(compared: list[TrialSums], level: float) -> tuple[int, float, Any]:
    """Returns the best candidate's index, its mean gain over "none", and the standard error.

    The best has the highest mean of those whose lower confidence bound is above 0. If there is no
    such candidate, it is "none".
    """
    from scipy.special import stdtrit  # slow to import

    clients = sum(int(results.clients) for results in compared)
    if clients < 2:
        return 0, 0.0, None
    sums = np.sum([results.gains for results in compared], axis=0)
    squares = np.sum([results.squared_gains for results in compared], axis=0)
    mean = sums / clients
    error = np.sqrt(np.maximum(squares - sums * mean, 0) / (clients - 1) / clients)
    bounds = mean - stdtrit(clients - 1, level) * error
    bounds[1:] -= _CLEAR_GAIN if clients < _FEW_JUDGES else 0.0
    best = int(np.argmax(np.where(np.round(bounds, 6) > 0, np.round(mean, 6), 0)))
    return best, float(mean[best]), float(error[best])


def _best_temperature(*results: TrialSums) -> float:
    losses = (result.losses for result in results)
    return calibration.best_temperature(calibration.ADAPT_TEMPERATURES, *losses)


def _evenly(clients: Clients, limit: int) -> list[Any]:
    """Picks at most `limit` clients, evenly spaced."""
    count = min(len(clients), limit)
    return [clients[index * len(clients) // count] for index in range(count)]
