"""The loop over rounds. It knows no method by name."""

import functools
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_models.core.structures import size_in_bytes
from keras_models.predictors.base import Parameters
from keras_models.preprocessing.encoders import Encoder
from keras_models.tasks.metrics import METRICS, main_metric
from pipelines.clients.state import save_state
from pipelines.clients.store import CACHED_COHORTS, state_handle
from pipelines.evaluation.protocols import Evaluator
from pipelines.options.training import TrainOptions
from pipelines.runs.checkpoint import Checkpoint, Row, Snapshot
from pipelines.runs.client_log import ClientLog
from pipelines.runs.client_states import ClientStates, Entry
from pipelines.runs.ledger import Ledger
from pipelines.runs.run import Run
from pipelines.training import at_sites, health
from pipelines.training.progress import progress
from pipelines.training.tensorboard import board
from tff_algos import runtime
from tff_algos.core.types import ClientMetrics, ServerState
from tff_algos.templates.method import Cohort, Method, StatefulMethod

_MAX_UNSAVED_SECONDS = 60
_SCORED = ("validation_", "global_test_")  # columns that only some rounds fill
_UNREPORTED = {"loss", *ClientMetrics._fields} - {
    "bytes_down",
    "bytes_up",
}  # in a private run
_log = logging.getLogger("fedweave")


class Driver:
    def __init__(
        self, method: Method, encoder: Encoder, evaluator: Evaluator, options: TrainOptions
    ) -> None:
        self._method = method
        self._description = method.describe_model()
        self._evaluator = evaluator
        self._options = options
        self._one_time_bytes = self._description.one_time_bytes + size_in_bytes(encoder.weights)
        self._states = ClientStates(Path(), {})  # none, until a run is given
        self._ledger: Ledger | None = None
        self._client_log: ClientLog | None = None
        self._warned: set[str] = set()
        self._saved_at, self._has_scored = 0.0, False

    def first_row(self, state: ServerState) -> Row:
        """Its traffic is that of making the method's plan."""
        traffic = {way: self._method.setting.plan.get(way, 0) for way in ("bytes_down", "bytes_up")}
        row = {"round": 0, "loss": None, **self._scores(state), **traffic}
        return self._with_real_traffic(row)

    def _with_real_traffic(self, row: Row) -> Row:
        """Real bytes would tell the size of a private run's cohort, so it keeps the expected."""
        sites = at_sites.current()
        return {**row, **sites.new_traffic()} if sites and not self._options.private else row

    def finish(self, run: Run, checkpoint: Checkpoint) -> None:
        """Trains from that checkpoint until the run is finished."""
        options, method, self._ledger = self._options, self._method, run.ledger()
        rounds = run.manifest["options"]["rounds"]
        run.discard_after(checkpoint)
        history, self._states = checkpoint.history, checkpoint.client_states
        if run.is_finished(history):
            rounds = checkpoint.round
        else:
            run.summary_file.unlink(missing_ok=True)
        if checkpoint.round < rounds and checkpoint.round % options.validate_every:
            # It was scored only for being the last, which it no longer is.
            history[-1] = {k: None if k.startswith(_SCORED) else v for k, v in history[-1].items()}
        run.write_metrics(history)
        if options.log_clients:
            self._client_log = ClientLog(run.path, method.setting.population.ids, checkpoint.round)
        state = run.load(checkpoint.state_file, method.initialize())
        seen = {client for past in range(1, len(history)) for client in method.sample_cohort(past)}
        self._saved_at = time.monotonic()
        with (
            progress(str(options.method), checkpoint.round, rounds, str(options.metric)) as show,
            board(run, history) as log,
            runtime.Background() as background,
        ):

            def close(state: ServerState, row: Row) -> None:
                self._record(run, history, state, row)
                show(history[-1])
                log(history[-1])

            for number in range(len(history), rounds + 1):
                state, row = self._round(state, number, seen)
                background.wait()
                if number < rounds and self._can_overlap(state, number):
                    background.start(close, state, row)
                    continue
                close(state, row)
                if run.is_finished(history):
                    break

    def _can_overlap(self, state: ServerState, number: int) -> bool:
        """Says whether this round's scores and checkpoint can be made during the next round. That
        round must be certain to run, and must change nothing that a checkpoint holds."""
        options, method = self._options, self._method
        is_due = not (number % options.validate_every and number % options.checkpoint_every)
        keeps_more = self._ledger or self._client_log or at_sites.current()
        changes_in_place = isinstance(method, StatefulMethod) or method.versioned_rows(state)
        # The first scores trace their graphs, which only one thread may do at a time.
        return (
            is_due and self._has_scored and not (options.patience or keeps_more or changes_in_place)
        )

    def _record(self, run: Run, history: list[Row], state: ServerState, row: Row) -> None:
        """Adds a round to `history`, with its scores and a checkpoint if they are due."""
        options, method, number = self._options, self._method, row["round"]
        last = number == run.manifest["options"]["rounds"]
        due = number % options.validate_every == 0
        if last or (due and self._evaluator.validation_rows):
            everyone = list(method.setting.population.ids)
            method.before_evaluation(state, functools.partial(self._cohort, everyone, number))
        if last or due:
            row.update(self._scores(state))
        history.append(self._with_real_traffic(row))
        last = run.is_finished(history)
        health.require_progress(history, last=last)
        overdue = time.monotonic() - self._saved_at > _MAX_UNSAVED_SECONDS
        best = due and run.best_round(history) == number
        if last or overdue or best or number % options.checkpoint_every == 0:
            health.require_finite(state, number)
            run.commit(state, history, self._states, method.versioned_rows(state))
            if sites := at_sites.current():
                sites.committed(run)
            self._saved_at = time.monotonic()
            self._warn(history)

    def _round(self, state: ServerState, number: int, seen: set[int]) -> tuple[ServerState, Row]:
        started, ledger = time.perf_counter(), self._ledger
        everyone = self._method.setting.population.ids
        members = ledger.cohort([*everyone]) if ledger else self._method.sample_cohort(number)
        with runtime.missing_clients() as missing, runtime.reading_ahead(self._after(number)):
            state, metrics = self._method.run_round(state, self._cohort(members, number))
        seconds = time.perf_counter() - started
        if self._client_log and "by_client" in metrics:  # a method of a user's may report none
            metrics = dict(metrics)
            self._client_log.add(number, metrics.pop("by_client"))
        health.require_finite(metrics, number)
        row = {"round": number, **{name: value.item() for name, value in metrics.items()}}
        if missing and "clients" in row:  # they could not count themselves
            row["dropped_clients"] += len(members) - row["clients"]
        newcomers: float = len(set(members) - seen)
        seen.update(members)
        if ledger:  # a private run may record only noisy or expected figures
            row = {name: value for name, value in row.items() if name not in _UNREPORTED}
            newcomers = ledger.expected_cohort * (1 - ledger.rate) ** (number - 1)
        row["bytes_down"] += round(newcomers * self._one_time_bytes)
        return state, {**row, "seconds": round(seconds, 6)}

    def _after(self, number: int) -> list[runtime.ClientHandle]:
        """Returns the next round's clients, if they are known and unlikely to be cached."""
        method, options = self._method, self._options
        few = len(method.setting.population.ids) <= CACHED_COHORTS * options.clients_per_round
        if few or self._ledger or number >= options.rounds:
            return []
        return [*map(method.client_handle, method.sample_cohort(number + 1))]

    def _cohort(self, members: Sequence[int], round_number: int) -> Cohort:
        method, states = self._method, self._states

        def save(position: int, state: dict[str, Any] | runtime.KeptAtSite) -> None:
            number = members[position]
            id = method.setting.population.ids[number]
            if isinstance(state, runtime.KeptAtSite):
                states.record(number, Entry(id, "", state.sha256))
            else:
                health.require_finite(state, round_number)
                save_state(states, number, id, round_number, state)

        own = [state_handle(states, n) or method.new_client_state(n) for n in members]
        return Cohort([*map(method.client_handle, members)], own, save)

    def _warn(self, history: list[Row]) -> None:
        for warning in (*health.warnings(history), *self._method.warnings(history)):
            if warning not in self._warned:
                _log.warning("Round %d: %s", len(history) - 1, warning)
                self._warned.add(warning)

    def _scores(self, state: ServerState) -> Row:
        parameters = Parameters(state.model, self._description.fixed)
        snapshot = Snapshot(parameters, self._states)
        found = self._evaluator.validate(snapshot) or {}
        row = {f"validation_{name}": found[name] for name in METRICS if name in found}
        if self._options.test_by_round:
            metric = main_metric(self._method.setting.population.task)
            row[f"global_test_{metric}"] = self._evaluator.score("global_test", snapshot)[metric]
        self._has_scored = True
        return row
