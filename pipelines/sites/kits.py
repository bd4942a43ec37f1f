"""A kit holds one party's certificates and the coordinator's address."""

import contextlib
import ipaddress
from pathlib import Path

from keras_models.base.errors import InputError
from tfx_artifacts.store import folders

TRAINER = "fedweave-train"  # the name in the certificate with which `train` reaches the sites
CERTIFICATES = "startup"  # as FLARE calls that folder
ROOT, REVOKED = "rootCA.pem", "revoked.txt"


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
        self.address = f"{self.host}:{self.port}"
        self._sites: list[str] = manifest.get("sites", [])

    @property
    def loopback(self) -> str | None:
        """The coordinator's IP address if only this machine can reach it, or else None."""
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
