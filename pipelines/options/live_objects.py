"""Replaces the models, functions and classes among a Python call's options by their names."""

from collections.abc import Mapping
from typing import Any

from keras_models.base import live
from keras_models.tasks.registry import register_live
from pipelines.options.option_files import MODEL_OPTIONS


def by_name(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns options that are text. A list of values, as in `over`, stays a list."""
    named = {option: _named(option, value) for option, value in options.items()}
    if callable(options.get("metric")):
        named["metric_function"] = live.named(named.pop("metric"))
    return named


def _named(option: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_named(option, item) for item in value]
    if isinstance(value, Mapping):
        return by_name(value)
    if not callable(value):
        return value
    if option == "task":
        return register_live(value)
    if option == "methods":  # under the name of its class
        return f"{getattr(value, '__name__', 'method')}:{live.named(value)}"
    if option in MODEL_OPTIONS and hasattr(value, "layers") and not isinstance(value, type):
        from keras_models.importing.live_model import named_model  # which imports Keras

        return named_model(value)
    return live.named(value) if option in (*MODEL_OPTIONS, "method", "loss") else value
