"""The loop over rounds. It knows no method by name."""

import time
from typing import Any

import numpy as np
import tree

from keras_models.inference import Parameters
from keras_models.options import InputError
from pipelines.reports.progress import progress
from pipelines.reports.scores import METRICS
from pipelines.training.evaluator import AnyEvaluator
from pipelines.training.feed import Feed
from pipelines.training.options import TrainOptions
from pipelines.training.run import Row, Run
from tff_algos.method import Method
from tfx_artifacts import arrays

_MOST_UNSAVED_SECONDS = 60


class Driver:
    def __init__(
        self, method: Method, feed: Feed, evaluator: AnyEvaluator, options: TrainOptions
    ) -> None:
        self._method = method
        self._feed = feed
        self._evaluator = evaluator
        self._options = options
        self._first_visit_bytes = method.first_visit_bytes()

    def first_row(self, state: Any) -> Row:
        return {"round": 0, "loss": None, **self._validation(state), "bytes_down": 0, "bytes_up": 0}

    def finish(self, run: Run) -> None:
        """Trains from the run's last checkpoint to its last round."""
        options, method = self._options, self._method
        checkpoint = run.last_checkpoint()
        if checkpoint.round < options.rounds:
            run.summary_file.unlink(missing_ok=True)
        history = checkpoint.history
        if checkpoint.round < options.rounds and checkpoint.round % options.validate_every:
            # It was validated only for being the last, which it no longer is.
            history[-1] = {
                k: None if k.startswith("validation_") else v for k, v in history[-1].items()
            }
        run.write_metrics(history)
        state = arrays.load(checkpoint.state_file, method.initialize())
        visited = {client for past in range(1, len(history)) for client in method.cohort(past)}
        saved_at = time.monotonic()
        with progress(
            str(options.method), checkpoint.round, options.rounds, options.metric
        ) as show:
            for number in range(len(history), options.rounds + 1):
                state, row = self._round(state, number, visited)
                last = number == options.rounds
                if last or number % options.validate_every == 0:
                    row.update(self._validation(state))
                history.append(row)
                overdue = time.monotonic() - saved_at > _MOST_UNSAVED_SECONDS
                if last or overdue or number % options.checkpoint_every == 0:
                    _require_finite(state, number)
                    run.commit(state, history)
                    saved_at = time.monotonic()
                show(row)

    def _round(self, state: Any, number: int, visited: set[int]) -> tuple[Any, Row]:
        started = time.perf_counter()
        cohort = self._method.cohort(number)
        loaders = [self._feed.client(client, self._method.client) for client in cohort]
        state, metrics = self._method.round(state, loaders)
        seconds = time.perf_counter() - started
        _require_finite(metrics, number)
        row = {"round": number, **{name: value.item() for name, value in metrics.items()}}
        row["bytes_down"] += len(set(cohort) - visited) * self._first_visit_bytes
        visited.update(cohort)
        return state, {**row, "seconds": round(seconds, 6)}

    def _validation(self, state: Any) -> Row:
        found = self._evaluator.validate(Parameters(state.model, self._method.fixed_parameters()))
        return {f"validation_{name}": found[name] for name in METRICS if found and name in found}


def _require_finite(values: Any, number: int) -> None:
    if not all(np.isfinite(array).all() for array in tree.flatten(values)):
        raise InputError(
            f"Training diverged by round {number}. Start a new run with a lower --learning_rate "
            "(or any rate of the method's own). This one keeps its last good checkpoint."
        )
