"""Gives all variants of a comparison the same model and tuning, and finds what still differs."""

import dataclasses

import numpy as np

from keras_models.base.errors import InputError
from keras_models.base.options import option_value
from pipelines.data.dataset import Dataset
from pipelines.experiments.trials import has_validation_rows
from pipelines.experiments.variants import Settings, Variant
from pipelines.options.training import NO_EFFECT, TrainOptions
from pipelines.training.config import RunConfig, option_names
from tff_algos.options.local import LocalOptions

_SCORES_IN_A_RUN, _PATIENCE = 10, 4
_RATE_STEP = 4  # the factor between neighbouring learning rates
_MODEL_LISTS = ("architectures", "prototypes", "expert_models")
_NOT_LISTED = {*NO_EFFECT, "method", "adapt", "validate_every", "test_by_round", "schedule_rounds"}


def with_one_model(variants: list[Variant], dataset: Dataset) -> list[Variant]:
    """Gives the same model to all variants that name none, and to all of their clients.

    That is FedAvg's default, unless the variants' defaults already agree. A method that refuses
    the change is left as it is.
    """
    models = {
        variant.name: config.model
        for variant in variants
        if (config := _config(dataset, variant.options))
    }
    unnamed = [
        variant
        for variant in variants
        if variant.name in models and not any(map(variant.options.get, ("model", "init")))
    ]
    common: Settings = {}
    if len({models[variant.name] for variant in unnamed}) > 1:
        fedavg = {"method": "fedavg", "encoder": unnamed[0].options.get("encoder")}
        common = {"model": RunConfig.of(dataset, fedavg).model}

    def changed(variant: Variant) -> Variant:
        options, grid = variant.options | (common if variant in unnamed else {}), variant.grid
        if "architectures" in option_names(options["method"]) and "architectures" not in options:
            options["architectures"] = [options.get("model") or models[variant.name]]
            grid = [
                {"architectures": [settings["model"]], **settings}
                if "model" in settings
                else settings
                for settings in grid
            ]
        if options != variant.options and _config(dataset, options):
            return Variant(variant.name, options, grid)
        return variant

    return [changed(variant) if variant.name in models else variant for variant in variants]


def with_tuning(variant: Variant, dataset: Dataset, *, stop_early: bool, rates: int) -> Variant:
    """Lets validation data choose the last round, and one of several learning rates.

    That way, no method is judged by how well its defaults happen to suit this data.
    """
    config = _config(dataset, variant.options)
    if not config or config.train.private or not has_validation_rows(dataset, config):
        return variant
    options, grid = variant.options, variant.grid
    if stop_early and "rounds" not in grid[0]:
        every = max(config.train.rounds // _SCORES_IN_A_RUN, 1)
        options = {"patience": _PATIENCE, "validate_every": every, **options}
    if rates > 1 and "learning_rate" not in options:
        default = config.local.learning_rate or 0
        factors = (_RATE_STEP ** (step - rates // 2) for step in range(rates))
        grid = [{"learning_rate": float(f"{default * factor:.3g}")} for factor in factors]
    return Variant(variant.name, options, grid)


def on_one_budget(variants: list[Variant], budget: int | None) -> list[Variant]:
    """Samples every grid down to the smallest grid's size, or to `budget` if that is less."""
    size = min(len(variant.grid) for variant in variants)
    size = min(size, budget or size)

    def sampled(variant: Variant) -> Variant:
        kept = sorted(np.random.default_rng(0).permutation(len(variant.grid))[:size])
        return dataclasses.replace(variant, grid=[variant.grid[index] for index in kept])

    return [*map(sampled, variants)]


def what_differs(stored: dict[str, Settings], tuned: set[str]) -> dict[str, dict[str, str]]:
    """Returns each variant's value of every common option on which the variants disagree.

    Args:
        stored: Each variant's options, as its run stored them.
        tuned: The options that validation data chose, which are left out.
    """

    def value(options: Settings, name: str) -> str:
        model_lists = _MODEL_LISTS if name == "model" else ()
        return option_value(next(filter(None, map(options.get, model_lists)), options.get(name)))

    differences = {}
    for field in (*dataclasses.fields(TrainOptions), *dataclasses.fields(LocalOptions)):
        values = {variant: value(options, field.name) for variant, options in stored.items()}
        if field.name not in _NOT_LISTED | tuned and len({*values.values()}) > 1:
            differences[field.name] = values
    return differences


def _config(dataset: Dataset, options: Settings) -> RunConfig | None:
    """Returns None if the options are refused. Their run will fail later, and say why."""
    try:
        return RunConfig.of(dataset, options)
    except InputError:
        return None
