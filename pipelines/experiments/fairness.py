"""Gives the variants of a comparison the same model and the same tuning, and finds what still
differs."""

import dataclasses
from typing import Any

import numpy as np

from keras_models.base.errors import InputError
from keras_models.base.options import option_value
from pipelines.data.dataset import Dataset
from pipelines.experiments.trials import validates
from pipelines.experiments.variants import Settings, Variant
from pipelines.options.training import NO_EFFECT, TrainOptions
from pipelines.training.config import RunConfig, option_names
from tff_algos.options.local import LocalOptions

_SCORES_IN_A_RUN, _PATIENCE = 10, 4
_RATE_STEP = 4
_OWN_MODELS = ("architectures", "prototypes", "expert_models")
_NOT_LISTED = {*NO_EFFECT, "method", "adapt", "validate_every", "test_by_round", "schedule_rounds"}


def resolved(dataset: Dataset, options: Settings) -> RunConfig | None:
    """Returns None for options that are refused. Their run will fail, and say why."""
    try:
        return RunConfig.of(dataset, options)
    except InputError:
        return None


def with_one_model(variants: list[Variant], dataset: Dataset) -> list[Variant]:
    """Gives FedAvg's model to the variants that name none, unless their defaults agree, and one
    architecture to all clients of a personal method. A method that refuses this keeps its own."""
    configs = {one.name: resolved(dataset, one.options) for one in variants}
    unnamed = [
        one
        for one in variants
        if configs[one.name] and not (one.options.get("model") or one.options.get("init"))
    ]
    usual = None
    if len({config.model for one in unnamed if (config := configs[one.name])}) > 1:
        common = {n: v for n, v in unnamed[0].options.items() if n == "encoder"}
        usual = RunConfig.of(dataset, {**common, "method": "fedavg"}).model

    def levelled(one: Variant) -> Variant:
        if not (config := configs[one.name]):
            return one
        changes: Settings = {"model": usual} if usual and one in unnamed else {}
        grid = one.grid
        if (
            "architectures" in option_names(one.options["method"])
            and "architectures" not in one.options
        ):
            changes["architectures"] = [changes.get("model", config.model)]
            grid = [
                {"architectures": [own["model"]], **own} if "model" in own else own for own in grid
            ]
        if changes and resolved(dataset, {**one.options, **changes}):
            return Variant(one.name, {**one.options, **changes}, grid)
        return one

    return [*map(levelled, variants)]


def with_tuning(variant: Variant, dataset: Dataset, *, stops: bool, rates: int) -> Variant:
    """Lets validation data choose the round, if it `stops`, and one of so many learning `rates`.
    So no method is judged by how well its defaults happen to suit this data."""
    config = resolved(dataset, variant.options)
    if not config or config.train.private or not validates(dataset, config):
        return variant
    options, grid = variant.options, variant.grid
    if stops and "rounds" not in grid[0]:
        every = max(config.train.rounds // _SCORES_IN_A_RUN, 1)
        options = {"patience": _PATIENCE, "validate_every": every, **options}
    if rates > 1 and "learning_rate" not in options:
        powers = np.arange(rates) - rates // 2
        usual = config.local.learning_rate or 0
        grid = [{"learning_rate": float(f"{usual * _RATE_STEP ** float(n):.3g}")} for n in powers]
    return Variant(variant.name, options, grid)


def on_one_budget(variants: list[Variant], most: int | None) -> list[Variant]:
    """Samples larger grids down to the smallest's size, so that all try as many settings."""
    budget = min(len(one.grid) for one in variants)
    budget = min(budget, most or budget)

    def sampled(grid: list[Any]) -> list[Any]:
        return [grid[at] for at in sorted(np.random.default_rng(0).permutation(len(grid))[:budget])]

    return [dataclasses.replace(one, grid=sampled(one.grid)) for one in variants]


def what_differs(options: dict[str, Settings], tuned: set[str]) -> dict[str, dict[str, str]]:
    """Takes each variant's options as its run stored them. Returns each variant's value of every
    shared option on which they disagree, except those that were `tuned`."""
    fields = (field for own in (TrainOptions, LocalOptions) for field in dataclasses.fields(own))
    values = {
        field.name: {name: option_value(own.get(field.name)) for name, own in options.items()}
        for field in fields
        if field.name not in _NOT_LISTED | tuned
    }
    for name, own in options.items() if "model" in values else ():
        several = next(filter(None, map(own.get, _OWN_MODELS)), [own["model"]])
        values["model"][name] = option_value(several)
    return {option: each for option, each in values.items() if len({*each.values()}) > 1}
