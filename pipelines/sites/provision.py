"""`provision` and `revoke`: who belongs to a federation."""

import logging
import re
import shutil
import tempfile
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from nvflare.lighter.constants import CtxKey
from nvflare.lighter.impl.cert import CertBuilder
from nvflare.lighter.impl.workspace import WorkspaceBuilder
from nvflare.lighter.provision import prepare_project
from nvflare.lighter.provisioner import Provisioner

from keras_models.base.errors import InputError, check_choice
from keras_models.base.options import parse_options
from pipelines.options.commands import ProvisionOptions
from pipelines.sites.kits import CERTIFICATES, REVOKED, ROOT, TRAINER, Kit
from tfx_artifacts.store import folders

_SITE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
_HOST_NAME = re.compile(r"(?=.{1,64}$)([A-Za-z0-9]+(-+[A-Za-z0-9]+)*(\.(?!$)|$))+")
_log = logging.getLogger("fedweave")


def provision(out: str | PathLike[str], **options: Any) -> Path:
    """Writes `out/coordinator`, and a kit under `out/sites` for each site.

    The key that signs the certificates is discarded, so nobody can make another kit later.

    Args:
        out: The folder to write.
        **options: `sites`, their names, and the `host` and `port` at which they dial.

    Returns:
        The path `out`.
    """
    (settings,) = parse_options(options, ProvisionOptions)
    _check_names(settings)
    host, address = settings.host, {"host": settings.host, "port": settings.port}
    with folders.new_folder(Path(out)) as draft, tempfile.TemporaryDirectory(dir=draft) as scratch:
        made = _make_certificates(settings, scratch)
        parties = {"server": made / host, "client": made / TRAINER}
        _write_kit(draft / "coordinator", parties, {**address, "sites": settings.sites})
        for site in settings.sites:
            _write_kit(draft / "sites" / site, {"client": made / site}, {**address, "site": site})
    _log.info(
        "Send each site its folder under sites over a secure channel: it holds a private key."
    )
    return Path(out)


def revoke(kit: str | PathLike[str], site: str) -> None:
    """Shuts a site out of the federation. A coordinator that is running does so within a second.

    Args:
        kit: The coordinator's kit.
        site: The site's name.
    """
    opened = Kit(Path(kit), of_site=False)
    if site not in (revoked := opened.revoked()):
        revoked.append(check_choice("site", site, opened.sites()))
    with folders.new_file(opened.path / REVOKED) as draft:
        draft.write_text("".join(f"{name}\n" for name in revoked))
    _log.info("%s is revoked. To undo that, remove it from %s.", site, Path(kit, REVOKED))


def _check_names(settings: ProvisionOptions) -> None:
    if not _HOST_NAME.fullmatch(settings.host):
        raise InputError(
            f"--host {settings.host!r} is no host name or IPv4 address of up to 64 characters."
        )
    if not settings.sites:
        raise InputError("Name the sites with --sites, such as --sites north,south.")
    taken = {"server", TRAINER, settings.host.lower()}
    for site in settings.sites:
        if not _SITE_NAME.fullmatch(site):
            raise InputError(f"A site can't be named {site!r}. Use letters, digits, - and _.")
        if site.lower() in taken:
            raise InputError(f"The name {site!r} in --sites is taken. Choose another.")
        taken.add(site.lower())


def _make_certificates(settings: ProvisionOptions, scratch: str) -> Path:
    """Returns the folder in which FLARE has made a folder for each party."""
    parties = [{"name": name, "type": "client"} for name in (*settings.sites, TRAINER)]
    parties.append({"name": settings.host, "type": "server"})
    members = [{**party, "org": "fedweave"} for party in parties]
    project = prepare_project({"api_version": 3, "name": "fedweave", "participants": members})
    provisioner = Provisioner(scratch, [WorkspaceBuilder(), CertBuilder()])
    context = provisioner.provision(project, logger=logging.getLogger("nvflare"))
    return Path(context[CtxKey.CURRENT_PROD_DIR])


def _write_kit(folder: Path, parties: Mapping[str, Path], manifest: dict[str, Any]) -> None:
    (folder / CERTIFICATES).mkdir(parents=True)
    folder.chmod(0o700)
    for role, party in parties.items():
        for name in (ROOT, f"{role}.crt", f"{role}.key"):
            shutil.copy(party / CERTIFICATES / name, folder / CERTIFICATES)
        (folder / CERTIFICATES / f"{role}.key").chmod(0o600)
    checksums = folders.checksums(folder, (folder / CERTIFICATES).iterdir())
    folders.write_manifest(folder, "kit", {**manifest, "sha256": checksums})
