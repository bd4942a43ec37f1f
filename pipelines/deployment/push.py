"""The `push` and `rollback` commands. Neither loads TensorFlow."""

import logging
from os import PathLike
from pathlib import Path

from pipelines.deployment.lineage import Store, record_push, store_for
from tfx_artifacts.export.saved_model import Export
from tfx_artifacts.release import pushing
from tfx_artifacts.release.lineage import open_lineage

_log = logging.getLogger("fedweave")


def push(model: str | PathLike[str], to: str | PathLike[str], *, metadata: Store = None) -> Path:
    """Copies a blessed export into the folder that is served, as its next version.

    Args:
        model: A folder that `export` wrote, or one version in it.
        to: The folder that is served.
        metadata: The lineage store. By default it is `lineage.sqlite` in the folder of exports.

    Returns:
        The path of the new version.
    """
    export, serving = Export(Path(model)), Path(to)
    store = store_for(export.path, metadata)
    with pushing.pushed(export, serving, store) as (done, verdict), open_lineage(store) as history:
        record_push(history, export, verdict, done)
        replaced = pushing.served_in(serving)
    if replaced and not verdict["against"]:
        _log.warning("It replaces %s, and was blessed without --against.", replaced.path)
    return done.version


def rollback(serving: str | PathLike[str]) -> Path:
    """Withdraws the highest version from the folder that is served.

    Args:
        serving: A folder that `push` wrote. Nothing else is needed.

    Returns:
        The path of the version that is served instead.
    """
    withdrawn, restored = pushing.roll_back(Path(serving))
    _log.info("Moved version %s to %s.", withdrawn.name, withdrawn)
    return restored
