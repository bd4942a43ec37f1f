"""The variants of a comparison: parsing them, and giving all the same model and tuning."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_models.base.errors import InputError, check_choice
from keras_models.base.options import option_value
from pipelines.data.dataset import Dataset
from pipelines.options.training import NO_EFFECT, TrainOptions
from pipelines.training.config import RunConfig, option_names, parse_training_options
from tff_algos.options.local import LocalOptions

Settings = dict[str, Any]
Over = Mapping[str, Sequence[Any]] | Sequence[str]
_MAX_SETTINGS = 1000
_NAMED = re.compile(r"(?:([^:+=]+):)?(.*)", re.DOTALL)
_SCORES_IN_A_RUN, _PATIENCE = 10, 4
_RATE_STEP = 4  # the factor between neighbouring learning rates
_MODEL_LISTS = ("architectures", "prototypes", "expert_models")
_NOT_LISTED = {*NO_EFFECT, "method", "adapt", "validate_every", "test_by_round", "schedule_rounds"}


@dataclasses.dataclass(frozen=True)
class Variant:
    """A method with its options, and the settings from which validation data chooses one."""

    name: str
    options: Settings  # including `method`
    grid: list[Settings]  # [{}] if there is nothing to choose


def read_over(over: Over) -> dict[str, list[Any]]:
    """Returns each option's distinct values, from a mapping or from texts such as `top_k=1,2`."""
    if isinstance(over, Mapping):
        pairs = [(name, v if isinstance(v, list | tuple) else [v]) for name, v in over.items()]
    else:
        texts = (text.partition("=") for text in ([over] if isinstance(over, str) else over))
        pairs = [(name, [*filter(None, map(str.strip, v.split(",")))]) for name, _, v in texts]
    choices: dict[str, list[Any]] = {}
    for name, values in pairs:
        if not values:
            raise InputError(f"--over takes NAME=A,B, such as --over top_k=1,2, not {name!r}.")
        distinct = choices.setdefault(_underscored(name), [])
        distinct.extend(value for value in values if value not in distinct)
    _require_tunable(choices, "--over")
    if (count := math.prod(map(len, choices.values()))) > _MAX_SETTINGS:
        raise InputError(f"--over makes {count:,} settings. The limit is {_MAX_SETTINGS:,}.")
    return choices


def grid_of(options: Settings, choices: dict[str, list[Any]]) -> list[Settings]:
    """Lists every combination. A value that is invalid in all of them is refused at once."""
    grid = [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]
    errors = {}
    for number, settings in enumerate(grid):
        try:
            parse_training_options(options | settings)
        except InputError as error:
            errors[number] = error
    for name, values in choices.items():
        for value in values:
            uses = [number for number, settings in enumerate(grid) if settings[name] == value]
            if all(number in errors for number in uses):
                raise errors[uses[0]]
    return grid


def read_variants(
    methods: Sequence[str], tables: Mapping[str, Any], shared: Settings, over: Over
) -> list[Variant]:
    """Parses the variants of `--methods` and of a study file's tables.

    An option of `shared` or `over` goes to each variant that has it and does not set it.
    """
    if not isinstance(tables, Mapping) or not all(isinstance(t, Mapping) for t in tables.values()):
        raise InputError("variants must be tables of options, such as [variants.routed].")
    listed = [_read_variant(text) for text in methods]
    listed += [(name, _with_underscores(table)) for name, table in tables.items()]
    choices = read_over(over)
    all_names = dict.fromkeys(n for _, table in listed for n in option_names(table.get("method")))
    for name in (*shared, *choices):
        check_choice("option", name, all_names)
    variants: dict[str, Variant] = {}
    for name, table in listed:
        if table.keys() & {"metric", "metric_function"}:
            raise InputError(f"metric must be the same for all variants. Take it out of {name!r}.")
        if "task" in table:
            raise InputError(f"task must be the same for all variants. Take it out of {name!r}.")
        names, listed_grid = option_names(table["method"]), table.pop("grid", None)
        options = {key: value for key, value in shared.items() if key in names} | table
        parse_training_options(options)
        if listed_grid is None:
            free = {key: choices[key] for key in choices if key in names and key not in table}
            grid = grid_of(options, free)
        else:
            grid = _read_grid(name, listed_grid, options)
        candidates = itertools.chain([name], (f"{name} ({n})" for n in itertools.count(2)))
        name = next(candidate for candidate in candidates if candidate not in variants)
        variants[name] = Variant(name, options, grid)
    untuned = [name for name, variant in variants.items() if not any(variant.grid)]
    if untuned and (choices or len(untuned) < len(variants)):
        raise InputError(
            f"{untuned[0]} has nothing to choose, so the others would have an advantage. Add an "
            "option that all have, such as --over learning_rate=0.01,0.1."
        )
    return list(variants.values())


def _read_variant(text: str) -> tuple[str, Settings]:
    """Parses `[NAME:]METHOD[+SWITCH][+OPTION=VALUE]…`."""
    name, rest = _NAMED.fullmatch(text).groups()  # type: ignore[union-attr]
    method, *words = rest.split("+")
    split = (word.partition("=") for word in words)
    options = {_underscored(key): value.strip() if equals else True for key, equals, value in split}
    return (name or rest).strip(), {**options, "method": method.strip()}


def _read_grid(name: str, grid: Any, options: Settings) -> list[Settings]:
    if not (grid and isinstance(grid, list | tuple) and all(isinstance(s, Mapping) for s in grid)):
        raise InputError(
            f"The grid of {name!r} must list settings, as in [{{top_k = 1}}, {{top_k = 2}}]."
        )
    grid = [*map(_with_underscores, grid)]
    for settings in grid:
        _require_tunable(settings, f"the grid of {name!r}")
        parse_training_options(options | settings)
    return grid


def _require_tunable(names: Iterable[str], source: str) -> None:
    if reserved := {"method", "metric", "metric_function", "task", "seed"}.intersection(names):
        raise InputError(f"{reserved.pop()} can't be tuned. Leave it out of {source}.")


def _with_underscores(table: Mapping[str, Any]) -> Settings:
    return {_underscored(name): value for name, value in table.items()}


def _underscored(name: str) -> str:
    return name.strip().lstrip("-").replace("-", "_")


def with_one_model(variants: list[Variant], dataset: Dataset) -> list[Variant]:
    """Gives the same model to all variants that name none, and to all of their clients.

    That is FedAvg's default, unless the variants' defaults already agree. A method that refuses
    the change is left as it is.
    """
    models = {
        variant.name: config.model
        for variant in variants
        if (config := config_if_valid(dataset, variant.options))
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
        if options != variant.options and config_if_valid(dataset, options):
            return Variant(variant.name, options, grid)
        return variant

    return [changed(variant) if variant.name in models else variant for variant in variants]


def with_tuning(variant: Variant, dataset: Dataset, *, stop_early: bool, rates: int) -> Variant:
    """Lets validation data choose the last round, and one of several learning rates.

    That way, no method is judged by how well its defaults happen to suit this data.
    """
    config = config_if_valid(dataset, variant.options)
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

    sampled = []
    for variant in variants:
        kept = sorted(np.random.default_rng(0).permutation(len(variant.grid))[:size])
        sampled.append(Variant(variant.name, variant.options, [variant.grid[n] for n in kept]))
    return sampled


def what_differs(stored: dict[str, Settings], tuned: set[str]) -> dict[str, dict[str, str]]:
    """Returns each variant's value of every common option that differs and was not `tuned`."""

    def value(options: Settings, name: str) -> str:
        model_lists = _MODEL_LISTS if name == "model" else ()
        return option_value(next(filter(None, map(options.get, model_lists)), options.get(name)))

    differences = {}
    for field in (*dataclasses.fields(TrainOptions), *dataclasses.fields(LocalOptions)):
        values = {variant: value(options, field.name) for variant, options in stored.items()}
        if field.name not in _NOT_LISTED | tuned and len({*values.values()}) > 1:
            differences[field.name] = values
    return differences


def has_validation_rows(dataset: Dataset, config: RunConfig) -> bool:
    """Tells whether a run can be validated. Held-out clients can't validate personal models."""
    held_out = config.method_class.protocol != "own_test" and dataset.numbers("validation")
    return bool(held_out or dataset.ids(("anchor", "train"), "validation"))


def config_if_valid(dataset: Dataset, options: Settings) -> RunConfig | None:
    """Returns None if the options are refused. A run with them would fail, and say why."""
    try:
        return RunConfig.of(dataset, options)
    except InputError:
        return None
