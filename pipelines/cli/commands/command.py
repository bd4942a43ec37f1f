import dataclasses
from collections.abc import Mapping
from typing import Any

from keras_models.base.options import Options

RUN = {"help": "A folder that train wrote."}
JSON = {"action": "store_true", "help": "Print everything, as JSON."}


@dataclasses.dataclass(frozen=True)
class Command:
    help: str
    arguments: Mapping[str, Mapping[str, Any]]  # a name or a flag, and argparse's settings for it
    options: tuple[type[Options], ...] = ()
    show: str | None = None  # what prints the result, as an import string under `pipelines.reports`
    writes: bool = False  # then the result is the path written, or else `--out` is


def out(help: str) -> dict[str, Any]:
    return {"required": True, "help": help}
