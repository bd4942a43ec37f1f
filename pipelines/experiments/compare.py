"""`compare`: trains methods on equal terms, and says which of them to ship."""

import dataclasses
import logging
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from keras_models.tasks.registry import stored_task
from pipelines.data.dataset import Dataset
from pipelines.experiments import default_study, sweep
from pipelines.experiments.repeats import Plan, Repeat, plan_repeats
from pipelines.experiments.results import Results, Summary
from pipelines.experiments.variants import (
    Over,
    Variant,
    on_one_budget,
    read_variants,
    what_differs,
    with_one_model,
    with_tuning,
)
from pipelines.experiments.verdict import is_personal, verdict
from pipelines.options.commands import CompareOptions
from pipelines.reports.text.comparison import write_comparison_files
from pipelines.runs.run import Run
from pipelines.sites.connection import open_dataset
from pipelines.training.config import parse_training_options

_log = logging.getLogger("fedweave")


def compare(
    data: str | PathLike[str],
    out: str | PathLike[str],
    *,
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    over: Over = (),
    **options: Any,
) -> dict[str, Any]:
    """Trains several methods on the same splits and seeds, and recommends one.

    Args:
        data: A dataset, or a coordinator's kit.
        out: The folder for the runs and the results. Finished runs in it are reused.
        variants: Methods with options, by name: `{"routed": {"method": "ddome", "top_k": 1}}`.
            With neither these nor `methods`, it picks methods that suit the data.
        over: Values to choose from on validation data: `{"learning_rate": [0.01, 0.1]}`.
        **options: `methods`, `use`, `seeds`, `vary`, `budget`, and any option of `train`.

    Returns:
        The content of `comparison.json`, with the `recommended` variant and all scores.
    """
    names = {field.name for field in dataclasses.fields(CompareOptions)}
    settings = CompareOptions(**{name: options.pop(name) for name in names & options.keys()})
    if "method" in options:
        raise InputError("compare takes --methods, such as --methods fedavg,ddome.")
    dataset, folder = open_dataset(Path(data), options), Path(out)
    task, stop_early = stored_task(dataset.manifest), "rounds" not in options
    settings = dataclasses.replace(settings, use=_use(dataset, settings))
    skipped: dict[str, str] = {}
    trial_rounds = None
    if is_default := not (settings.methods or variants):
        variants, skipped = default_study.candidates(dataset, str(settings.use), options)
        work, trial_rounds = default_study.equal_work(dataset, options)
        options = {**options, **work}
    compared = read_variants(settings.methods, variants or {}, options, over)
    shared = parse_training_options({**compared[0].options, "seed": options.get("seed", 0)})[1]
    metric = task.resolve_metric(shared.metric)
    has_grids = any(compared[0].grid)
    rates = 0 if has_grids else settings.budget or default_study.RATES * is_default
    compared = on_one_budget(with_one_model(compared, dataset), settings.budget)

    with sweep.open_trials(folder, "comparison"):
        plan = plan_repeats(
            dataset,
            settings,
            folder,
            first_seed=shared.seed,
            default_count=default_study.repeats(dataset) if is_default else 3,
            personal=any(is_personal(variant.options["method"]) for variant in compared),
        )
        first = plan.repeats[0].dataset
        compared = [
            with_tuning(variant, first, stop_early=stop_early, rates=rates) for variant in compared
        ]
        study = _Study(folder, compared, plan, metric, None if has_grids else trial_rounds)
        study.run(drop_hopeless=is_default)
        content = {"task": task.kind, **study.findings(str(settings.use)), "skipped": skipped}
        comparison = sweep.write_result(folder, "comparison", content)
        write_comparison_files(folder, comparison)
        return comparison


def _use(dataset: Dataset, settings: CompareOptions) -> Any:
    """Returns `--use`, or its default for this dataset."""
    has_unseen = bool(dataset.numbers("unseen")) or settings.vary == "client"
    if settings.use == "new_clients" and not has_unseen:
        raise InputError(
            f"{dataset.path} has no unseen client to stand for new ones. Pass --vary client, or "
            "partition with --unseen_clients."
        )
    return settings.use or ("new_clients" if has_unseen else "trained_clients")


class _Study:
    """Runs every variant in every repeat.

    A variant is tuned on each split anew, because one split's validation rows are another's test
    rows. With `trial_rounds` it is tuned only on the first, by trials of that many rounds.
    """

    def __init__(
        self,
        folder: Path,
        variants: list[Variant],
        plan: Plan,
        metric: str,
        trial_rounds: int | None,
    ) -> None:
        self._folder, self._plan, self._trial_rounds = folder, plan, trial_rounds
        self._variants = {variant.name: variant for variant in variants}
        # For each variant and repeat: its `runs`, and any `trials` and the `chosen` settings.
        self._outcomes: dict[str, list[dict[str, Any]]] = {name: [] for name in self._variants}
        summaries: dict[str, list[list[Summary]]] = {name: [] for name in self._variants}
        self._results = Results(summaries, metric, plan.overlaps(), plan.same_clients)
        self._failures: dict[str, str] = {}
        self._dropped: dict[str, str] = {}

    def run(self, *, drop_hopeless: bool) -> None:
        """Trains. A variant that fails once is left out, as its other repeats would flatter it."""
        running = self._results.summaries
        for number, repeat in enumerate(self._plan.repeats):
            dataset = repeat.dataset  # an error here is not a variant's failure
            for name in [*running]:
                with sweep.catching_failure() as outcome:
                    running[name].append(self._run_once(name, repeat, dataset, outcome))
                self._outcomes[name].append(outcome)
                if "failure" in outcome:
                    self._failures[name] = outcome["failure"]
                    del running[name], self._outcomes[name]
            if not running:
                raise InputError("{} failed: {}".format(*next(iter(self._failures.items()))))
            if drop_hopeless and number == 0 and self._plan.repeats[1:]:
                self._dropped = default_study.hopeless(self._results)
                for name, reason in self._dropped.items():
                    _log.info("Dropping %s: %s.", name, reason)
                    del running[name]

    def _run_once(
        self, name: str, repeat: Repeat, dataset: Dataset, outcome: dict[str, Any]
    ) -> list[Summary]:
        """Tunes and trains one variant in one repeat, and records that in `outcome`."""
        variant, earlier = self._variants[name], self._outcomes[name]
        first_seed = self._plan.repeats[0].seeds[0]
        shift = parse_training_options(variant.options)[1].seed - first_seed  # it may set its own
        if self._trial_rounds and earlier and "chosen" in earlier[0]:
            outcome["chosen"] = earlier[0]["chosen"]
        elif any(variant.grid):
            options = {**variant.options, "seed": first_seed + shift}
            if self._trial_rounds:
                options = default_study.shortened(options, self._trial_rounds)
            title, fit_adapt = f"{name}, setting", not self._trial_rounds
            outcome["trials"] = sweep.try_each(
                self._folder, dataset, options, variant.grid, title, fit_adapt=fit_adapt
            )
            outcome["chosen"] = sweep.best_of(outcome["trials"], self._results.metric)["settings"]
        options, heading = variant.options | outcome.get("chosen", {}), f"{name}, {repeat.name}"
        summaries = [
            sweep.tested(self._folder, dataset, {**options, "seed": seed + shift}, heading)
            for seed in repeat.seeds
        ]
        outcome["runs"] = [summary["run"] for summary in summaries]
        return summaries

    def findings(self, use: str) -> dict[str, Any]:
        """Returns what `comparison.json` holds about the study."""
        plan, results, folder = self._plan, self._results, self._folder.resolve()
        grids = [self._variants[name].grid for name in self._outcomes]
        tuned = {option for grid in grids for settings in grid for option in settings}
        manifests = {
            name: Run(folder / outcomes[0]["runs"][0]).manifest
            for name, outcomes in self._outcomes.items()
        }
        stored_options = {name: manifest["options"] for name, manifest in manifests.items()}
        recommended, details = verdict(results, use, folder)
        return {
            "metric": results.metric,
            "worst_tenth_metric": results.metric,
            "recommended": recommended,
            "verdict": details,
            "vary": plan.vary,
            "intervals_cover": plan.covers,
            "repeats": [repeat.name for repeat in plan.repeats],
            "same_clients": plan.same_clients,
            "settings_tried": max(map(len, grids)) if tuned else 0,
            "differs": what_differs(stored_options, tuned),
            "server_examples": manifests[recommended]["server_examples"],
            "private": bool(results.first(recommended).get("privacy")),
            "protocols": results.standings(),
            "variants": {
                name: {"options": self._variants[name].options, "repeats": outcomes}
                for name, outcomes in self._outcomes.items()
            },
            "dropped": self._dropped,
            "failures": self._failures,
        }
