"""Kits, and whom the coordinator admits with them. test_a_year.py has real processes."""

import asyncio
import csv
import hashlib
import json
import shutil
import ssl
import types
from unittest import mock

import pytest

import pipelines
from pipelines.sites import certificates, coordinator, flare, transport
from pipelines.sites.kits import TRAINER, Kit, earlier_secret
from pipelines.sites.protocol import PROTOCOL
from support import files, processes
from support.sites import Federation
from tfx_artifacts.store import folders


@pytest.fixture
def kits(tmp_path):
    return pipelines.provision(tmp_path / "kits", sites="a,b")


def shake_hands(kits, site_kit):
    """Runs mutual TLS in memory, and returns the certificate that the coordinator has accepted."""

    def end(kit, role, purpose):
        context = ssl.create_default_context(purpose, cafile=kit / "startup" / "rootCA.pem")
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_cert_chain(*(kit / "startup" / f"{role}.{part}" for part in ("crt", "key")))
        return context

    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    server = end(kits / "coordinator", "server", ssl.Purpose.CLIENT_AUTH).wrap_bio(up, down, True)
    client = end(site_kit, "client", ssl.Purpose.SERVER_AUTH).wrap_bio(down, up, False, "localhost")
    for party in (client, server) * 2:
        try:
            party.do_handshake()
        except ssl.SSLWantReadError:
            continue
    return server.getpeercert()


def caller(kits, site_kit, **changes):
    extras = {"peercert": shake_hands(kits, site_kit), "socket": mock.Mock()}
    headers = {"Fedweave-Protocol": str(PROTOCOL), "Fedweave-Process": "first"} | changes
    request = types.SimpleNamespace(get_extra_info=extras.get, headers=headers, remote="10.0.0.9")
    return transport._caller(request)


def objection(kits, site_kit, **changes):
    """Dials a coordinator that has just started, and hangs up."""
    door = coordinator.Door(Kit(kits / "coordinator", of_site=False))
    if not (obstacle := asyncio.run(door.admit(calling := caller(kits, site_kit, **changes)))):
        door.leave(calling)
    door.keep_up(None)
    return obstacle and obstacle.reason


def as_the_first_release_wrote(kits):
    shutil.rmtree(kits / "authority")
    for kit in (kits / "coordinator", *kits.glob("sites/*")):
        manifest = json.loads((kit / "manifest.json").read_text())
        kept = {
            key: manifest[key] for key in manifest.keys() & {"format", "host", "port", "sha256"}
        }
        kept |= {key: manifest[key] for key in manifest.keys() & {"site", "sites"}}
        folders.write_json(kit / "manifest.json", {**kept, "version": 1})


def test_the_signing_key_is_in_no_kit_and_may_be_kept_elsewhere(kits, tmp_path, refused):
    key = (kits / "authority" / "signing.key").read_bytes()
    assert not any(key in file.read_bytes() for file in kits.glob("[cs]*/**/*.*"))
    (kits / "authority").rename(tmp_path / "offline")
    assert "--authority" in refused("provision --out kits --add c")
    before = files.snapshot(kits / "sites")
    pipelines.provision(kits, add="c", authority=tmp_path / "offline")
    assert before.items() <= files.snapshot(kits / "sites").items()
    assert objection(kits, kits / "sites" / "c") is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--add a", "--renew a"),
        ("--add A", "is taken"),
        ("--add coordinator", "is taken"),
        ("--renew z", "Unknown party"),
        ("--renew a --port 9", "new federation"),
        ("--sites c", "--add NAME"),
        ("--add c --authority kits/sites/a/key --new_authority", "in no kit"),
    ],
)
def test_a_mistake_changes_no_kit(kits, flags, message, refused):
    assert message in refused(f"provision --out kits {flags}")


def test_an_old_kit_works_until_the_renewed_one_is_used_and_never_after_a_revocation(kits):
    site, old = kits / "sites" / "a", shutil.copytree(kits / "sites" / "a", kits / "old")
    pipelines.provision(kits, renew="a")
    assert [objection(kits, kit) for kit in (old, site)] == [None, None]
    assert "replaced" in objection(kits, old)

    stolen = shutil.copytree(site, kits / "stolen")
    pipelines.revoke(kits / "coordinator", "a")
    assert "revoked" in objection(kits, site)
    pipelines.provision(kits, add="a")
    pipelines.provision(kits, renew="a")
    assert "replaced" in objection(kits, stolen) and objection(kits, site) is None


def test_status_names_a_site_of_another_release_while_the_coordinator_is_down(kits):
    objection(kits, kits / "sites" / "a", **{"Fedweave-Protocol": None})
    with mock.patch("http.client.HTTPSConnection.connect", side_effect=ConnectionRefusedError):
        status = pipelines.status(kits / "coordinator")
    a, b = status["sites"].values()
    assert not (status["healthy"] or a["online"] or status["notices"])
    assert "another release" in a["problem"] and a["last_seen"] and not b["last_seen"]


def test_a_link_that_has_fallen_silent_gives_way_to_a_restarted_site(kits, monkeypatch):
    monkeypatch.setattr(coordinator, "_PROBE_SECONDS", 0.05)
    door, kit = coordinator.Door(Kit(kits / "coordinator", of_site=False)), kits / "sites" / "a"
    dead, restarted = caller(kits, kit), caller(kits, kit, **{"Fedweave-Process": "second"})
    dead.line.raw.shutdown.side_effect = lambda _: door.leave(dead)
    assert [asyncio.run(door.admit(one)) for one in (dead, restarted)] == [None, None]
    dead.line.raw.shutdown.assert_called_once()


def test_a_site_whose_certificate_has_ended_says_how_to_renew_it(tmp_path, refused):
    with mock.patch.object(certificates, "VALID_DAYS", -0.5):
        pipelines.provision(tmp_path / "kits", sites="a")
    assert "--renew a" in refused("site kits/sites/a rows.csv --state state")


def test_a_federation_whose_key_is_gone_gets_a_new_one_site_by_site(kits, refused):
    as_the_first_release_wrote(kits)
    old = shutil.copytree(kits / "sites" / "a", kits.parent / "old")
    key = (old / "startup" / "client.key").read_bytes()
    assert "--renew a,b" in refused("provision --out kits --renew coordinator")
    pipelines.provision(kits, add="c")
    assert [objection(kits, kit) for kit in (old, kits / "sites" / "c")] == [None, None]
    for folder, name in ((kits / "sites" / "c", "c"), (kits / "coordinator", TRAINER)):
        dialer = transport.Dialer(dict, uses_proxy=False)
        with flare.open_cell(Kit(folder, of_site=name == "c"), name, dialer):
            pass  # FLARE has checked the kit's certificate against its roots
    pipelines.provision(kits, renew="a,b,coordinator")
    assert objection(kits, kits / "sites" / "a") is None
    with pytest.raises(ssl.SSLError):
        shake_hands(kits, old)
    pipelines.provision(kits, renew="a")
    assert earlier_secret(kits / "sites" / "a") == hashlib.sha256(key).hexdigest()


def test_a_federation_that_was_stored_with_the_first_kits_resumes_without_them(tmp_path):
    """The release of those kits wrote the fixture. It has their secrets, and not their keys."""
    here = shutil.copytree(processes.ROOT / "tests" / "stored_federation", tmp_path / "copy")
    rows = {site: [*csv.reader((here / f"{site}.csv").read_text().splitlines())] for site in "ab"}
    with Federation(here, rows, label="outcome") as federation:
        with pytest.raises(pipelines.InputError, match="has changed since the run began"):
            pipelines.train(federation.kit, here / "run", resume=True, rounds=3)
        for site, secret in folders.read_json(here / "earlier_secrets.json").items():
            federation.start(site, secret)
            federation.start(site)  # its state has the secret now
        assert pipelines.train(federation.kit, here / "run", resume=True, rounds=3)["rounds"] == 3
    assert pipelines.lineage(here / "run")["sites"] == ["a", "b"]
    assert pipelines.audit(here / "a")["intact"]
