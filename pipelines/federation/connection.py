"""Opens a dataset that may be a federation's, and connects a command to its sites."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_models.base.errors import InputError
from pipelines.data.dataset import Dataset
from pipelines.federation.kit import CERTIFICATES, Kit
from pipelines.options.training import SiteRoundOptions
from tfx_artifacts.store import folders

if TYPE_CHECKING:  # the modules that need FLARE are imported only for a federation
    from pipelines.federation.session import Link, Session

DATASETS = "datasets"  # the folder in the coordinator's kit
SITE_DATA = "data"  # the folder of datasets in a site's state
_links: dict[Path, tuple["Link", list[str]]] = {}  # those that are open, with their sites


def open_dataset(path: Path, options: Mapping[str, Any], stored: Dataset | None = None) -> Dataset:
    """Returns the dataset at `path`. For a coordinator's kit, its sites first agree on one, unless
    a run that is resumed has `stored` one."""
    if folders.kind_of(path) == "site":  # its own rows, as it first read them
        path = path / SITE_DATA / "0"
    if folders.kind_of(path) != "kit" and path.resolve() not in _links:
        if options.get("server_data") and not Dataset(path).sites:
            raise InputError("--server_data is for real sites. Pass it to `partition` instead.")
        return Dataset(path)
    if stored and _folder_of(stored) == path.resolve():
        return stored
    from pipelines.federation.agreement import agree
    from pipelines.federation.session import Session

    with _linked(path) as (link, names), contextlib.closing(Session(link, names, 1, 0)) as session:
        return agree(session, path / DATASETS, options.get("server_data"))


@contextlib.contextmanager
def open_session(dataset: Dataset, options: SiteRoundOptions) -> Iterator["Session"]:
    from pipelines.federation.session import Session

    with _linked(_folder_of(dataset)) as (link, valid):
        names, minimum = [*dataset.sites], options.min_sites or len(dataset.sites)
        if minimum > len(names):
            raise InputError(f"--min_sites is more than the {len(names)} sites. Lower it.")
        with contextlib.closing(Session(link, names, minimum, options.round_timeout)) as session:
            for name in names:
                if name not in valid:
                    session.leave_out(name, "it is revoked")
            yield session


@contextlib.contextmanager
def linked_by(folder: Path, link: "Link", sites: list[str]) -> Iterator[None]:
    """Makes `folder` stand for a coordinator's kit whose sites are reached through `link`."""
    _links[folder.resolve()] = link, sites
    try:
        yield
    finally:
        del _links[folder.resolve()]


@contextlib.contextmanager
def _linked(folder: Path) -> Iterator[tuple["Link", list[str]]]:
    with contextlib.ExitStack() as stack:
        if folder.resolve() not in _links:
            from pipelines.federation.flare import open_link

            kit = Kit(folder, of_site=False)
            try:
                stack.enter_context(folders.locked(kit.path / CERTIFICATES))
            except InputError:
                raise InputError(
                    f"Another command is using the sites of {folder}. Wait for it, or stop it."
                ) from None
            stack.enter_context(linked_by(folder, stack.enter_context(open_link(kit)), kit.sites()))
        yield _links[folder.resolve()]


def _folder_of(dataset: Dataset) -> Path:
    return dataset.path.resolve().parents[1]
