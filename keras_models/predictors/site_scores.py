"""What a real site makes of its clients' scores, so that each figure has enough people behind it.

The clients' steps return their measurements as `usage`, which never leaves. A `Party` holds those
of all the clients that the site was asked about, and returns what it may send.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from keras_models.base import screening
from keras_models.base.people import MIN_PEOPLE
from keras_models.predictors import scoring
from keras_models.predictors.base import Parameters, Predictor
from keras_models.tasks.base import RANKED, Task
from keras_models.tasks.registry import ENOUGH_OF_A_CLASS, counted_clients

State = dict[str, np.ndarray]
WITHHELD = -1  # in place of a count
_WHO = ("model", "trivial")
_DIGITS = 4  # of a mean over clients, whose exact fraction would give each client's


def score_client(
    predictor: Predictor,
    label_counts: tf.Tensor,
    parameters: Parameters,
    rows: scoring.Rows,
    detailed: bool,
) -> dict[str, Any]:
    """Returns the `scores` and `sums` of `scoring.score_client`, with what `Party` adds to them."""
    result = scoring.score_client(predictor, label_counts, parameters, rows, detailed, True)
    scores, sums = result["scores"], result["sums"]
    averaged = {name: scores[name] for name in (*_WHO, "shared_weight") if name in scores}
    means = tf.nest.map_structure(scoring.as_term, averaged)
    vectors = {name: term for name, term in sums.items() if "_by_" in name}
    usage = {"y": rows[1], "states": result["states"], "scores": scores, "vectors": vectors}
    common = {"means": means, "is_partial": tf.constant(0)}
    return {"scores": scores | common, "sums": sums | common, "usage": usage}


def measure_rows(
    predictor: Predictor, label_counts: tf.Tensor, parameters: Parameters, rows: scoring.Rows
) -> dict[str, Any]:
    """Returns the `states` of `scoring.measure_rows`, in the form of `Party.pooled`."""
    states = scoring.measure_rows(predictor, label_counts, parameters, rows)["states"]
    sums = {"overall": states["model"], "by_output": states["model"], **states}
    return {
        "states": {**sums, "is_partial": tf.constant(0)},
        "usage": {"y": rows[1], "states": states},
    }


class Party:
    """The measurements of a site's clients, and the person of each of their rows."""

    def __init__(
        self, task: Task, label_counts: np.ndarray, usages: Sequence[Any], people: Sequence[Any]
    ) -> None:
        self._task, self._label_counts = task, label_counts
        self._usages, self._people = usages, people
        self._everyone = tuple(range(len(usages)))
        self._targets = [usage["y"] for usage in usages]
        self._withheld = task.withheld(np.concatenate(self._targets), np.concatenate(people))
        self._can_average = functools.cache(self._safe_to_average)
        self._pooled_scores = functools.cache(self._scores_of_all_rows)

    def people_by_cell(self) -> np.ndarray:
        """Counts the people behind each output that is shown, and then behind all metrics."""
        people, state = np.concatenate(self._people), self._usages[0]["states"]["model"]
        rows = self._task.rows_by_output(np.concatenate(self._targets)) & ~self._withheld.outputs
        rows &= any(np.ndim(sums) for sums in state.values())  # or nothing is summed by output
        cells = np.c_[rows, np.full(len(rows), not self._withheld.metrics)]
        return screening.people_behind(cells, people)

    def withhold(self, is_rare: np.ndarray) -> None:
        """Also leaves out these cells of `people_by_cell`. Call it before asking for any value."""
        if is_rare.any():
            outputs, metrics, are_in_totals = self._withheld
            counts = self.people_by_cell()[:-1] * are_in_totals  # only a total needs cover
            outputs = outputs | screening.with_cover(is_rare[:-1], counts)
            is_all = is_rare[-1] and not are_in_totals
            metrics = (*metrics, *(self._task.metrics if is_all else self._task.by_output))
            self._withheld = self._withheld._replace(outputs=outputs, metrics=metrics)

    def scores(self, like: Any) -> Any:
        """Returns the party's own scores, in the structure of one client's."""
        means, clients = self._means(), [usage["scores"] for usage in self._usages]
        with np.errstate(invalid="ignore"):
            scores: Any = tree.map_structure(lambda term: term[0] / term[1], means)
        scores.update(means=means, is_partial=self._is_partial, counts=self._counts())
        if "errors" in like:
            scores["errors"] = {name: self._error(name) for name in like["errors"]}
        if "rows_by_expert" in like:
            rows = np.sum([client["rows_by_expert"] for client in clients], axis=0)
            is_rare = (rows > 0) & (rows <= self._rows_of_too_few_people())
            scores["rows_by_expert"] = np.where(is_rare.any(), WITHHELD, rows)
        return _like(like, scores)

    def sums(self, like: Any) -> Any:
        """Returns the party's terms in the sums over sites, in the structure of one client's."""
        state = self._total("model")
        sums: Any = {name: self._vector(name) for name in self._usages[0]["vectors"]}
        sums.update(means=self._means(), is_partial=self._is_partial)
        if "confusion" in like:
            sums["confusion"] = self._without_withheld(state)["confusion"]
        return _like(like, {**sums, "examples": state["examples"]})

    def pooled(self, like: Any) -> Any:
        """Returns the party's terms in the metric states of all sites' rows.

        `overall` is for the metrics that are never withheld alone, and `by_output` for the scores
        of single outputs. `model` and `trivial` are for the rest, and are zero if any is withheld.
        """
        states = {who: self._without_withheld(self._total(who)) for who in _WHO}
        sums = {"overall": states["model"], "by_output": states["model"]}
        if self._withheld.are_in_totals and not self._shows_nothing:
            sums["overall"] = tree.map_structure(_in_first_output, self._total("model"))
        if self._withheld.metrics:
            states = tree.map_structure(np.zeros_like, states)
        return _like(like, {**sums, **states, "is_partial": self._is_partial})

    @property
    def _is_partial(self) -> bool:
        return bool(self._withheld.outputs.any() or self._withheld.metrics)

    @property
    def _shows_nothing(self) -> bool:
        return {*self._withheld.metrics} >= {*self._task.metrics}

    def _means(self) -> dict[str, Any]:
        """Returns, for each scalar, its sum over the clients and the number of those."""
        first = self._usages[0]["scores"]
        means = {who: {name: self._mean(who, name) for name in first[who]} for who in _WHO}
        if self._is_partial and self._withheld.are_in_totals:
            means["trivial"] = self._estimated_guess(means)
        if "shared_weight" not in first:
            return means
        held = tuple(client for client in self._everyone if len(self._people[client]))
        if not held:
            return {**means, "shared_weight": np.zeros(2)}
        weights = [self._usages[client]["scores"]["shared_weight"] for client in held]
        sizes = [len(self._people[client]) for client in held]
        mean = np.average(weights, 0, None if self._can_average(held, False) else sizes)
        return {**means, "shared_weight": self._term(mean, len(held))}

    def _mean(self, who: str, name: str) -> np.ndarray:
        """Averages over the clients that a simulation would count, or else scores all the rows."""
        if name in self._withheld.metrics:
            return np.zeros(2)
        figures: Any = {index: self._figures(index, who) for index in self._everyone}
        counted = counted_clients(figures, name)
        # Without totals, each output's own sums leave too, so each must be safe.
        by_output = name in self._task.by_output or not self._withheld.are_in_totals
        if counted and self._can_average(tuple(counted), by_output):
            return self._term(np.mean([*counted.values()]), len(counted))
        return self._term(self._pooled_scores(who)[name], len(counted) or len(figures))

    def _figures(self, client: int, who: str) -> dict[str, Any]:
        """Returns a client's scalar scores, as `counted_clients` takes them."""
        usage = self._usages[client]
        scores = usage["scores"][who]
        if self._is_partial and not self._withheld.are_in_totals:
            scores = self._rescored[client][who]
        rarest = usage["scores"]["counts"].get("rarest_class", ENOUGH_OF_A_CLASS)
        known = {name: score for name, score in scores.items() if not np.isnan(score).any()}
        return {**known, "flagged": self._task.by_output if rarest < ENOUGH_OF_A_CLASS else ()}

    @functools.cached_property
    def _rescored(self) -> list[dict[str, State]]:
        return [
            {who: self._score(self._without_withheld(usage["states"][who])) for who in _WHO}
            for usage in self._usages
        ]

    def _vector(self, name: str) -> np.ndarray:
        """Returns the term of a score that each output has, such as its recall."""
        total, clients = np.sum([usage["vectors"][name] for usage in self._usages], axis=0)
        scores = total / np.maximum(clients, 1)
        if len(self._usages) > 1:
            is_safe = self._safe_outputs(self._everyone)[1:]
            scores = np.where(is_safe, scores, self._pooled_scores("model")[name])
        clients = np.where(self._withheld.outputs | self._shows_nothing, 0, clients)
        return np.transpose([*map(self._term, scores, clients)])

    def _term(self, score: Any, clients: int) -> np.ndarray:
        if np.isnan(score) or not clients:
            return np.zeros(2)
        return np.array([self._rounded(score) * clients, clients], np.float64)

    def _rounded(self, score: float) -> float:
        return float(f"{score:.{_DIGITS}g}") if len(self._usages) > 1 else score

    def _estimated_guess(self, means: dict[str, Any]) -> dict[str, np.ndarray]:
        """Replaces the guess's scores, which would give the size of a rare class.

        The guess is scored on typical targets instead. Only whether the model beats it is exact,
        so that a model which is no better than the guess never seems to be.
        """
        task, estimates = self._task, {}
        targets = tf.constant(task.typical_targets(self._label_counts))
        typical = self._score(task.measure(targets, task.guess(targets, self._label_counts)))
        for name, (total, clients) in means["model"].items():
            sign, exact = task.metrics[name].sign, means["trivial"][name][0]
            bound = min if sign * total > sign * exact else max
            estimate = sign * bound(sign * total, sign * typical[name] * clients)
            estimates[name] = np.array([estimate, clients]) if clients else np.zeros(2)
        return estimates

    def _counts(self) -> dict[str, Any]:
        state = self._total("model")
        if "actual" not in state:
            return {"examples": state["examples"]}
        held = state["actual"] if self._task.outputs == 2 else state["actual"][state["actual"] > 0]
        rarest = WITHHELD if self._is_partial else held.min()
        return {"examples": state["examples"], "rarest_class": rarest}

    def _error(self, name: str) -> float:
        """Returns the standard error of the mean over all clients, if that is what is shown."""
        is_rescored = any(
            self._figures(client, "model").get(name) != usage["scores"]["model"][name]
            for client, usage in enumerate(self._usages)
        )
        is_mean = self._mean("model", name)[1] == len(self._usages) and not is_rescored
        if not (is_mean and self._can_average(self._everyone, name in self._task.by_output)):
            return np.nan
        errors = [usage["scores"]["errors"][name] for usage in self._usages]
        return self._rounded(float(np.linalg.norm(errors)) / len(errors))

    def _safe_to_average(self, clients: tuple[int, ...], by_output: bool) -> bool:
        if len(self._usages) == 1:
            return True
        is_safe = self._safe_outputs(clients)
        return bool(is_safe[0] and (not by_output or all(is_safe[1:] | self._withheld.outputs)))

    def _safe_outputs(self, clients: tuple[int, ...]) -> np.ndarray:
        """Tells, for all rows and then for each output's, whether these clients' mean may leave.

        The pooled scores leave too. Their difference from the mean stands on the rows of the
        clients whose size is unusual, and of those that could not be shown alone.
        """
        cells, weights, exposed = [], [], []
        for client in clients:
            targets, people = self._targets[client], self._people[client]
            rows = np.c_[np.ones(len(people), bool), self._task.rows_by_output(targets)]
            alone = np.r_[False, self._task.withheld(targets, people).outputs]
            alone |= screening.are_few(screening.people_behind(rows, people))
            exposed.append(rows & alone)
            weights.append(np.where(rows, 1 / np.maximum(rows.sum(axis=0), 1), np.nan))
            cells.append(rows)
        by_client = [self._people[client] for client in clients]
        people = np.concatenate(by_client)
        unusual = screening.standing_out(np.concatenate(weights))
        counts = [screening.people_behind(rows, people) for rows in (np.vstack(cells), unusual)]
        is_rare = screening.are_few(np.array(counts)).any(axis=0)
        return ~is_rare & ~screening.few_clients_show(exposed, by_client)

    def _rows_of_too_few_people(self) -> int:
        """Returns the most rows that could all be of too few people."""
        _, rows = np.unique(np.concatenate(self._people), return_counts=True)
        return int(np.sort(rows)[1 - MIN_PEOPLE :].sum())

    def _scores_of_all_rows(self, who: str) -> State:
        state = self._total(who)
        return self._score(state if self._withheld.are_in_totals else self._without_withheld(state))

    def _total(self, who: str) -> State:
        states = [usage["states"][who] for usage in self._usages]
        join = {name: np.concatenate if name == RANKED else sum for name in states[0]}
        return {name: np.asarray(join[name]([state[name] for state in states])) for name in join}

    def _without_withheld(self, state: State) -> State:
        """Zeroes the withheld outputs in each sum that has an entry, or a row, for each output."""

        def shown(name: str, sums: np.ndarray) -> np.ndarray:
            if self._shows_nothing:
                return np.zeros_like(sums)
            if name in self._task.row_level or not (self._is_partial and np.ndim(sums)):
                return sums
            return (sums.T * ~self._withheld.outputs).T

        return {name: shown(name, sums) for name, sums in state.items()}

    def _score(self, state: Any) -> State:
        scores = self._task.scores(tree.map_structure(tf.convert_to_tensor, state))
        return {name: score.numpy() for name, score in scores.items()}


def _in_first_output(sums: np.ndarray) -> np.ndarray:
    """Moves all outputs' sums to the first, which keeps each total and nothing else."""
    if not sums.ndim:
        return sums
    merged = np.zeros_like(sums)
    merged.flat[0] = sums.sum()
    return merged


def _like(like: Any, value: Any) -> Any:
    """Gives `value` the order and the types of `like`."""
    if isinstance(like, dict):
        return {name: _like(like[name], value[name]) for name in like}
    return np.asarray(value, np.asarray(like).dtype)
