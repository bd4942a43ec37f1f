"""What a private run may know of its dataset, how much noise it adds, and what it may score.

docs/privacy.md states the guarantee, and `runs/ledger.py` keeps the account.
"""

import dataclasses
import functools
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from keras_models.adaptation import calibration
from keras_models.adaptation.profiles import Adaptation, Strengths
from keras_models.architectures.names import is_file
from keras_models.base.errors import InputError
from keras_models.predictors.adapted import Adapted
from keras_models.predictors.base import Parameters, with_fixed
from keras_models.tasks.registry import main_metric
from pipelines.data.dataset import Dataset
from pipelines.data.options import Scheme
from pipelines.data.schema import statistics
from pipelines.evaluation.protocols import Evaluator
from pipelines.evaluation.scores import Scores
from pipelines.options.training import TrainOptions
from pipelines.runs.checkpoint import Snapshot
from pipelines.runs.ledger import Ledger, held_back, noise_for, sampling_rate
from pipelines.runs.run import Fitted, Run
from tff_algos.analytics.adaptation import describe
from tfx_artifacts.store import arrays

_FITTED = ("number", "category")  # images and text are encoded without looking at any row
_DEFAULT_CLIP = 0.5
_MIN_CLIENTS_PER_NOISE = 20  # in a cohort, for each unit of the noise multiplier
_STANDARD_ERRORS = 2  # by which the vote on `--adapt` must be won
_log = logging.getLogger("fedweave")


class PublicDatasetView(Dataset):
    """Replaces every statistic that `partition` took from the clients' rows by the server's."""

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset.path)
        parts, task = self.pools["pretrain"]["parts"], self.task
        has_fitted = any(feature["type"] in _FITTED for feature in self.features)
        if not has_fitted and not task.target_columns:
            return
        if not parts:
            raise InputError(
                "A private run fits its preprocessing on the server's rows, and this dataset has "
                "none. Pass --server_data FILE to `partition`, or to `train` with real sites."
            )
        inputs, labels, *_ = self.read(*parts)
        rows = pa.table(inputs) if has_fitted else None
        settings = task.fit(task.target_columns, labels) if task.target_columns else task.settings
        self.features = [
            statistics.fitted(feature, [statistics.measure(rows, feature)])
            if feature["type"] in _FITTED
            else feature
            for feature in self.features
        ]
        self.manifest = {**self.manifest, "features": self.features, "task": settings}

    def label_counts(self) -> np.ndarray:
        """Counts labels in the server's rows only."""
        return self._server_counts

    def numbers(self, *roles: str) -> list[int]:
        """Treats an anchor that was picked for its labels like any other training client."""
        options = self.manifest["options"]
        by_labels = Scheme.parse(options["scheme"] or "iid").kind == "labels"
        generated = options["scheme"] or options["clients"]
        if by_labels or (generated and options["domains"]):  # these make anchors before dealing
            return super().numbers(*roles)
        others = [role for role in roles if role != "anchor"]
        return super().numbers(*others, *["anchor"] * ("train" in roles))

    @functools.cached_property
    def _server_counts(self) -> np.ndarray:
        if not self.task.has_classes:
            return np.ones(len(self.strata), int)  # strata are not stored row by row
        labels = [self.read(part).labels for part in self.pools["pretrain"]["parts"]]
        return np.bincount(np.concatenate([np.zeros(0, int), *labels]), minlength=len(self.classes))


def resolve_privacy(options: TrainOptions, dataset: Dataset, *, adapt: bool) -> TrainOptions:
    """Returns the options with the noise, the clip and δ filled in, after checking them."""
    clients = len(dataset.numbers("anchor", "train"))
    if options.init and not is_file(options.init):
        raise InputError(
            f"A private run can't start from the run {options.init}: ε would not cover what that "
            "learnt from clients. Leave out --init, or pass a .keras file trained on public data."
        )
    delta = options.delta or min(1e-5, 0.1 / clients)
    if delta >= 1 / clients:
        raise InputError(
            f"delta must be below 1 / {clients:,} clients, or publishing one client's rows would "
            "meet the guarantee. Lower it, or leave it out."
        )
    noise = options.noise_multiplier
    if noise is None and options.epsilon:
        rate = sampling_rate(options.clients_per_round, clients)
        releases = options.rounds + held_back(adapt=adapt)
        noise = noise_for(options.epsilon, releases, rate, delta)
        if noise is None:
            raise InputError(f"No noise gives ε = {options.epsilon} at δ = {delta}. Raise either.")
    return dataclasses.replace(
        options,
        noise_multiplier=noise,
        update_clip=options.update_clip or _DEFAULT_CLIP,
        delta=delta,
        # Without a test split, global_test would pool the clients' rows.
        test_by_round=options.test_by_round and bool(dataset.pools["global_test"]["parts"]),
    )


def warn_of_uncovered_rows(dataset: Dataset) -> None:
    """Warns if `partition` did something with the clients' rows that ε does not cover."""
    if rows := dataset.server_rows_from_clients:
        _log.warning(
            "ε does not cover the %s rows that the server took from the clients. Partition again "
            "with --server_data FILE of public rows, or with --server_share 0.",
            f"{rows:,}",
        )
    if dataset.manifest.get("clients_split_together"):
        _log.warning(
            "An earlier fedweave made %s, in which one client's rows affect how the others' are "
            "split. ε does not cover that. Partition it again.",
            dataset.path,
        )


def fit_to_budget(run: Run, ledger: Ledger, done: int) -> None:
    """Lowers the run's rounds to those that its ε still allows."""
    options = run.manifest["options"]
    _log.info(
        "Each client's update is clipped to %g, and the noise multiplier is %g.",
        options["update_clip"],
        options["noise_multiplier"],
    )
    if ledger.expected_cohort < _MIN_CLIENTS_PER_NOISE * ledger.noise_multiplier:
        _log.warning(
            "With about %.0f clients a round, that noise may drown their updates. Privacy needs "
            "hundreds: raise --clients_per_round, or else --epsilon.",
            ledger.expected_cohort,
        )
    if (last := done + ledger.affordable(options["rounds"] - done)) < options["rounds"]:
        _log.warning(
            "ε = %g lasts only until round %d of %d, since rounds that were lost and repeated "
            "count too. A higher --epsilon allows more.",
            options["epsilon"],
            last,
            options["rounds"],
        )
        run.amend({"options": {**options, "rounds": last}})


class PrivateEvaluator(Evaluator):
    """Passes each figure of the clients' rows through the run's ledger, which adds the noise.

    It replaces the `exact` evaluator. The folder `run` need not exist until a score is charged.
    """

    def __init__(self, exact: Evaluator, run: Path) -> None:
        super().__init__(exact.server, exact.predictor, exact.secure_sum)
        self._run = run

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

        def scaled_scores() -> list[float]:
            """The noise hides figures from 0 to 1, so each client's is scaled and clipped."""
            exact = Evaluator.score(self, protocol, snapshot)[f"{metric}_by_client"].values()
            return [min(score / limit, 1.0) for score in exact if score is not None]

        noisy = self._ledger().score(arrays.sha256(snapshot.parameters.model), scaled_scores)
        return {metric: limit * noisy, **({"limit": limit} if limit != 1 else {})}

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

        def accuracies(strengths: Strengths) -> list[float]:
            trial = with_fixed(snapshot.parameters, adaptations={None: adaptation(strengths)})
            exact = self.on_training_rows(snapshot._replace(parameters=trial))
            return [*exact["accuracy_by_client"].values()]

        def votes() -> list[float]:
            gains = np.subtract(accuracies(adapted), accuracies(calibrated))
            return list((np.sign(gains) + 1) / 2)  # a tie is half a vote

        share = ledger.score(f"adapt-{arrays.sha256(parameters.model)}", votes)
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
