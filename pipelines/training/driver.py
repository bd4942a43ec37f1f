"""The loop over rounds, for runs and for their trials. It knows no method by name."""

import functools
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from keras_models.core.structures import size_in_bytes
from keras_models.predictors.base import Parameters
from keras_models.tasks.registry import main_metric
from pipelines.clients.store import CACHED_COHORTS, state_handle
from pipelines.evaluation.protocols import Evaluator
from pipelines.options.training import TrainOptions
from pipelines.runs.checkpoint import Checkpoint, ClientStates, Entry, Row, Snapshot
from pipelines.runs.ledger import Ledger
from pipelines.runs.run import Run
from pipelines.training import monitoring
from pipelines.training.averaging import Averaged, RunState, latest
from pipelines.training.federation import Federation
from pipelines.training.monitoring import ClientLog, board, progress
from tff_algos import runtime
from tff_algos.core.types import REPORTED_COUNTS, ServerState
from tff_algos.templates.method import Cohort, Method

NO_STATES = ClientStates(Path(), {})  # before the first round, and in a trial
_MAX_UNSAVED_SECONDS = 60
_TRAFFIC = ("bytes_down", "bytes_up")
_SCORE_COLUMNS = ("validation_", "global_test_")  # only some rounds fill these
_PRIVATE_COLUMNS = {"loss", *REPORTED_COUNTS} - {*_TRAFFIC}  # a private run leaves these out
_log = logging.getLogger("fedweave")


class Driver:
    """Runs a method's rounds on a federation, with validation and checkpoints between them.

    A client downloads `encoder_weights` once, before its first round.
    """

    def __init__(
        self,
        federation: Federation,
        method: Method,
        evaluator: Evaluator,
        options: TrainOptions,
        encoder_weights: Any = (),
    ) -> None:
        self.method, self._description = method, method.describe_model()
        self._federation, self._evaluator, self._options = federation, evaluator, options
        self._one_time_bytes = self._description.one_time_bytes + size_in_bytes(encoder_weights)
        self._states = NO_STATES
        self._ledger: Ledger | None = None
        self._client_log: ClientLog | None = None
        self._warned: set[str] = set()
        self._saved_at, self._has_scored = 0.0, False

    def first_state(self) -> RunState:
        state = self.method.initialize()
        if not self._options.average_weights:
            return state
        if self.method.protocol == "own_test" or self.method.versioned_rows(state):
            raise InputError(
                "--average_weights needs a model that all clients share, and that the server "
                "stores whole in each round. Leave it out."
            )
        return Averaged.of(state)

    def first_row(self, state: RunState) -> Row:
        """Returns the metrics of round 0: the initial scores, and the traffic of planning."""
        traffic = {way: self.method.setting.plan.get(way, 0) for way in _TRAFFIC}
        row = {"round": 0, "loss": None, **self._scores(state), **traffic}
        metric = self._options.metric
        if self._options.patience and row.get(f"validation_{metric}") is None:
            _log.warning("The validation rows give no %s, so the run won't stop early.", metric)
        return row | self._federation.measured_traffic()

    def rounds(self, state: RunState, first: int, last: int) -> Iterator[tuple[RunState, Row]]:
        """Trains the rounds `first` to `last`, and yields the state and the metrics of each."""
        seen = {client for past in range(1, first) for client in self.method.sample_cohort(past)}
        for number in range(first, last + 1):
            new, row = self._round(latest(state), number, seen)
            state = state.followed_by(new) if isinstance(state, Averaged) else new
            yield state, row

    def finish(self, run: Run, checkpoint: Checkpoint) -> None:
        """Trains from that checkpoint until the run is finished."""
        options, history = self._options, checkpoint.history
        last = self._rewind(run, checkpoint)
        state = run.load(checkpoint.state_file, self.first_state())
        self._saved_at, callback = time.monotonic(), monitoring.callback()
        with (
            self._federation.training(run, self._evaluator.predictor),
            progress(str(options.method), checkpoint.round, last, str(options.metric)) as show,
            board(run, history) as log,
            runtime.Background() as background,
        ):

            def close_round(state: RunState, row: Row) -> None:
                self._record(run, history, state, row)
                show(history[-1])
                log(history[-1])
                if callback:
                    callback({**run.published(history[-1]), "run": run.path})

            for state, row in self.rounds(state, len(history), last):  # noqa: B020
                background.wait()
                # A user's callback runs in the user's thread.
                may_overlap = row["round"] < last and not callback
                if may_overlap and self._can_overlap(latest(state), row["round"]):
                    background.start(close_round, state, row)
                    continue
                close_round(state, row)
                if run.is_finished(history):
                    break

    def _rewind(self, run: Run, checkpoint: Checkpoint) -> int:
        """Removes what the run wrote after the checkpoint, and returns the last round to train."""
        history, options = checkpoint.history, self._options
        self._states, self._ledger = checkpoint.client_states, run.ledger()
        run.discard_after(checkpoint)
        last = checkpoint.round if run.is_finished(history) else run.manifest["options"]["rounds"]
        if checkpoint.round < last:
            run.summary_file.unlink(missing_ok=True)
            if checkpoint.round % options.validate_every:  # it was scored only for being the last
                scored = [name for name in history[-1] if name.startswith(_SCORE_COLUMNS)]
                history[-1] |= dict.fromkeys(scored)
        run.write_metrics(history)
        if options.log_clients:
            ids = self.method.setting.population.ids
            self._client_log = ClientLog(run.path, ids, checkpoint.round)
        return last

    def _round(self, state: ServerState, number: int, seen: set[int]) -> tuple[ServerState, Row]:
        """Trains one round. `seen` holds the clients of earlier rounds, and gains this one's."""
        started, method, ledger = time.perf_counter(), self.method, self._ledger
        if ledger:
            ledger.charge_round()
        secret = ledger if ledger and ledger.samples_clients else None
        everyone = [*method.setting.population.ids] if secret else []
        members = secret.sample(everyone) if secret else method.sample_cohort(number)
        with (
            self._federation.in_round(number),
            runtime.missing_clients() as missing,
            runtime.reading_ahead(self._next_clients(number)),
        ):
            state, metrics = method.run_round(state, self._cohort(members, number))
        seconds, metrics = time.perf_counter() - started, dict(metrics)
        by_client = metrics.pop("by_client", None)  # a user's method may not report it
        if self._client_log and by_client is not None:
            self._client_log.add(number, by_client)
        monitoring.require_finite(metrics, number)
        row = {"round": number, **{name: value.item() for name, value in metrics.items()}}
        if missing and "clients" in row:  # missing clients could not count themselves
            # A site is one member, but counts all the clients inside it.
            row["dropped_clients"] += max(len(members) - row["clients"], len(missing))
        newcomers: float = len(set(members) - seen)
        seen.update(members)
        if ledger:  # a private run may record only noisy or expected figures
            row = {name: value for name, value in row.items() if name not in _PRIVATE_COLUMNS}
        if secret:
            newcomers = secret.expected_cohort * (1 - secret.rate) ** (number - 1)
        row["bytes_down"] += round(newcomers * self._one_time_bytes)
        return state, {**row, "seconds": round(seconds, 6)}

    def _next_clients(self, number: int) -> list[runtime.ClientHandle]:
        """Returns the next round's clients, if they are known and unlikely to be cached."""
        method, options = self.method, self._options
        few = len(method.setting.population.ids) <= CACHED_COHORTS * options.clients_per_round
        if few or self._ledger or number >= options.rounds:
            return []
        return [*map(method.client_handle, method.sample_cohort(number + 1))]

    def _cohort(self, members: Sequence[int], round_number: int) -> Cohort:
        method, states = self.method, self._states

        def save(position: int, state: dict[str, Any] | runtime.KeptAtSite) -> None:
            if states is NO_STATES:  # a trial writes nothing
                return
            number = members[position]
            id = method.setting.population.ids[number]
            if isinstance(state, runtime.KeptAtSite):
                states.record(number, Entry(id, "", state.sha256))
            else:
                monitoring.require_finite(state, round_number)
                states.save(number, id, round_number, state)

        saved = [state_handle(states, n) or method.new_client_state(n) for n in members]
        return Cohort([*map(method.client_handle, members)], saved, save)

    def _can_overlap(self, state: ServerState, number: int) -> bool:
        """Says whether this round's scores and checkpoint can be made during the next round. That
        round must be certain to run, and must change nothing that a checkpoint holds."""
        options, method = self._options, self.method
        is_due = not (number % options.validate_every and number % options.checkpoint_every)
        keeps_records = self._ledger or self._client_log or not self._federation.is_simulated
        changes_in_place = method.keeps_client_state or method.versioned_rows(state)
        must_wait = options.patience or keeps_records or changes_in_place
        # The first scores trace their graphs, which only one thread may do at a time.
        return is_due and self._has_scored and not must_wait

    def _record(self, run: Run, history: list[Row], state: RunState, row: Row) -> None:
        """Adds a round to `history`, with its scores and a checkpoint if they are due."""
        options, method, number = self._options, self.method, row["round"]
        last = number == run.manifest["options"]["rounds"]
        due = number % options.validate_every == 0
        if last or (due and self._evaluator.validation_rows):
            everyone = list(method.setting.population.ids)
            cohort = functools.partial(self._cohort, everyone, number)
            method.before_evaluation(latest(state), cohort)
        if last or due:
            row.update(self._scores(state))
        history.append(row | self._federation.measured_traffic())
        last = run.is_finished(history)
        monitoring.require_progress(history, last=last)
        overdue = time.monotonic() - self._saved_at > _MAX_UNSAVED_SECONDS
        best = due and run.best_round(history) == number
        if last or overdue or best or number % options.checkpoint_every == 0:
            monitoring.require_finite(state, number)
            run.commit(state, history, self._states, method.versioned_rows(latest(state)))
            self._federation.committed(run)
            self._saved_at = time.monotonic()
            for warning in (*monitoring.warnings(history), *method.warnings(history)):
                if warning not in self._warned:
                    _log.warning("Round %d: %s", number, warning)
                    self._warned.add(warning)

    def _scores(self, state: RunState) -> Row:
        snapshot = Snapshot(Parameters(state.model, self._description.fixed), self._states)
        scores = self._evaluator.validate(snapshot) or {}
        kind = self.method.setting.population.task
        metrics = self._evaluator.task.metrics
        names = [name for name in metrics if name in scores and not metrics[name].baseline]
        row = {f"validation_{name}": scores[name] for name in names}
        if self._options.test_by_round:
            metric = main_metric(kind)
            row[f"global_test_{metric}"] = self._evaluator.score("global_test", snapshot)[metric]
        self._has_scored = True
        return row
