"""Chooses among the candidates by successive halving (Jamieson and Talwalkar 2016).

Each candidate is a run in the folder of a sweep. One that stays in the race is resumed for more
rounds, so the winner is the very run that its options give from the start. No test row is read.
"""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_models.base.errors import InputError
from keras_models.tasks.registry import METRICS
from pipelines.choosing.candidates import Candidates, for_experts
from pipelines.data.dataset import Dataset
from pipelines.evaluation.protocols import Evaluator
from pipelines.evaluation.summary import totals
from pipelines.experiments import sweep
from pipelines.experiments.variants import Settings
from pipelines.reports.text.choice import describe_settings, describe_trial
from pipelines.reports.text.figures import counted
from pipelines.runs.checkpoint import Row
from pipelines.runs.run import Run
from pipelines.training.averaging import latest_snapshot
from pipelines.training.config import RunConfig
from pipelines.training.monitoring import DivergedError
from tfx_artifacts.store import folders

# Accuracy on a few clients jumps with single rows, and would often pick a candidate by chance.
_STEADY_METRICS = ("brier", "log_loss")
_WHILE_CHOOSING = {"test_by_round": False, "patience": None, "log_clients": False}
_SIGNIFICANCE = 0.05
# Another setting must beat the usual one by this much. A few validation clients often favour it by
# chance, and the training clients' own rows favour a model that knows those clients by heart.
_LEAD_ON_FEW_CLIENTS, _LEAD_ON_OWN_ROWS, _ENOUGH_CLIENTS = 0.01, 0.02, 10
_log = logging.getLogger("fedweave")


class Chosen(NamedTuple):
    settings: Settings  # what was added to the user's options
    run: Run  # which has finished its rounds
    record: dict[str, Any]  # how it was chosen: `choice` in docs/formats.md


class Search:
    """Trains `candidates` in `folder`. Each also has the user's `options`."""

    def __init__(
        self, folder: Path, dataset: Dataset, options: Settings, candidates: Candidates
    ) -> None:
        self._folder, self._dataset, self._options = folder, dataset, options
        self._candidates, self._trials, self._notes = candidates, list[sweep.Trial](), list[str]()
        # A site that fails says nothing about a setting, so it stops the command, which can go on.
        self._failure = DivergedError if dataset.sites else Exception
        self._reported = dataset.task.resolve_metric(options.get("metric"))
        steady = [name for name in _STEADY_METRICS if name in dataset.task.metrics]
        self._metric = self._reported if "metric" in options else next(iter(steady), self._reported)

    def run(self) -> Chosen:
        for note in self._candidates.notes:
            self._note(note)
        settings = self._candidates.shared | self._race()
        with self._finished(settings) as (run, evaluator):
            scores = self._by_client(evaluator, _kept(run, evaluator))
            if settings.get("average_weights"):
                last = self._by_client(evaluator, latest_snapshot(run, evaluator.parameter_spec))
                if self._is_clearly_better(last, scores):
                    self._note("The last round's weights are clearly better than their mean.")
                    del settings["average_weights"]
        if self._candidates.may_route:
            settings = self._routed(settings, scores) or settings
        with self._finished(settings) as (run, _):
            return Chosen(settings, run, self._record(run))

    def _race(self) -> Settings:
        """Returns the settings, with their `rounds`, that scored best at any rung."""
        candidates = self._candidates
        racing, dropped = candidates.settings, list[Settings]()  # the best of those comes first
        for rounds in candidates.rungs:
            _log.info(
                "Trying %s for %s.", counted(len(racing), "setting"), counted(rounds, "round")
            )
            trials = [self._try(settings, rounds) for settings in racing]
            while dropped and all("failure" in trial for trial in trials):
                trials.append(self._try(dropped.pop(0), rounds))
            self._trials += trials
            if not (ranked := self._ranked(trials)):
                break
            if candidates.may_stop_early and self._ranked(self._trials)[0]["rounds"] * 4 <= rounds:
                break  # two doublings of the rounds have brought no better score
            in_order, count = [trial["settings"] for trial in ranked], max(len(ranked) // 2, 1)
            racing, dropped = in_order[:count], in_order[count:] + dropped
        last = candidates.rungs[-1]
        allowed = [t for t in self._trials if candidates.may_stop_early or t["rounds"] == last]
        if best := self._ranked(allowed):
            return best[0]["settings"] | {"rounds": best[0]["rounds"]}
        if not (working := [trial for trial in trials if "failure" not in trial]):
            raise InputError(trials[0]["failure"])
        self._note("The validation rows give no score, so the run takes the usual settings.")
        return working[0]["settings"] | {"rounds": last}

    def _try(self, settings: Settings, rounds: int) -> sweep.Trial:
        """Trains a candidate up to that round, unless an interrupted command got that far."""
        shared = self._candidates.shared
        every = {"validate_every": self._candidates.rungs[0] or 1}
        options = self._options | shared | settings | _WHILE_CHOOSING | every | {"rounds": rounds}
        with sweep.catching_failure(self._failure) as outcome:
            if len(history := self._history(path := self._path(options))) <= rounds:
                with sweep.training(path, self._dataset, options):
                    history = self._history(path)
            row = history[rounds]
            outcome["scores"] = {m: row.get(f"validation_{m}") for m in self._metrics}
        trial = {"settings": settings, "rounds": rounds, **outcome}
        _log.info("  %s", describe_trial(trial))
        return trial

    @property
    def _metrics(self) -> list[str]:
        return [*dict.fromkeys([self._reported, self._metric])]

    def _ranked(self, trials: list[sweep.Trial]) -> list[sweep.Trial]:
        """Sorts the trials that have a score, best first. Of equals, the earlier comes first."""
        scored = [t for t in trials if t.get("scores", {}).get(self._metric) is not None]
        sign, usual = METRICS[self._metric].sign, self._candidates.settings[0]

        def rank(trial: sweep.Trial) -> float:
            score = trial["scores"][self._metric]
            return -sign * score - (self._lead(score) if trial["settings"] == usual else 0)

        return sorted(scored, key=rank)

    def _lead(self, score: float) -> float:
        """Returns by how much another setting must beat the usual one, which has this score."""
        dataset = self._dataset  # a real site has several clients inside
        judges = sum(dataset.clients[n].get("clients", 1) for n in dataset.numbers("validation"))
        if judges >= _ENOUGH_CLIENTS:
            return 0.0
        is_share = self._metric in _STEADY_METRICS or METRICS[self._metric].unit == "%"
        lead = _LEAD_ON_FEW_CLIENTS if judges else _LEAD_ON_OWN_ROWS
        return lead if is_share else lead * abs(score)

    def _routed(self, settings: Settings, shared_scores: dict[str, float]) -> Settings | None:
        """Lets DDOME plan with the winner's settings. Returns them with routing, if that pays."""
        _log.info("Looking for kinds of client, with %s.", describe_settings(settings))
        given = self._options
        routed = {name: value for name, value in settings.items() if name != "experts"}
        trial = {"trial_rounds": self._candidates.rungs[0] or 1, **routed, **given, "rounds": 0}
        with sweep.catching_failure(self._failure) as outcome:
            with sweep.training(self._final_path(trial), self._dataset, trial) as (run, _):
                plan = run.manifest["plan"]
            self._notes.append(plan["reason"])
            if plan["experts"] == 1:
                return None
            _log.info("Training the %d experts.", plan["experts"])
            added = for_experts(self._dataset, routed | given)
            routed |= {name: value for name, value in added.items() if name not in given}
            with self._finished(routed) as (run, evaluator):
                scores = self._by_client(evaluator, _kept(run, evaluator))
            if not self._is_clearly_better(shared_scores, scores):
                return routed
        why = outcome.get("failure", "After all the rounds, one model was clearly better.")
        self._note(f"Routing was tried, and dropped. {why}")
        return None

    @contextlib.contextmanager
    def _finished(self, settings: Settings) -> Iterator[tuple[Run, Evaluator]]:
        """Yields the run with exactly these settings, and trains what it lacks."""
        options = self._options | settings
        with sweep.training(self._final_path(options), self._dataset, options) as opened:
            yield opened

    def _final_path(self, options: Settings) -> Path:
        """A candidate that has trained past the chosen round must be trained again, elsewhere."""
        path, rounds = self._path(options), RunConfig.of(self._dataset, options).train.rounds
        is_past = len(self._history(path)) - 1 > rounds
        return path.with_name(f"{path.name}-{rounds}") if is_past else path

    def _path(self, options: Settings) -> Path:
        config = RunConfig.of(self._dataset, options)
        return self._folder / sweep.run_name(self._dataset, config, ignoring={"rounds"})

    @staticmethod
    def _history(path: Path) -> list[Row]:
        return Run(path).last_checkpoint().history if folders.kind_of(path) == "run" else []

    def _by_client(self, evaluator: Evaluator, snapshot: Any) -> dict[str, float]:
        clients = (evaluator.validate(snapshot) or {}).get("clients", {})
        scores = {name: figures.get(self._metric) for name, figures in clients.items()}
        return {name: score for name, score in scores.items() if score is not None}

    def _is_clearly_better(self, scores: dict[str, float], others: dict[str, float]) -> bool:
        from scipy.stats import ttest_1samp  # slow to import

        gains = np.array([scores[name] - others[name] for name in scores if name in others])
        if len(gains) < 2 or not np.ptp(gains):
            return False
        lead = self._lead(float(np.mean([*others.values()])))
        test = ttest_1samp(METRICS[self._metric].sign * gains, lead, alternative="greater")
        return bool(test.pvalue < _SIGNIFICANCE)

    def _note(self, note: str) -> None:
        _log.info("%s", note)
        self._notes.append(note)

    def _record(self, chosen: Run) -> dict[str, Any]:
        others = (path for path in sorted(chosen.path.parent.iterdir()) if path != chosen.path)
        return {
            "metric": self._metric,
            "trials": self._trials,
            "notes": self._notes,
            "cost": totals([row for path in others for row in self._history(path)]),
        }


def _kept(run: Run, evaluator: Evaluator) -> Any:
    return run.snapshot(run.kept_checkpoint(), evaluator.parameter_spec)
