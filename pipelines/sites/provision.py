"""`provision`: writes a federation's kits, adds a site to it, or renews a party's certificate."""

import contextlib
import hashlib
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError, check_choice
from keras_models.base.options import parse_options
from pipelines.options.commands import ProvisionOptions
from pipelines.sites.certificates import Authority, Credential
from pipelines.sites.kits import (
    CERTIFICATES,
    COORDINATOR,
    ROOT,
    TRAINER,
    earlier_secret,
    revoked_in,
    write_revoked,
)
from tfx_artifacts.store import folders

Manifest = dict[str, Any]
_SITE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
_HOST_NAME = re.compile(r"(?=.{1,64}$)([A-Za-z0-9]+(-+[A-Za-z0-9]+)*(\.(?!$)|$))+")
_AUTHORITY = "authority"
_KEEP_APART = "Whoever has %s can make kits. Only --add and --renew need it, so keep it offline."
_log = logging.getLogger("fedweave")


def provision(out: str | PathLike[str], **options: Any) -> Path:
    """Writes `out/coordinator`, a kit under `out/sites` for each site, and the signing key.

    With `add` or `renew` it changes the federation in `out`, whose parties may go on running.

    Args:
        out: The folder of the kits.
        **options: The flags of `fedweave provision`, such as `sites="a,b"` or `renew="a"`.

    Returns:
        The path `out`.
    """
    (settings,) = parse_options(options, ProvisionOptions)
    if not (settings.add or settings.renew):
        _found(Path(out), settings)
    elif fixed := [name for name in ("sites", "host", "port") if name in options]:
        raise InputError(
            f"--{fixed[0]} is for a new federation, not --add or --renew. Leave it out."
        )
    else:
        _change(Path(out), settings)
    return Path(out)


def _found(kits: Path, settings: ProvisionOptions) -> None:
    if not _HOST_NAME.fullmatch(settings.host):
        raise InputError(
            f"--host {settings.host!r} is no host name or IPv4 address of up to 64 characters."
        )
    if not settings.sites:
        raise InputError("Name the sites with --sites, such as --sites north,south.")
    if folders.kind_of(kits / COORDINATOR) == "kit":
        raise InputError(
            f"{kits} already holds a federation. Change it with --add NAME or --renew NAME, or "
            "choose another --out."
        )
    _check_names(settings.sites, "--sites", [settings.host])
    authority, address = Authority.new(), {"host": settings.host, "port": settings.port}
    key_folder = _key_folder(kits, settings)
    with folders.new_folder(kits) as draft:
        issued = {
            site: _write_site_kit(draft, site, address, authority, authority.root)
            for site in settings.sites
        }
        manifest = {**address, "sites": settings.sites, "issued": issued, "authority": authority.id}
        files = {ROOT: authority.root, **_coordinators_files(authority, settings.host)}
        _write_kit(draft / COORDINATOR, files, manifest)
        with contextlib.suppress(ValueError):  # unless it is outside the kits
            key_folder = draft / key_folder.resolve().relative_to(kits.resolve())
        authority.write(key_folder)
    _log.info(
        "Send each site its folder under sites over a secure channel: it holds a private key."
    )
    _log.info(_KEEP_APART, _key_folder(kits, settings))


def _change(kits: Path, settings: ProvisionOptions) -> None:
    folder = kits / COORDINATOR
    if folders.kind_of(folder) != "kit":
        raise InputError(f"{kits} has no coordinator's kit. Pass the --out of the first provision.")
    with folders.locked(folder):
        manifest, revoked = folders.read_manifest(folder, "kit"), revoked_in(folder)
        sites = _sites_to_issue(manifest, revoked, settings)
        with _authority(kits, manifest, settings) as authority:
            roots = (folder / CERTIFICATES / ROOT).read_bytes()
            roots += authority.root * (authority.root not in roots)
            address = {key: manifest[key] for key in ("host", "port")}
            if renews_itself := COORDINATOR in settings.renew:
                members = [site for site in manifest["sites"] if site not in (*revoked, *sites)]
                _require_trusted(authority, members, manifest["issued"])
        for site in sites:
            issued = _write_site_kit(kits, site, address, authority, roots)
            if site in revoked:  # none of its earlier certificates may ever work again
                issued["earlier"] = []
            elif "earlier" in (last := manifest["issued"].get(site, {})):
                issued["earlier"] = [*last["earlier"], last["serial"]]
            manifest["issued"][site] = issued
        manifest["sites"] = [*dict.fromkeys([*manifest["sites"], *sites])]
        files = {ROOT: roots}
        if renews_itself:
            files = {ROOT: authority.root, **_coordinators_files(authority, manifest["host"])}
        _write_kit(folder, files, manifest | {"authority": authority.id})
        if set(sites) & set(revoked):
            write_revoked(folder, [site for site in revoked if site not in sites])
    for site in sites:
        step = "It starts its site with it" if site in settings.add else "It copies it over its kit"
        _log.info("Send %s to %s over a secure channel. %s.", kits / "sites" / site, site, step)
    if renews_itself and roots != authority.root:
        _log.warning("From now on, a site can connect only with a kit of the new signing key.")


def _sites_to_issue(
    manifest: Manifest, revoked: list[str], settings: ProvisionOptions
) -> list[str]:
    members = [site for site in manifest["sites"] if site not in revoked]
    for site in settings.add:
        if site in members:
            raise InputError(f"{site} is a member already. For a new kit, pass --renew {site}.")
    returning = set(settings.add) & set(revoked)
    _check_names(settings.add, "--add", [manifest["host"], *({*manifest["sites"]} - returning)])
    for name in settings.renew:
        if name in revoked:
            raise InputError(f"{name} is revoked. To take it back, pass --add {name}.")
        check_choice("party in --renew:", name, [*members, COORDINATOR])
    return [*settings.add, *(site for site in members if site in settings.renew)]


@contextlib.contextmanager
def _authority(kits: Path, manifest: Manifest, settings: ProvisionOptions) -> Iterator[Authority]:
    """Yields the federation's signing key. A new one is stored only if the block ends well."""
    folder = _key_folder(kits, settings)
    if folders.kind_of(folder) == "authority":
        authority = Authority.read(folder)
        if manifest["authority"] not in (None, authority.id) and not settings.new_authority:
            raise InputError(f"{folder} is not the signing key of {kits}. Pass its --authority.")
        yield authority
        return
    if manifest["authority"] and not settings.new_authority:
        raise InputError(
            f"The signing key is not in {folder}. Name its folder with --authority. If it is "
            "lost, pass --new_authority."
        )
    yield (authority := Authority.new())
    authority.write(folder)
    _log.info(
        "This federation has a new signing key. The earlier kits work until they end. Before "
        "then, --renew each site, and last the coordinator."
    )
    _log.info(_KEEP_APART, folder)


def _key_folder(kits: Path, settings: ProvisionOptions) -> Path:
    folder = Path(settings.authority or kits / _AUTHORITY)
    if any(folder.resolve().is_relative_to(kits.resolve() / n) for n in (COORDINATOR, "sites")):
        raise InputError("The signing key must be in no kit. Choose another --authority.")
    return folder


def _require_trusted(authority: Authority, sites: list[str], issued: Manifest) -> None:
    if behind := [site for site in sites if issued.get(site, {}).get("authority") != authority.id]:
        raise InputError(
            f"The kits of {', '.join(behind)} would not trust the coordinator's new certificate, "
            f"which has another signing key. First pass --renew {','.join(behind)}."
        )


def _check_names(sites: Iterable[str], flag: str, others: list[str]) -> None:
    taken = {"server", COORDINATOR, TRAINER, *map(str.lower, others)}
    for site in sites:
        if not _SITE_NAME.fullmatch(site):
            raise InputError(f"A site can't be named {site!r}. Use letters, digits, - and _.")
        if site.lower() in taken:
            raise InputError(f"The name {site!r} in {flag} is taken. Choose another.")
        taken.add(site.lower())


def _coordinators_files(authority: Authority, host: str) -> dict[str, bytes]:
    server, trainer = authority.issue(host, is_server=True), authority.issue(TRAINER)
    return _files_of("server", server) | _files_of("client", trainer)


def _files_of(role: str, credential: Credential) -> dict[str, bytes]:
    return {f"{role}.crt": credential.certificate, f"{role}.key": credential.key}


def _write_site_kit(
    kits: Path, site: str, address: Manifest, authority: Authority, roots: bytes
) -> Manifest:
    """Returns what the coordinator keeps of the site's new certificate."""
    folder, credential = kits / "sites" / site, authority.issue(site)
    manifest = {**address, "site": site, "earlier_secret": None}
    with contextlib.suppress(InputError, OSError):  # there is no kit to replace
        manifest["earlier_secret"] = earlier_secret(folder)
    roots = authority.root + roots.replace(authority.root, b"")  # FLARE takes the first for its own
    _write_kit(folder, {ROOT: roots, **_files_of("client", credential)}, manifest)
    return {
        "serial": f"{credential.parsed.serial_number:x}",
        "ends": credential.parsed.not_valid_after_utc.isoformat(),
        "authority": authority.id,
    }


def _write_kit(folder: Path, files: Mapping[str, bytes], manifest: Manifest) -> None:
    """Writes a kit, or replaces these of its files. A running party waits until all fit."""
    (folder / CERTIFICATES).mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)
    checksums = dict(manifest.get("sha256", {}))
    for name, content in files.items():
        checksums[f"{CERTIFICATES}/{name}"] = hashlib.sha256(content).hexdigest()
    with contextlib.ExitStack() as drafts:  # so that a full disk replaces none
        for name, content in files.items():
            draft = drafts.enter_context(folders.new_file(folder / CERTIFICATES / name))
            draft.touch(0o600 if name.endswith(".key") else 0o644)
            draft.write_bytes(content)
        folders.write_manifest(folder, "kit", manifest | {"sha256": checksums})
