"""What is printed of an export."""

from typing import Any

from pipelines.reports.dataset_text import describe_features
from pipelines.reports.text import say, some


def show_export(found: dict[str, Any]) -> None:
    which = f" ({found['prototype']})" if found["prototype"] else ""
    say(
        f"An export of {found['method']}{which} after {found['rounds']} rounds, at {found['path']}",
        f"Signatures: {', '.join(found['signatures'])}",
        f"Inputs: {some([feature['input'] for feature in found['features']])}",
        *describe_features(found),
    )
