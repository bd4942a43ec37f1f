"""Opens what a command was given as its dataset, which may be a coordinator's kit."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_models.base.errors import InputError
from pipelines.data.dataset import Dataset
from pipelines.sites.kits import CERTIFICATES, Kit
from tfx_artifacts.store import folders

if TYPE_CHECKING:  # a simulation imports none of the modules that need the extra `sites`
    from pipelines.sites.session import Link

# Given the coordinator's folder, opens the link to the sites, and names those that are not revoked.
Connect = Callable[[Path], contextlib.AbstractContextManager[tuple["Link", list[str]]]]

SITE_DATA = "data"  # the folder of datasets in a site's state
_DATASETS = "datasets"  # the folder of agreed datasets in the coordinator's kit


def open_dataset(path: Path, options: Mapping[str, Any], resumed: Dataset | None = None) -> Dataset:
    """Returns the dataset that `path` stands for.

    Args:
        path: A dataset, a site's state (for its own rows), or a coordinator's kit.
        options: The options of `train`. Only `server_data` matters here.
        resumed: The dataset of the run that is being resumed, if any.
    """
    if folders.kind_of(path) == "kit":
        return agreed_dataset(path, connect_with_kit, options.get("server_data"), resumed)
    dataset = Dataset(path / SITE_DATA / "0" if folders.kind_of(path) == "site" else path)
    if options.get("server_data") and not dataset.sites:
        raise InputError("--server_data is for real sites. Pass it to `partition` instead.")
    return dataset


def agreed_dataset(
    folder: Path, connect: Connect, server_data: str | None, resumed: Dataset | None
) -> Dataset:
    """Lets the sites agree on a dataset, which is stored under the coordinator's `folder`. A
    resumed run keeps the dataset that they agreed on before."""
    from pipelines.sites.agreement import agree
    from pipelines.sites.session import Session

    if resumed and kit_folder_of(resumed) == folder.resolve():
        return resumed
    with (
        connect(folder) as (link, names),
        contextlib.closing(Session(link, names, 1, 0)) as session,
    ):
        return agree(session, folder / _DATASETS, server_data)


def kit_folder_of(dataset: Dataset) -> Path:
    """Returns the coordinator's folder, under which `agreed_dataset` stored this dataset."""
    return dataset.path.resolve().parents[1]


@contextlib.contextmanager
def connect_with_kit(folder: Path) -> Iterator[tuple["Link", list[str]]]:
    """Dials the coordinator whose kit is in `folder`. Only one command at a time can do so."""
    from pipelines.sites.flare import open_link

    kit = Kit(folder, of_site=False)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(folders.locked(kit.path / CERTIFICATES))
        except InputError:
            raise InputError(
                f"Another command is using the sites of {folder}. Wait for it, or stop it."
            ) from None
        yield stack.enter_context(open_link(kit)), kit.sites()
