"""`compare`: methods side by side on equal terms, and which of them to ship."""

import dataclasses
import logging
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from keras_models.tasks.metrics import resolve_metric, task_kind
from pipelines.data.dataset import Dataset
from pipelines.experiments import default_study, fairness
from pipelines.experiments.repeats import Plan, Repeat, plan_repeats
from pipelines.experiments.results import Results
from pipelines.experiments.standings import standings
from pipelines.experiments.sweep import best_of, try_each
from pipelines.experiments.trials import Trials, open_trials, outcome_of_trial, write_result
from pipelines.experiments.variants import Over, Settings, Variant, read_variants
from pipelines.experiments.verdict import is_personal, verdict
from pipelines.federation.connection import open_dataset
from pipelines.options.commands import CompareOptions
from pipelines.reports.comparison_files import write_tables
from pipelines.runs.run import Run
from pipelines.training.config import parse_training_options

Outcomes = dict[str, list[dict[str, Any]]]  # by variant and repeat
_log = logging.getLogger("fedweave")


def compare(
    data: str | PathLike[str],
    out: str | PathLike[str],
    *,
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    over: Over = (),
    **options: Any,
) -> dict[str, Any]:
    """Returns what `comparison.json` holds. Finished runs in `out` are reused.

    `options` are the fields of `CompareOptions`, and any of `train`'s. `variants` adds methods by
    name, such as `{"routed": {"method": "ddome", "top_k": 1}}`. `over` is as for `sweep`. With
    neither methods nor variants, it picks those that suit the data.
    """
    own = {field.name for field in dataclasses.fields(CompareOptions)}
    settings = CompareOptions(**{name: options.pop(name) for name in own & options.keys()})
    if "method" in options:
        raise InputError("compare takes --methods, such as --methods fedavg,ddome.")
    base, folder = open_dataset(Path(data), options), Path(out)
    use, stops = _use(base, settings), "rounds" not in options
    skipped: dict[str, str] = {}
    trial_rounds = None
    if is_default := not (settings.methods or variants):
        variants, skipped = default_study.candidates(base, use, options)
        work, trial_rounds = default_study.equal_work(base, options)
        options = {**options, **work}
    chosen = read_variants(settings.methods, variants or {}, options, over)
    shared = parse_training_options({**chosen[0].options, "seed": options.get("seed", 0)})[1]
    metric = resolve_metric(shared.metric, task_kind(base.manifest), len(base.classes))
    rates = 0 if over else settings.budget or default_study.RATES * is_default
    chosen = fairness.on_one_budget(fairness.with_one_model(chosen, base), settings.budget)

    with open_trials(folder, "comparison") as trials:
        plan = plan_repeats(
            base,
            settings,
            folder,
            first_seed=shared.seed,
            usual_count=default_study.repeats(base) if is_default else 3,
            use=use,
            personal=any(is_personal(one.options["method"]) for one in chosen),
        )
        first = plan.repeats[0].dataset
        chosen = [fairness.with_tuning(one, first, stops=stops, rates=rates) for one in chosen]
        study = _Study(trials, chosen, plan, metric, None if over else trial_rounds)
        study.run(drops=is_default)
        content = {"task": task_kind(base.manifest), **study.findings(use), "skipped": skipped}
        result = write_result(folder, "comparison", content)
        write_tables(folder, result)
        return result


def _use(base: Dataset, settings: CompareOptions) -> str:
    has_new = bool(base.numbers("unseen")) or settings.vary == "client"
    if settings.use == "new_clients" and not has_new:
        raise InputError(
            f"{base.path} has no unseen client to stand for new ones. Pass --vary client, or "
            "partition with --unseen_clients."
        )
    return settings.use or ("new_clients" if has_new else "trained_clients")


class _Study:
    """Runs the variants in each repeat. With `trial_rounds`, each is tuned only in the first
    repeat, by trials of that length."""

    def __init__(
        self,
        trials: Trials,
        variants: list[Variant],
        plan: Plan,
        metric: str,
        trial_rounds: int | None,
    ) -> None:
        self._trials, self._plan, self._metric = trials, plan, metric
        self._variants, self._trial_rounds = {one.name: one for one in variants}, trial_rounds
        self._done: Outcomes = {name: [] for name in self._variants}
        self._results = Results({name: [] for name in self._variants}, metric, plan.overlaps())
        self._failures: dict[str, str] = {}
        self._dropped: dict[str, str] = {}

    def run(self, *, drops: bool) -> None:
        """A variant that fails once is left out whole, since its other repeats would flatter it."""
        running = self._results.summaries
        for at, repeat in enumerate(self._plan.repeats):
            dataset = repeat.dataset
            for name in [*running]:
                with outcome_of_trial() as outcome:
                    running[name].append(self._run_once(name, repeat, dataset, outcome))
                self._done[name].append(outcome)
                if "failure" in outcome:
                    self._failures[name] = outcome["failure"]
                    del running[name], self._done[name]
            if not running:
                raise InputError("{} failed: {}".format(*next(iter(self._failures.items()))))
            if drops and at == 0 and self._plan.repeats[1:]:
                self._dropped = default_study.hopeless(self._results)
                for name, reason in self._dropped.items():
                    _log.info("Dropping %s: %s.", name, reason)
                    del running[name]

    def _run_once(
        self, name: str, repeat: Repeat, dataset: Dataset, outcome: dict[str, Any]
    ) -> list[dict[str, Any]]:
        variant, earlier = self._variants[name], self._done[name]
        options = variant.options
        first = self._plan.repeats[0].seeds[0]
        shift = parse_training_options(options)[1].seed - first  # a variant may have its own seed
        if self._trial_rounds and earlier and "chosen" in earlier[0]:
            outcome["chosen"] = earlier[0]["chosen"]
        elif any(variant.grid):  # on each split, as one's validation rows are another's test rows
            tuning: Settings = {**options, "seed": first + shift}
            if rough := bool(self._trial_rounds):
                tuning = default_study.shortened(tuning, self._trial_rounds or 0)
            outcome["trials"] = try_each(
                self._trials, dataset, tuning, variant.grid, f"{name}, setting", rough=rough
            )
            outcome["chosen"] = best_of(outcome["trials"], self._metric)["settings"]
        options = {**options, **outcome.get("chosen", {})}
        found = [
            self._trials.tested(f"{name}, {repeat.name}", dataset, {**options, "seed": n + shift})
            for n in repeat.seeds
        ]
        outcome["runs"] = [one["run"] for one in found]
        return found

    def findings(self, use: str) -> dict[str, Any]:
        plan, results, folder = self._plan, self._results, self._trials.folder.resolve()
        variants = [self._variants[name] for name in self._done]
        stored = {n: Run(folder / own[0]["runs"][0]).manifest for n, own in self._done.items()}
        tuned = {option for one in variants for option in one.grid[0]}
        recommended, why = verdict(results, use, folder)
        return {
            "metric": self._metric,
            "recommended": recommended,
            "verdict": why,
            "vary": plan.vary,
            "intervals_cover": plan.covers,
            "repeats": [repeat.name for repeat in plan.repeats],
            "same_clients": plan.same_clients,
            "settings_tried": max(len(one.grid) for one in variants) if tuned else 0,
            "differs": fairness.what_differs(
                {n: own["options"] for n, own in stored.items()}, tuned
            ),
            "server_examples": stored[recommended]["server_examples"],
            "private": bool(results.first(recommended).get("privacy")),
            "protocols": standings(results, same_clients=plan.same_clients),
            "variants": {
                one.name: {"options": one.options, "repeats": self._done[one.name]}
                for one in variants
            },
            "dropped": self._dropped,
            "failures": self._failures,
        }
