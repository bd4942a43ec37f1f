"""Parses what `sweep` and `compare` should try: methods with options, and grids of settings."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from keras_models.base.errors import InputError, check_choice
from pipelines.training.config import option_names, parse_training_options

Settings = dict[str, Any]
Over = Mapping[str, Sequence[Any]] | Sequence[str]
_MAX_SETTINGS = 1000
_NAMED = re.compile(r"(?:([^:+=]+):)?(.*)", re.DOTALL)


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
    checked = [(settings, _error_in(options | settings)) for settings in grid]
    for name, values in choices.items():
        for value in values:
            errors = [error for settings, error in checked if settings[name] == value]
            if all(errors):
                raise InputError(errors[0])
    return grid


def read_variants(
    methods: Sequence[str], tables: Mapping[str, Any], shared: Settings, over: Over
) -> list[Variant]:
    """Parses and checks the variants of a comparison.

    Args:
        methods: Variants written as `[NAME:]METHOD[+SWITCH][+OPTION=VALUE]…`.
        tables: More variants, as options by name. One may list its own settings as `grid`.
        shared: Options for each variant that has them and does not set them.
        over: Values to choose from, for each variant that has the option and does not set it.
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
        if "metric" in table:
            raise InputError(f"metric must be the same for all variants. Take it out of {name!r}.")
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
    if reserved := {"method", "metric", "seed"}.intersection(names):
        raise InputError(f"{reserved.pop()} can't be tuned. Leave it out of {source}.")


def _error_in(options: Settings) -> str | None:
    try:
        parse_training_options(options)
    except InputError as error:
        return str(error)
    return None


def _with_underscores(table: Mapping[str, Any]) -> Settings:
    return {_underscored(name): value for name, value in table.items()}


def _underscored(name: str) -> str:
    return name.strip().lstrip("-").replace("-", "_")
