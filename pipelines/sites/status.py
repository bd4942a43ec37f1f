"""`status`: who is online and how far each run is, or how one site is doing."""

import contextlib
import datetime
import http.client
import json
import ssl
from os import PathLike
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from pipelines.sites import certificates, presence, register
from pipelines.sites.kits import ROOT, Kit, refuse_all_kits
from tfx_artifacts.store import folders

HEALTH_SECONDS = 10  # how often a running site writes its health
_HEALTH, _ASK_SECONDS = "health", 5
_STALE = datetime.timedelta(seconds=4 * HEALTH_SECONDS)


def status(folder: str | PathLike[str]) -> dict[str, Any]:
    """Describes a federation or a site. It disturbs no run, and serves as a health check.

    Args:
        folder: The coordinator's kit, or a site's `--state` folder.

    Returns:
        Whether the coordinator or the site is `healthy`, and `notices` of certificates that end
        soon. For a kit it also has the `coordinator`, its `sites` by name, and its `runs`.
    """
    path = Path(folder)
    refuse_all_kits(path)
    if folders.kind_of(path) == "site":
        return _of_site(path)
    if folders.kind_of(path) != "kit" or folders.read_manifest(path, "kit").get("site"):
        raise InputError(f"{path} is neither a coordinator's kit nor a site's --state. Pass one.")
    kit = Kit(path, of_site=False)
    try:
        told, problem = _ask_coordinator(kit), None
    except (OSError, ValueError, http.client.HTTPException) as error:
        sites = presence.describe_sites(kit, presence.read_presence(kit), set())
        told, problem = {"version": None, "sites": sites, "command": None}, _reason(error)
    return {
        "format": "fedweave.status",
        "healthy": not problem,
        "coordinator": {
            "address": kit.address,
            "online": not problem,
            "problem": problem,
            "version": told["version"],
            "certificate_ends": certificates.end_of(kit),
        },
        "sites": told["sites"],
        "command": told["command"],
        "runs": [*register.progress_of_runs(kit.path, told["command"] or {})],
        "notices": presence.notices(kit, told["sites"]),
    }


def _ask_coordinator(kit: Kit) -> dict[str, Any]:
    context = ssl.create_default_context(cafile=kit.file(ROOT))
    context.load_cert_chain(kit.file("client.crt"), kit.file("client.key"))
    link = http.client.HTTPSConnection(kit.host, kit.port, timeout=_ASK_SECONDS, context=context)
    with contextlib.closing(link):
        link.request("GET", "/f3")  # the path at which FLARE listens
        return dict(json.load(link.getresponse()))


def _reason(error: Exception) -> str:
    if isinstance(error, OSError):
        return error.strerror or str(error) or type(error).__name__
    return "it does not answer as this release of fedweave does"


def write_health(state: Path, health: dict[str, Any]) -> None:
    content = {**health, "time": certificates.now().isoformat()}
    folders.write_manifest(state / _HEALTH, "health", content)


def _of_site(state: Path) -> dict[str, Any]:
    site = folders.read_manifest(state, "site")["site"]
    if not folders.kind_of(state / _HEALTH):
        silent = {"running": False, "connected": False, "problem": None, "time": None}
        return {
            "format": "fedweave.status",
            "healthy": False,
            "site": site,
            **silent,
            "notices": [],
        }
    health = folders.read_manifest(state / _HEALTH, "health")
    del health["version"]
    if certificates.now() - datetime.datetime.fromisoformat(health["time"]) > _STALE:
        health["running"] = False  # it was killed, hangs, or can't write
    health["connected"] &= health["running"]
    return {
        **health,
        "format": "fedweave.status",
        "healthy": health["connected"] and not health["problem"],
        "site": site,
        "notices": certificates.notices({site: health["certificate_ends"]}),
    }
