"""What is printed of an export."""

from pathlib import Path
from typing import Any

from pipelines.reports.text.dataset import describe_features
from pipelines.reports.text.privacy import guarantee
from pipelines.reports.text.terminal import say, some
from tfx_artifacts.export import saved_model
from tfx_artifacts.release import blessing


def show_export(found: dict[str, Any]) -> None:
    which = f" ({found['prototype']})" if found["prototype"] else ""
    say(
        f"An export of {found['method']}{which} after {found['rounds']} rounds, at {found['path']}",
        f"Signatures: {', '.join(found['signatures'])}",
        f"Inputs: {some([feature['input'] for feature in found['features']])}",
        *describe_features(found),
    )
    if found.get("privacy"):
        say(guarantee(found["privacy"]))
    for title, name in (("Model card", saved_model.MODEL_CARD), ("TFLite", saved_model.TFLITE)):
        if (file := Path(found["path"], name)).exists():
            say(f"{title}: {file}")
    if verdict := blessing.read(saved_model.Export(Path(found["path"]))):
        say("Blessed." if verdict["blessed"] else f"Not blessed: {blessing.failures(verdict)}.")


def kind_of_feature(feature: dict[str, Any]) -> str:
    """Such as `number`, or `image 28×28×1`."""
    if "date_order" in feature:
        return "date, in days since 1970"
    return f"{feature['type']} {'×'.join(map(str, feature.get('shape', ())))}".strip()
