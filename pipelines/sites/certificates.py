"""Signs a federation's certificates with FLARE's own functions, and says when they end."""

import datetime
import hashlib
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import serialization

from pipelines.sites.kits import COORDINATOR, Kit
from tfx_artifacts.store import folders

VALID_DAYS, NOTICE_DAYS = 360, 31
_ROOT_DAYS = 20 * 365  # every kit trusts the root, so its end would need new kits for all
_SLOW_CLOCKS = datetime.timedelta(days=1)  # a certificate begins so much earlier
_KEY, _ROOT = "signing.key", "root.crt"


class Credential(NamedTuple):
    """A party's certificate and private key, as PEM."""

    certificate: bytes
    key: bytes

    @property
    def parsed(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.certificate)


class Authority:
    """The key that signs a federation's certificates. It lives in a folder of its own."""

    def __init__(self, root: Credential) -> None:
        self._credential, self.root = root, root.certificate
        self.id = hashlib.sha256(self.root).hexdigest()[:16]

    @classmethod
    def new(cls) -> "Authority":
        return cls(_signed(f"fedweave-{secrets.token_hex(4)}", None, _ROOT_DAYS))

    @classmethod
    def read(cls, folder: Path) -> "Authority":
        folders.require_intact(folder, folders.read_manifest(folder, "authority")["sha256"])
        return cls(Credential(*((folder / name).read_bytes() for name in (_ROOT, _KEY))))

    def write(self, folder: Path) -> None:
        with folders.new_folder(folder) as draft:
            draft.chmod(0o700)
            for name, content in zip((_ROOT, _KEY), self._credential, strict=True):
                (draft / name).touch(0o600)
                (draft / name).write_bytes(content)
            checksums = folders.checksums(draft, draft.iterdir())
            folders.write_manifest(draft, "authority", {"sha256": checksums})

    def issue(self, name: str, *, is_server: bool = False) -> Credential:
        return _signed(name, self._credential, VALID_DAYS, name if is_server else None)


def _signed(name: str, signer: Credential | None, days: int, host: str | None = None) -> Credential:
    """Makes a key and its certificate. Without a `signer`, that is a root which signs itself."""
    from nvflare.lighter import utils  # slow to import, and `status` is a health check

    key, public_key = utils.generate_keys()
    subject = issuer = utils.Identity(name)
    signing_key, end = key, now() + datetime.timedelta(days)
    if signer:
        (issuer_name,) = signer.parsed.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
        subject, issuer = utils.Identity(name, "fedweave"), utils.Identity(issuer_name.value)
        signing_key = serialization.load_pem_private_key(signer.key, None)
        end = min(end, signer.parsed.not_valid_after_utc)
    certificate = utils.generate_cert(
        subject,
        issuer,
        signing_key,
        public_key,
        ca=not signer,
        server_default_host=host,
        not_valid_before=now() - _SLOW_CLOCKS,
        not_valid_after=end,
    )
    return Credential(utils.serialize_cert(certificate), utils.serialize_pri_key(key))


def now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC).replace(microsecond=0)


def end_of(kit: Kit) -> str:
    """Returns when the kit's own certificate ends, in ISO format."""
    certificate = x509.load_pem_x509_certificate(kit.file("client.crt").read_bytes())
    return certificate.not_valid_after_utc.isoformat()


def has_ended(end: str) -> bool:
    return datetime.datetime.fromisoformat(end) < now()


def notices(ends: Mapping[str, str]) -> list[str]:
    """Announces the end of each party's certificate, from a month before."""
    by_day: dict[tuple[str, int], list[str]] = {}
    for party, end in ends.items():
        if (days := (datetime.datetime.fromisoformat(end) - now()).days) < NOTICE_DAYS:
            by_day.setdefault((end[:10], days), []).append(party)
    return [_notice(parties, day, days) for (day, days), parties in by_day.items()]


def _notice(parties: list[str], day: str, days: int) -> str:
    whose = ", ".join("the coordinator" if name == COORDINATOR else name for name in parties)
    when = f"expired on {day}" if days < 0 else f"expires on {day}, in {days} days"
    return (
        f"The certificate of {whose} {when}. Install a new kit, which the coordinator's operator "
        f"makes with `fedweave provision --out KITS --renew {','.join(parties)}`."
    )
