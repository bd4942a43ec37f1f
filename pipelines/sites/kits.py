"""A kit holds one party's certificates and the coordinator's address."""

import contextlib
import hashlib
import ipaddress
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from tfx_artifacts.store import folders

COORDINATOR = "coordinator"  # the folder of its kit, and its name for `provision --renew`
TRAINER = "fedweave-train"  # the name in the certificate with which `train` reaches the sites
CERTIFICATES = "startup"  # as FLARE calls that folder
ROOT, REVOKED = "rootCA.pem", "revoked.txt"


def refuse_all_kits(path: Path) -> None:
    """Refuses the folder that `provision` wrote, where one kit in it is needed."""
    if folders.kind_of(path / COORDINATOR) == "kit" and (path / "sites").is_dir():
        raise InputError(f"{path} holds every party's kit. Pass one, such as {path}/coordinator.")


def revoked_in(kit: Path) -> list[str]:
    file = kit / REVOKED
    return file.read_text("utf-8-sig").split() if file.exists() else []


def write_revoked(kit: Path, sites: list[str]) -> None:
    with folders.new_file(kit / REVOKED) as draft:
        draft.write_text("".join(f"{name}\n" for name in sites))


def earlier_secret(kit: Path) -> str | None:
    """Returns the secret with which runs knew a site's file, while that was its first kit's key.

    HMAC hashes a key of that length first, so the hash serves in its place.
    """
    manifest = folders.read_manifest(kit, "kit")
    if manifest.get("key_is_secret"):
        return hashlib.sha256((kit / CERTIFICATES / "client.key").read_bytes()).hexdigest()
    secret: str | None = manifest["earlier_secret"]
    return secret


class Kit:
    """One party's folder from `provision`. `of_site` says whether a site's kit is expected."""

    def __init__(self, path: Path, *, of_site: bool) -> None:
        self.path = path.resolve()
        refuse_all_kits(path)
        self.manifest = manifest = folders.read_manifest(path, "kit")
        self.site: str = manifest.get("site", "")
        if bool(self.site) != of_site:
            wanted = "a site's, such as KITS/sites/a" if of_site else "KITS/coordinator"
            whose = f"the site {self.site}" if self.site else "the coordinator"
            raise InputError(f"{path} is the kit of {whose}. Pass {wanted}.")
        folders.require_intact(path, manifest["sha256"])
        self.host: str = manifest["host"]
        self.port: int = manifest["port"]
        self.address = f"{self.host}:{self.port}"
        self.members: list[str] = manifest.get("sites", [])  # with those that are revoked
        # By site, what `provision` knows of the latest certificate that it made.
        self.issued: dict[str, dict[str, Any]] = manifest.get("issued", {})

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
        revoked = revoked_in(self.path)
        return [site for site in self.members if site not in revoked]

    def replacement(self) -> "Kit | None":
        """Returns the kit that has been put in this one's place, once all its files are there."""
        with contextlib.suppress(InputError, OSError):
            if folders.read_manifest(self.path, "kit") != self.manifest:
                new = Kit(self.path, of_site=bool(self.site))
                return new if (new.site, new.address) == (self.site, self.address) else None
        return None
