"""Lineage: what each stage read and wrote. It is kept in ML Metadata, where that is installed."""

import contextlib
import dataclasses
import importlib.util
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError

_MISSING = "ML Metadata is not installed (see Installing in the README)"


@dataclasses.dataclass(frozen=True)
class Artifact:
    role: str
    identity: str  # by content, so that a folder may move, and a path be used again
    path: Path
    facts: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class Lineage:
    """This base keeps nothing. It stands in where ML Metadata has no wheel."""

    def record(
        self, stage: str, options: Mapping[str, Any], inputs: list[Artifact], output: Artifact
    ) -> None:
        """One execution of a stage. An output that is known keeps the history that it has."""

    def trace(self, artifact: Artifact) -> dict[str, dict[str, Any]]:
        """It and all that it was made from, by role, each with the `options` that made it."""
        raise InputError(f"{_MISSING}, so lineage can't be read here.")


@contextlib.contextmanager
def open_lineage(path: Path) -> Iterator[Lineage]:
    """`path` is an SQLite file, or a `.pbtxt` file that holds a `ConnectionConfig`."""
    if not is_installed():
        yield Lineage()
        logging.getLogger("fedweave").warning("%s, so no lineage was recorded.", _MISSING)
        return
    from tfx_artifacts.release.metadata_store import open_store

    with open_store(path) as store:
        yield store


def is_installed() -> bool:
    return importlib.util.find_spec("ml_metadata") is not None
