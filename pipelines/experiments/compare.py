"""`compare`: methods side by side, on the same clients and from the same start, with intervals."""

import dataclasses
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from keras_models.base.errors import InputError
from keras_models.tasks.metrics import resolve_metric, task_kind
from pipelines.experiments.intervals import standings
from pipelines.experiments.repeats import COVERS, Repeat, plan_repeats
from pipelines.experiments.sweep import best_of, try_each
from pipelines.experiments.trials import Trials, open_trials, outcome_of_trial, write_result
from pipelines.experiments.variants import Over, Variant, read_variants
from pipelines.federation.connection import open_dataset
from pipelines.options.commands import CompareOptions
from pipelines.reports.comparison_files import write_tables
from pipelines.training.config import parse_training_options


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
    name, such as `{"routed": {"method": "ddome", "top_k": 1}}`. `over` is as for `sweep`.
    """
    own = {field.name for field in dataclasses.fields(CompareOptions)}
    settings = CompareOptions(**{name: options.pop(name) for name in own & options.keys()})
    if "method" in options:
        raise InputError("compare takes --methods, such as --methods fedavg,ddome.")
    base, folder = open_dataset(Path(data), options), Path(out)
    chosen = _on_one_budget(
        read_variants(settings.methods, variants or {}, options, over), settings
    )
    shared = parse_training_options(chosen[0].options)[1]
    kind = task_kind(base.manifest)
    metric = resolve_metric(shared.metric, kind, len(base.classes))
    repeats = plan_repeats(base, settings, shared.seed, folder)

    with open_trials(folder, "comparison") as trials:
        done, failures = _run_all(trials, chosen, repeats, metric)
        if not done:
            raise InputError("{} failed: {}".format(*next(iter(failures.items()))))
        summaries = {name: [one.pop("summaries") for one in own] for name, own in done.items()}
        content = {
            "task": kind,
            "metric": metric,
            "vary": settings.vary,
            "intervals_cover": COVERS[settings.vary],
            "repeats": [repeat.name for repeat in repeats],
            "settings_tried": len(chosen[0].grid) if over else 0,
            "protocols": standings(summaries, metric, by_client=settings.vary == "client"),
            "variants": {
                one.name: {"options": one.options, "repeats": done[one.name]}
                for one in chosen
                if one.name in done
            },
            "failures": failures,
        }
        result = write_result(folder, "comparison", content)
        write_tables(folder, result)
        return result


def _on_one_budget(variants: list[Variant], settings: CompareOptions) -> list[Variant]:
    """Samples larger grids down to the smallest's size, so that all try as many settings."""
    budget = min(len(one.grid) for one in variants)
    budget = min(budget, settings.budget or budget)

    def sampled(grid: list[Any]) -> list[Any]:
        return [grid[at] for at in sorted(np.random.default_rng(0).permutation(len(grid))[:budget])]

    return [dataclasses.replace(one, grid=sampled(one.grid)) for one in variants]


def _run_all(
    trials: Trials, variants: list[Variant], repeats: list[Repeat], metric: str
) -> tuple[dict[str, list[dict[str, Any]]], dict[str, str]]:
    """Runs every variant in every repeat. One that fails once is left out whole, since its other
    repeats would flatter it."""
    done: dict[str, list[dict[str, Any]]] = {one.name: [] for one in variants}
    failures = {}
    for repeat in repeats:
        dataset = repeat.dataset
        for variant in [one for one in variants if one.name in done]:
            with outcome_of_trial() as outcome:
                title, options = f"{variant.name}, {repeat.name}", variant.options
                # Tune again on each dataset: one's validation rows may be another's test rows.
                if any(variant.grid):
                    tuning = {**options, "seed": repeats[0].seeds[0]}
                    outcome["trials"] = try_each(trials, dataset, tuning, variant.grid)
                    outcome["chosen"] = best_of(outcome["trials"], metric)["settings"]
                    options = {**options, **outcome["chosen"]}
                found = [
                    trials.tested(title, dataset, {**options, "seed": n}) for n in repeat.seeds
                ]
                outcome.update(runs=[one["run"] for one in found], summaries=found)
            done[variant.name].append(outcome)
            if "failure" in outcome:
                failures[variant.name] = done.pop(variant.name)[-1]["failure"]
    return done, failures
