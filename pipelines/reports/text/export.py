"""Prints what an export holds, and the text that one generated."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipelines.reports.document.terminal import printable, say, some
from pipelines.reports.text.dataset import describe_features
from pipelines.reports.text.privacy import guarantee
from tfx_artifacts.export import saved_model
from tfx_artifacts.release import blessing


def show_export(export: dict[str, Any]) -> None:
    which = f" ({export['prototype']})" if export["prototype"] else ""
    say(
        f"{export['path']} holds {export['method']}{which}, from round {export['rounds']}.",
        f"Signatures: {', '.join(export['signatures'])}",
        f"Inputs: {some([feature['input'] for feature in export['features']])}",
        *describe_features(export),
        *describe_calibration(export),
    )
    if export["privacy"]:
        say(guarantee(export["privacy"]))
    for title, name in (("Model card", saved_model.MODEL_CARD), ("TFLite", saved_model.TFLITE)):
        if (file := Path(export["path"], name)).exists():
            say(f"{title}: {file}")
    if verdict := blessing.read(saved_model.Export(Path(export["path"]))):
        say("Blessed." if verdict["blessed"] else f"Not blessed: {blessing.failures(verdict)}.")


def describe_calibration(export: dict[str, Any]) -> Iterator[str]:
    calibration = export["calibration"] or {}
    rows = f"on {calibration.get('validation_rows', 0):,} validation rows"
    if temperature := calibration.get("temperature"):
        yield f"Probabilities are calibrated by a temperature of {temperature:.3g}, chosen {rows}."
    if threshold := calibration.get("threshold"):
        how = f", chosen for {calibration['rule']} {rows}" if calibration.get("rule") else ""
        yield f"The answer is {export['classes'][1]} from a probability of {threshold:.3g}{how}."


def show_generated(generated: dict[str, Any]) -> None:
    """Prints only the text to standard output, with its tabs, so that it can be piped."""
    if "experts" in generated:
        shares = zip(generated["experts"], generated["shares"], strict=True)
        writers = " and ".join(f"expert {expert} ({share:.0%})" for expert, share in shares)
        print(f"Written by {writers}.", file=sys.stderr)
    print("\t".join(map(printable, (generated["prompt"] + generated["text"]).split("\t"))))


def kind_of_feature(feature: dict[str, Any]) -> str:
    """Names the type of an input, such as "number" or "image 28×28×1"."""
    if "date_order" in feature:
        return "date, in days since 1970"
    return f"{feature['type']} {'×'.join(map(str, feature.get('shape', ())))}".strip()
