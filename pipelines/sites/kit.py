"""A kit holds one party's certificates and the coordinator's address. Wherever a command takes a
dataset, it takes the coordinator's kit too."""

import contextlib
import ipaddress
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_models.base.errors import InputError
from pipelines.data.dataset import Dataset
from tfx_artifacts.store import folders

if TYPE_CHECKING:  # a simulation imports none of the modules that need the extra `sites`
    from pipelines.sites.session import Link

# Given the coordinator's folder, opens the link to the sites, and names those that are not revoked.
Connect = Callable[[Path], contextlib.AbstractContextManager[tuple["Link", list[str]]]]

TRAINER = "fedweave-train"  # the name in the certificate with which `train` reaches the sites
CERTIFICATES = "startup"  # as FLARE calls that folder
ROOT, REVOKED = "rootCA.pem", "revoked.txt"
SITE_DATA = "data"  # the folder of datasets in a site's state
_DATASETS = "datasets"  # the folder of agreed datasets in the coordinator's kit


def refuse_all_kits(path: Path) -> None:
    """Refuses the folder that `provision` wrote, where one kit in it is needed."""
    if folders.kind_of(path / "coordinator") == "kit" and (path / "sites").is_dir():
        raise InputError(f"{path} holds every party's kit. Pass one, such as {path}/coordinator.")


class Kit:
    """One party's folder from `provision`. `of_site` says whether a site's kit is expected."""

    def __init__(self, path: Path, *, of_site: bool) -> None:
        self.path = path.resolve()
        refuse_all_kits(path)
        manifest = folders.read_manifest(path, "kit")
        self.site: str = manifest.get("site", "")
        if bool(self.site) != of_site:
            wanted = "a site's, such as KITS/sites/a" if of_site else "KITS/coordinator"
            whose = f"the site {self.site}" if self.site else "the coordinator"
            raise InputError(f"{path} is the kit of {whose}. Pass {wanted}.")
        folders.require_intact(path, manifest["sha256"])
        self.host: str = manifest["host"]
        self.port: int = manifest["port"]
        self._sites: list[str] = manifest.get("sites", [])

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def loopback(self) -> str | None:
        """Is the coordinator's address if only this machine can reach it, and otherwise None."""
        with contextlib.suppress(ValueError):
            return self.host if ipaddress.ip_address(self.host).is_loopback else None
        return "127.0.0.1" if self.host == "localhost" else None

    def file(self, name: str) -> Path:
        return self.path / CERTIFICATES / name

    def sites(self) -> list[str]:
        """Returns the sites that are not revoked. It reads the list of revoked ones each time."""
        revoked = self.revoked()
        return [site for site in self._sites if site not in revoked]

    def revoked(self) -> list[str]:
        file = self.path / REVOKED
        return file.read_text("utf-8-sig").split() if file.exists() else []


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
