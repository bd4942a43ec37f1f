"""What `sweep` and `compare` are asked to try: methods with options, and grids of settings."""

import dataclasses
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from keras_models.base.errors import InputError, check_choice
from pipelines.training.config import option_names, parse_training_options

Settings = dict[str, Any]
Over = Mapping[str, Sequence[Any]] | Sequence[str]
_MAX_SETTINGS = 1000
_NAMED = re.compile(r"(?:([^:+=]+):)?(.*)", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Variant:
    name: str
    options: Settings  # with `method`
    grid: list[Settings]  # to choose from on validation data


def read_over(over: Over) -> dict[str, list[Any]]:
    """Returns each option's values, from a mapping or from texts such as `top_k=1,2`."""
    if isinstance(over, Mapping):
        pairs = [
            (name, own if isinstance(own, list | tuple) else [own]) for name, own in over.items()
        ]
    else:
        split = (text.partition("=") for text in ([over] if isinstance(over, str) else over))
        pairs = [(name, [*filter(None, map(str.strip, own.split(",")))]) for name, _, own in split]
    values: dict[str, list[Any]] = {}
    for name, own in pairs:
        if not own:
            raise InputError(f"--over takes NAME=A,B, such as --over top_k=1,2, not {name!r}.")
        known = values.setdefault(_underscored(name), [])
        known += [value for at, value in enumerate(own) if value not in [*known, *own[:at]]]
    if reserved := values.keys() & {"method", "metric", "seed"}:
        raise InputError(f"{reserved.pop()} is no setting to choose. Leave it out of --over.")
    if (count := math.prod(map(len, values.values()))) > _MAX_SETTINGS:
        raise InputError(f"--over makes {count:,} settings. The limit is {_MAX_SETTINGS:,}.")
    return values


def grid_of(options: Settings, values: dict[str, list[Any]]) -> list[Settings]:
    """Lists every combination. A value that is wrong in all of them is refused at once."""
    grid = [dict(zip(values, one, strict=True)) for one in itertools.product(*values.values())]
    errors = [_error_in({**options, **settings}) for settings in grid]
    for name, own in values.items():
        for value in own:
            found = [error for one, error in zip(grid, errors, strict=True) if one[name] == value]
            if all(found):
                raise InputError(found[0])
    return grid


def read_variants(
    methods: Sequence[str], tables: Mapping[str, Any], shared: Settings, over: Over
) -> list[Variant]:
    """Parses the variants. An option of `shared` or `over` goes to each that has it and does not
    set it."""
    if not isinstance(tables, Mapping) or not all(isinstance(t, Mapping) for t in tables.values()):
        raise InputError("variants must be tables of options, such as [variants.routed].")
    listed = [_read_variant(text) for text in methods]
    listed += [(name, {_underscored(k): v for k, v in own.items()}) for name, own in tables.items()]
    values, takes = read_over(over), [option_names(own.get("method")) for _, own in listed]
    for name in (*shared, *values):
        check_choice("option", name, dict.fromkeys(itertools.chain(*takes)))
    variants: dict[str, Variant] = {}
    for (name, own), known in zip(listed, takes, strict=True):
        if "metric" in own:
            raise InputError(f"metric must be the same for all. Take it out of {name!r}.")
        options = {**{n: v for n, v in shared.items() if n in known}, **own}
        parse_training_options(options)
        free = {n: v for n, v in values.items() if n in known and n not in own}
        if values and not free:
            raise InputError(
                f"--over gives {name} nothing to choose, so the others would have an advantage. "
                "Add an option that all have, such as --over learning_rate=0.01,0.1."
            )
        again = (f"{name} ({count})" for count in itertools.count(2))
        name = next(one for one in itertools.chain([name], again) if one not in variants)
        variants[name] = Variant(name, options, grid_of(options, free))
    return list(variants.values())


def _error_in(options: Settings) -> str | None:
    try:
        parse_training_options(options)
    except InputError as error:
        return str(error)
    return None


def _read_variant(text: str) -> tuple[str, Settings]:
    """Parses `[NAME:]METHOD[+SWITCH][+OPTION=VALUE]…`"""
    name, rest = _NAMED.fullmatch(text).groups()  # type: ignore[union-attr]
    method, *words = rest.split("+")
    split = (word.partition("=") for word in words)
    options = {_underscored(key): value.strip() if equals else True for key, equals, value in split}
    return (name or rest).strip(), {**options, "method": method.strip()}


def _underscored(name: str) -> str:
    return name.strip().lstrip("-").replace("-", "_")
