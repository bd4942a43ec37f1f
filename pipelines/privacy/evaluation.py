"""Scores a private run: exactly on public rows, and on the clients' rows only with noise."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_models.adaptation import calibration
from keras_models.adaptation.profiles import Adaptation, Strengths
from keras_models.base.errors import InputError
from keras_models.predictors.adapted import Adapted
from keras_models.predictors.base import Parameters, with_fixed
from keras_models.tasks.registry import main_metric
from pipelines.clients.store import state_handle
from pipelines.evaluation.protocols import Evaluator
from pipelines.evaluation.scores import Scores
from pipelines.runs.checkpoint import Snapshot
from pipelines.runs.ledger import Ledger
from pipelines.runs.run import Fitted, Run
from tff_algos.analytics.adaptation import describe
from tff_algos.analytics.noisy_scores import build_noisy_score, score_from
from tff_algos.core.noise import gaussian
from tff_algos.runtime import ClientHandle
from tfx_artifacts.store import arrays

_STANDARD_ERRORS = 2  # by which the vote on `--adapt` must be won


class PrivateEvaluator(Evaluator):
    """Passes each figure of the clients' rows through the run's ledger, which adds the noise.

    It replaces the `exact` evaluator. The folder `run` need not exist until a score is charged.
    """

    def __init__(self, exact: Evaluator, run: Path) -> None:
        super().__init__(exact.server, exact.predictor)
        self._run, self._noisy_score = run, functools.cache(build_noisy_score)

    @functools.cached_property
    def validation_rows(self) -> dict[int, Any]:
        return dict(enumerate(self._server_parts("validation")))

    def protocols(self) -> list[str]:
        return ["global_test", "own_test"] if self._server_parts("global_test") else ["own_test"]

    def validate(self, snapshot: Snapshot, detailed: bool = False) -> Scores | None:
        parts = [*self.validation_rows.values()]
        return self.at_server(snapshot.parameters, parts) if parts else None

    def score(self, protocol: str, snapshot: Snapshot, detailed: bool = False) -> Scores:
        if protocol == "global_test":
            return self.at_server(snapshot.parameters, self._server_parts("global_test"))
        metric, limit = main_metric(self.task.kind), self.task.score_limit
        ledger, key = self._ledger(), arrays.sha256(snapshot.parameters.model)
        limits = {"limit": limit} if limit != 1 else {}
        if self.task.compares_rows and not ledger.samples_clients:
            return {metric: None}  # the noise hides a sum of figures that each person has alone
        if ledger.account.score_noise:
            sums = ledger.score(key, functools.partial(self._noisy_at_clients, ledger, snapshot))
            people = {} if ledger.samples_clients else {"people": max(round(sum(sums)), 1)}
            return {metric: score_from(self.task, sums), **limits, **people}

        def scaled_scores() -> list[float]:
            """The noise hides figures from 0 to 1, so each client's is scaled and clipped."""
            exact = Evaluator.score(self, protocol, snapshot)[f"{metric}_by_client"].values()
            return [min(score / limit, 1.0) for score in exact if score is not None]

        noisy = ledger.score(key, lambda: _noisy_mean(ledger, scaled_scores()))
        return {metric: limit * noisy, **limits}

    def _noisy_at_clients(self, ledger: Ledger, snapshot: Snapshot) -> list[float]:
        """Asks every client once, even one without test rows: who adds noise must be public."""
        (stored, saved), totals = snapshot, np.zeros(2)
        for predictor, parameters, clients in self._models(stored).values():
            numbers, by_person = clients or self._training, not ledger.samples_clients
            kind = "rows_with_people" if by_person else "rows"
            arguments = [[ClientHandle(number, kind, "test") for number in numbers]]
            if predictor.state_spec and not by_person:
                state_of = functools.partial(predictor.client_state, stored)
                arguments.append(
                    [state_of(n, self._ids[n], state_handle(saved, n)) for n in numbers]
                )
            query = self._noisy_score(
                predictor, noise=ledger.account.score_noise, by_person=by_person
            )
            totals += query(parameters, *arguments)["sums"]
        if not totals.any():
            raise InputError(
                "No site gave a score. The rounds are saved: when the sites are back, run "
                f"`fedweave evaluate {self._run}`."
            )
        return totals.tolist()

    def _fit(
        self, run: Run, predictor: Adapted, snapshot: Snapshot, parameters: Parameters
    ) -> Fitted | None:
        """Fits `--adapt` without gathering the clients' statistics.

        The temperature comes from the server's rows. The clients then vote on whether to adapt to
        their label mix, with noise and at the price of a round.
        """
        if predictor is not self.predictor:  # the budget holds back one vote, not one a prototype
            return None
        network, ledger = predictor.network, self._ledger()
        calibrated = Strengths(temperature=self._temperature(predictor, parameters))
        adapted = calibrated._replace(label_mix=1.0)
        adaptation = functools.partial(
            Adaptation.without_statistics, network.classes, network.width
        )

        if ledger.account.score_noise:
            reason = "in a private run, sites can't vote on a correction"
            return Fitted(adaptation(Strengths()), {"chosen": "none", "reason": reason})

        def accuracies(strengths: Strengths) -> list[float]:
            trial = with_fixed(snapshot.parameters, adaptations={None: adaptation(strengths)})
            exact = self.on_training_rows(snapshot._replace(parameters=trial))
            return [*exact["accuracy_by_client"].values()]

        def votes() -> list[float]:
            gains = np.subtract(accuracies(adapted), accuracies(calibrated))
            return list((np.sign(gains) + 1) / 2)  # a tie is half a vote

        key = f"adapt-{arrays.sha256(parameters.model)}"
        share = ledger.score(key, lambda: _noisy_mean(ledger, votes()))
        cohort = ledger.expected_cohort
        error = math.sqrt(0.25 / cohort + 0.5 * (ledger.noise_multiplier / cohort) ** 2)
        chosen = adapted if share > 0.5 + _STANDARD_ERRORS * error else calibrated
        return Fitted(adaptation(chosen), {**describe(chosen), "share_helped": share})

    def _temperature(self, predictor: Adapted, parameters: Parameters) -> float:
        forward = tf.function(predictor.logits_and_features, autograph=False, reduce_retracing=True)
        grid, losses = calibration.ADAPT_TEMPERATURES, []
        for load in self.validation_rows.values():
            x, y = load()
            losses.append(calibration.losses_by_temperature(forward(parameters, x)[0], y, grid))
        return calibration.best_temperature(grid, *losses)

    def _server_parts(self, pool: str) -> list[Any]:
        """A personal model reveals something of its client, whichever rows it is scored on."""
        return self.server.parts(pool) if self.predictor.has_shared_model else []

    def _ledger(self) -> Ledger:
        return Ledger(self._run, Run(self._run).manifest["options"])


def _noisy_mean(ledger: Ledger, figures: list[float]) -> float:
    """Samples the clients' figures, from 0 to 1, as a round does, and adds a round's noise.

    A client's (hits, misses) has a length of at most 1, so the clip of this sum is 1.
    """
    sampled = np.array(ledger.sample(figures))
    sums = np.add([sampled.sum(), (1 - sampled).sum()], gaussian(ledger.noise_multiplier, 2))
    hits, misses = np.maximum(sums, 1e-9)
    return float(hits / (hits + misses))
