"""Says what `--adapt` chose, and what that gained."""

from collections.abc import Iterator
from typing import Any

from keras_models.tasks.metrics import METRICS

_CORRECTIONS = {"label_mix": "its label mix", "class_means": "how its rows look"}


def sentences(report: dict[str, Any]) -> Iterator[str]:
    """Takes the `adaptation` of a summary or of an export's manifest."""
    for name, own in report.get("prototypes", {}).items():
        yield f"{name}: {' '.join(sentences(own))}"
    if "chosen" not in report:
        return
    if "reason" in report:
        yield f"--adapt changes nothing here: {report['reason']}."
        return
    temperature = report["strengths"]["temperature"]
    if report["chosen"] == "none":
        yield f"--adapt only calibrates (temperature {temperature:.2g}): {_no_gain(report)}."
        return
    what = " and to ".join(_CORRECTIONS[name] for name in report["chosen"].split("+"))
    yield f"--adapt fits each client to {what}, and calibrates (temperature {temperature:.2g})."
    if "share_helped" in report:
        yield f"By a noisy count, that helps {report['share_helped']:.0%} of the training clients."
        return
    gain = f"{100 * report['gain']:.1f} ± {100 * report['standard_error']:.1f} points"
    yield f"That gained {gain} of {METRICS[report['metric']].title} on {_judges(report)}."


def _no_gain(report: dict[str, Any]) -> str:
    if "share_helped" in report:
        return "by a noisy count, the label mix did not clearly help the training clients"
    if report["standard_error"] is None:
        return "there are too few clients to choose anything more"
    return f"nothing more clearly helped on {_judges(report)}"


def _judges(report: dict[str, Any]) -> str:
    held_out, in_turn = report["validation_clients"], report["training_clients_in_turn"]
    groups = [f"{held_out} validation client{'s' * (held_out > 1)}"] if held_out else []
    groups += [f"{in_turn} training clients, each held out in turn"] if in_turn else []
    return " and ".join(groups)
