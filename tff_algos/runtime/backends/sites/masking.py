"""Secure aggregation with pairwise masks: Bonawitz et al. 2017 (ePrint 2017/281), in its form for
a server that is honest but curious. This code has not been audited.

Each site adds to its vector, modulo 2^64, a mask of its own and a mask that it shares with each
other site, with opposite signs. It also deals out Shamir shares of both secrets. The server then
asks for the first secret of each site that delivered, or the second of each that did not, so it
can unmask the sum and no single vector. All keys are used for one sum only.
"""

import math
import secrets
from collections.abc import Collection, Mapping

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

PublicKeys = tuple[bytes, bytes]  # for encrypting shares, and for pairwise masks
_PRIME = 2**521 - 1
_SECRET_BYTES, _SHARE_BYTES, _NONCE_BYTES = 32, 66, 12


def threshold_for(sites: int) -> int:
    """Returns how many of a federation's sites must stay to the end: a majority, and at least 2."""
    return max(sites // 2 + 1, 2)


def checked_keys(keys: PublicKeys) -> PublicKeys:
    """Returns a site's public keys. Raises `TypeError` or `ValueError` if they are not two keys."""
    first, second = (X25519PublicKey.from_public_bytes(key).public_bytes_raw() for key in keys)
    return first, second


class Masker:
    """One site's side of one sum. Call `deal`, `mask` and `reveal` once each, in that order."""

    def __init__(self, site: str, threshold: int, vector: np.ndarray) -> None:
        self._site, self._threshold, self._vector = site, threshold, vector
        self._cipher_key, self._mask_key = X25519PrivateKey.generate(), X25519PrivateKey.generate()
        self._seed = secrets.token_bytes(_SECRET_BYTES)
        self._steps = ["deal", "mask", "reveal"]
        self.public_keys: PublicKeys = _public(self._cipher_key), _public(self._mask_key)

    def deal(self, keys: Mapping[str, PublicKeys]) -> dict[str, bytes]:
        """Returns each site's shares of this site's two secrets, encrypted for that site."""
        self._begin("deal", keys)
        self._keys, dealt = keys, {}
        both = self._seed, self._mask_key.private_bytes_raw()
        shares = zip(*(_split(secret, self._threshold, len(keys)) for secret in both), strict=True)
        for site, pair in zip(sorted(keys), shares, strict=True):
            nonce, route = secrets.token_bytes(_NONCE_BYTES), f"{self._site}>{site}".encode()
            dealt[site] = nonce + self._cipher(site).encrypt(nonce, b"".join(pair), route)
        return dealt

    def mask(self, dealt: Mapping[str, bytes]) -> np.ndarray:
        """Takes the shares that each site dealt to this one, and returns the masked vector."""
        self._begin("mask", dealt)
        self._shares = {
            site: self._cipher(site).decrypt(
                sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], f"{site}>{self._site}".encode()
            )
            for site, sealed in dealt.items()
        }
        others = {site: self._keys[site] for site in dealt if site != self._site}
        size = len(self._vector)
        pairwise = _pairwise_masks(self._site, self._mask_key, others, size)
        return self._vector + _expand(self._seed, size) + pairwise

    def reveal(self, delivered: Collection[str]) -> dict[str, bytes]:
        """Returns one share for each site: never both, which together would unmask its vector."""
        self._begin("reveal", self._shares.keys() & set(delivered))
        return {
            site: pair[:_SHARE_BYTES] if site in delivered else pair[_SHARE_BYTES:]
            for site, pair in self._shares.items()
        }

    def _begin(self, step: str, sites: Collection[str]) -> None:
        if self._steps[:1] != [step] or self._site not in sites or len(sites) < self._threshold:
            raise ValueError(
                f"The secure sum's step {step!r} is out of turn, or has too few sites."
            )
        self._steps.pop(0)

    def _cipher(self, site: str) -> AESGCM:
        return AESGCM(_agree(self._cipher_key, self._keys[site][0]))


def unmask(
    keys: Mapping[str, PublicKeys],
    dealers: Collection[str],
    masked: Mapping[str, np.ndarray],
    revealed: Mapping[str, Mapping[str, bytes]],
) -> np.ndarray:
    """Returns the sum of the vectors behind `masked`. Each argument is by site, from one step."""
    total = np.asarray(np.sum([*masked.values()], axis=0, dtype=np.uint64))
    points = {site: point for point, site in enumerate(sorted(keys), 1)}
    delivered = {site: keys[site] for site in masked}
    for site in dealers:
        secret = _combine({points[holder]: shares[site] for holder, shares in revealed.items()})
        if site in masked:
            total -= _expand(secret, len(total))
        else:  # its masks cancel those that the others share with it
            key = X25519PrivateKey.from_private_bytes(secret)
            total += _pairwise_masks(site, key, delivered, len(total))
    return total


def _pairwise_masks(
    site: str, key: X25519PrivateKey, others: Mapping[str, PublicKeys], size: int
) -> np.ndarray:
    total = np.zeros(size, np.uint64)
    for other, (_, public) in others.items():
        mask = _expand(_agree(key, public), size)
        total += mask if site < other else -mask
    return total


def _public(key: X25519PrivateKey) -> bytes:
    return key.public_key().public_bytes_raw()


def _agree(key: X25519PrivateKey, public: bytes) -> bytes:
    shared = key.exchange(X25519PublicKey.from_public_bytes(public))
    return HKDF(hashes.SHA256(), _SECRET_BYTES, None, b"fedweave secure sum").derive(shared)


def _expand(seed: bytes, size: int) -> np.ndarray:
    stream = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor()
    return np.frombuffer(stream.update(bytes(8 * size)), "<u8")


def _split(secret: bytes, threshold: int, count: int) -> list[bytes]:
    """Returns Shamir's shares at the points 1 to `count`. Any `threshold` give the secret."""
    terms = [int.from_bytes(secret), *(secrets.randbelow(_PRIME) for _ in range(threshold - 1))]
    heights = (sum(term * x**n for n, term in enumerate(terms)) for x in range(1, count + 1))
    return [(height % _PRIME).to_bytes(_SHARE_BYTES) for height in heights]


def _combine(shares: Mapping[int, bytes]) -> bytes:
    """Interpolates the shares at 0. Raises `OverflowError` if they are not of one secret."""
    secret = sum(
        int.from_bytes(share)
        * math.prod(other * pow(other - x, -1, _PRIME) for other in shares if other != x)
        for x, share in shares.items()
    )
    return (secret % _PRIME).to_bytes(_SECRET_BYTES)
