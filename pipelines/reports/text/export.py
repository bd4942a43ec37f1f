"""What is printed of an export."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipelines.reports.text.dataset import describe_features
from pipelines.reports.text.privacy import guarantee
from pipelines.reports.text.terminal import printable, say, some
from tfx_artifacts.export import saved_model
from tfx_artifacts.release import blessing


def show_export(found: dict[str, Any]) -> None:
    which = f" ({found['prototype']})" if found["prototype"] else ""
    say(
        f"An export of {found['method']}{which} after {found['rounds']} rounds, at {found['path']}",
        f"Signatures: {', '.join(found['signatures'])}",
        f"Inputs: {some([feature['input'] for feature in found['features']])}",
        *describe_features(found),
        *describe_calibration(found),
    )
    if found.get("privacy"):
        say(guarantee(found["privacy"]))
    for title, name in (("Model card", saved_model.MODEL_CARD), ("TFLite", saved_model.TFLITE)):
        if (file := Path(found["path"], name)).exists():
            say(f"{title}: {file}")
    if verdict := blessing.read(saved_model.Export(Path(found["path"]))):
        say("Blessed." if verdict["blessed"] else f"Not blessed: {blessing.failures(verdict)}.")


def describe_calibration(export: dict[str, Any]) -> Iterator[str]:
    found = export.get("calibration") or {}
    chosen = f"on {found.get('validation_rows', 0):,} validation rows"
    if temperature := found.get("temperature"):
        yield f"Probabilities have a temperature of {temperature:.3g}, chosen {chosen}."
    if threshold := found.get("threshold"):
        how = f", chosen for {found['rule']} {chosen}" if found.get("rule") else ""
        yield f"The answer is {export['classes'][1]} from a probability of {threshold:.3g}{how}."


def show_generated(found: dict[str, Any]) -> None:
    """Prints only the text to standard output, with its tabs, so that it can be piped."""
    if "experts" in found:
        each = zip(found["experts"], found["shares"], strict=True)
        writers = " and ".join(f"expert {expert} ({share:.0%})" for expert, share in each)
        print(f"Written by {writers}.", file=sys.stderr)
    print("\t".join(map(printable, (found["prompt"] + found["text"]).split("\t"))))


def kind_of_feature(feature: dict[str, Any]) -> str:
    """Such as `number`, or `image 28×28×1`."""
    if "date_order" in feature:
        return "date, in days since 1970"
    return f"{feature['type']} {'×'.join(map(str, feature.get('shape', ())))}".strip()
