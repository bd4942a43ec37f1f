"""Options as frozen dataclasses that convert and check their own values."""

import dataclasses
import math
import numbers
import os
import types
import typing
from typing import Any, Literal

from keras_models.base.errors import InputError, check_choice

_SWITCHES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_EXPECTED = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_OptionsT = typing.TypeVar("_OptionsT", bound="Options")
_LARGEST_INTEGER = 2**31 - 1  # graphs count in int32


def option(default: Any, help: str, *, least: float = -math.inf, below: float = math.inf) -> Any:
    """Declares a field of an `Options` class, from which its flag and its documentation are made.

    Args:
        default: The value if none is given.
        help: The text that `--help` shows.
        least: The smallest number that is allowed.
        below: A limit that every number must stay below.

    Returns:
        A dataclass field.
    """
    return dataclasses.field(default=default, metadata={"help": help, "range": (least, below)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Converts each field to its annotated type (from text too), and checks its range."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            value = _convert(field.name, value, value_type(field))
            least, below = field.metadata["range"]
            if isinstance(value, int) and value > _LARGEST_INTEGER:
                raise InputError(f"{field.name} must be at most {_LARGEST_INTEGER}, not {value}.")
            if isinstance(value, int | float) and not least <= value < below:
                limit = f" and below {below}" if below < math.inf else ""
                raise InputError(f"{field.name} must be at least {least}{limit}, not {value}.")
            object.__setattr__(self, field.name, value)

    def only(self, base: type[_OptionsT]) -> _OptionsT:
        """Returns the part of these options that a base class declares."""
        return base(**{field.name: getattr(self, field.name) for field in dataclasses.fields(base)})


def value_type(field: dataclasses.Field[Any]) -> Any:
    """Returns the field's type, without `| None`."""
    optional = typing.get_origin(field.type) in (types.UnionType, typing.Union)
    return typing.get_args(field.type)[0] if optional else field.type


def _convert(name: str, value: Any, kind: Any) -> Any:
    if typing.get_origin(kind) is Literal:
        return check_choice(name, value, typing.get_args(kind))
    if typing.get_origin(kind) is tuple:
        items = value if isinstance(value, list | tuple) else str(value).split(",")
        items = [part for item in items for part in (item if isinstance(item, list) else [item])]
        return tuple(text for item in items if (text := str(item).strip()))
    try:
        if isinstance(value, os.PathLike) and kind is str:
            return os.fspath(value)
        if isinstance(value, str):
            return _SWITCHES[value.lower()] if kind is bool else kind(value)
        accepted = {int: numbers.Integral, float: numbers.Real}.get(kind, kind)
        if isinstance(value, accepted) and isinstance(value, bool) == (kind is bool):
            return kind(value)
    except (KeyError, ValueError):
        pass
    raise InputError(f"{name} must be {_EXPECTED[kind]}, not {value!r}.")


def option_value(value: Any) -> str:
    """Formats a value as it would be typed after its flag."""
    return ",".join(value) if isinstance(value, list | tuple) else str(value)


def parse_options(values: dict[str, Any], *classes: type[Options]) -> list[Any]:
    """Builds one instance of each class from one flat dict. An unknown name is an error."""
    names = [[field.name for field in dataclasses.fields(cls)] for cls in classes]
    for name in values:
        check_choice("option", name, [known for group in names for known in group])
    return [
        cls(**{name: values[name] for name in group if name in values})
        for cls, group in zip(classes, names, strict=True)
    ]
