"""`inspect`, which describes a stored folder, or asks the sites behind a coordinator's kit."""

from os import PathLike
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from pipelines.reports.inspect import inspect_folder
from tfx_artifacts.store import folders


def inspect(
    folder: str | PathLike[str], *, picture: str | PathLike[str] | None = None
) -> dict[str, Any]:
    """Describes a dataset, a run or an export, or compares the columns of real sites.

    Args:
        folder: A folder that `partition`, `train` or `export` wrote, or a coordinator's kit.
        picture: For a dataset, a new PNG, SVG or PDF file in which to draw each client's labels.

    Returns:
        The folder's manifest. A dataset's also has its `clients`, and a run's has `rounds_done`
        and its `summary`. For a kit it is what the `sites` tell of their `columns`, and any
        `conflicts` between them.
    """
    if folders.kind_of(Path(folder)) != "kit":
        return inspect_folder(folder, picture=picture)
    if picture:
        raise InputError(
            "--picture draws a dataset's labels, which sites don't tell. Leave it out."
        )
    from pipelines.sites.survey import inspect_sites  # it needs the extra `sites`

    return inspect_sites(Path(folder))
