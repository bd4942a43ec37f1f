"""Says what `--adapt` chose, and what that gained."""

from collections.abc import Iterator
from typing import Any

from keras_models.tasks.registry import METRICS
from pipelines.reports.text.figures import counted

_CORRECTIONS = {"label_mix": "its label mix", "class_means": "what its rows look like"}


def sentences(adaptation: dict[str, Any]) -> Iterator[str]:
    """Describes the `adaptation` of a run's summary or of an export's manifest."""
    for name, of_prototype in adaptation.get("prototypes", {}).items():
        yield f"{name}: {' '.join(sentences(of_prototype))}"
    if "chosen" not in adaptation:
        return
    if "reason" in adaptation:
        yield f"--adapt changes nothing here: {adaptation['reason']}."
        return
    temperature = adaptation["strengths"]["temperature"]
    calibrates = f"calibrates the probabilities (temperature {temperature:.2g})"
    if adaptation["chosen"] == "none":
        yield f"--adapt only {calibrates}, because {_why_no_correction(adaptation)}."
        return
    corrections = " and ".join(_CORRECTIONS[name] for name in adaptation["chosen"].split("+"))
    yield f"--adapt corrects each client's predictions for {corrections}, and {calibrates}."
    if "share_helped" in adaptation:
        share = adaptation["share_helped"]
        yield f"That helps {share:.0%} of the training clients, counted with privacy noise."
        return
    gain = f"{100 * adaptation['gain']:.1f} ± {100 * adaptation['standard_error']:.1f} points"
    yield f"That gained {gain} of {METRICS[adaptation['metric']].title} on {_judges(adaptation)}."


def _why_no_correction(adaptation: dict[str, Any]) -> str:
    if "share_helped" in adaptation:
        return "a correction did not clearly help the training clients, counted with privacy noise"
    if adaptation["standard_error"] is None:
        return "there are too few clients to choose a correction"
    return f"no correction clearly helped on {_judges(adaptation)}"


def _judges(adaptation: dict[str, Any]) -> str:
    """Names the clients on which the corrections were scored."""
    held_out, in_turn = adaptation["validation_clients"], adaptation["training_clients_in_turn"]
    groups = [counted(held_out, "validation client")] if held_out else []
    groups += [f"{in_turn} training clients, each held out in turn"] if in_turn else []
    return " and ".join(groups)
