"""What is printed of a run."""

from typing import Any

from rich.filesize import decimal

from keras_models.options import option_value
from pipelines.reports.text import percent, say, table

_COLUMNS = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced",
    "macro_f1": "macro F1",
    "auc": "AUC",
    "majority_accuracy": "commonest class",
}


def show_summary(summary: dict[str, Any]) -> None:
    shown = [name for name in _COLUMNS if name in summary]
    rows = [
        [name, *(percent(own[key]) for key in shown)] for name, own in summary["protocols"].items()
    ]
    for name, own in summary["protocols"][summary["protocol"]].get("prototypes", {}).items():
        rows.append([f"  {name}", *(percent(own[key]) for key in shown)])
    table(["protocol", *(_COLUMNS[name] for name in shown)], rows)
    say(
        f"{summary['method']}{' with --adapt' * summary['adapt']}: {percent(summary['accuracy'])} "
        f"on {summary['protocol']} after {summary['rounds']} rounds, "
        f"from {percent(summary['initial_accuracy'])}.",
        f"Traffic: {decimal(summary['bytes_down'])} down, {decimal(summary['bytes_up'])} up. "
        f"A round took {summary['seconds_per_round']:.3f} s.",
    )


def show_run(found: dict[str, Any]) -> None:
    options = found["options"]
    say(
        f"A run of {options['method']} on {found['dataset']['path']}: "
        f"{found['rounds_done']} of {options['rounds']} rounds done.",
        "Options: "
        + ", ".join(
            f"{name}={option_value(value)}" for name, value in options.items() if value is not None
        ),
    )
    if found["summary"]:
        show_summary(found["summary"])
