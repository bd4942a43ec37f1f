"""What the coordinator has seen of each site. It is kept in the kit, for `status` and restarts."""

from typing import Any

from pipelines.sites import certificates
from pipelines.sites.kits import COORDINATOR, Kit, revoked_in
from tfx_artifacts.store import folders

Presence = dict[str, dict[str, Any]]  # by site. docs/formats.md has the keys
_FOLDER = "presence"
_SHOWN = ("version", "last_seen", "address", "problem", "audit")


def read_presence(kit: Kit) -> Presence:
    folder = kit.path / _FOLDER
    return folders.read_manifest(folder, "presence")["sites"] if folders.kind_of(folder) else {}


def write_presence(kit: Kit, presence: Presence) -> None:
    folders.write_manifest(kit.path / _FOLDER, "presence", {"sites": presence})


def describe_sites(kit: Kit, presence: Presence, online: set[str]) -> dict[str, dict[str, Any]]:
    """Returns the `sites` of `status`."""
    revoked, sites = revoked_in(kit.path), {}
    for site in kit.members:
        seen, issued = presence.get(site, {}), kit.issued.get(site, {})
        # The certificates of a federation without a signing key were all made together.
        ends = seen.get("certificate_ends") or issued.get("ends") or certificates.end_of(kit)
        sites[site] = {
            "online": site in online,
            "revoked": site in revoked,
            **{key: seen.get(key) for key in _SHOWN},
            "certificate_ends": ends,
            "has_newer_kit": bool(issued and seen.get("serial") not in (None, issued["serial"])),
        }
    return sites


def notices(kit: Kit, sites: dict[str, dict[str, Any]]) -> list[str]:
    """Announces each certificate that ends within a month. `sites` are from `describe_sites`."""
    ends = {name: site["certificate_ends"] for name, site in sites.items() if not site["revoked"]}
    return certificates.notices(ends | {COORDINATOR: certificates.end_of(kit)})
