"""Reads options from TOML: a `--config` file, or a table of a pipeline file."""

import tomllib
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError, check_choice


def read_config(path: str | None) -> dict[str, Any]:
    return as_options(read_toml(Path(path), "`rounds = 50`")) if path else {}


def read_toml(path: Path, example: str) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(
            f"Can't read {path}: {reason}. It should be UTF-8 text with lines like {example}."
        ) from None


def as_options(table: dict[str, Any]) -> dict[str, Any]:
    """Returns a TOML table in the form that flags would give."""
    options = {name.replace("-", "_"): value for name, value in table.items()}
    if isinstance(options.get("prototypes"), list):
        options["prototypes"] = [_prototype_text(entry) for entry in options["prototypes"]]
    return options


def _prototype_text(table: Any) -> Any:
    """Converts a `[[prototypes]]` table to the text that the flag takes."""
    if not isinstance(table, dict):
        return table
    for key in table:
        check_choice("key of [[prototypes]]:", key, ("name", "model", "share", "participation"))
    text = f"{table.get('name', '')}={table.get('model', '')}:{table.get('share', 1)}"
    return f"{text}:{table['participation']}" if "participation" in table else text
