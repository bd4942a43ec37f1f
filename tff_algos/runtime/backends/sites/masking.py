"""Secure aggregation, for a coordinator that is honest but curious. This code has not been audited.

It has the two masks of Bonawitz et al. 2017 (ePrint 2017/281). A site adds to its vector, modulo
2^64, a mask that it shares with each other site, with opposite signs, and a mask of its own. The
seeds of the latter are revealed only when every vector has arrived. If one does not, the others
mask theirs again without that site, so a vector that comes late is of no use.
"""

import functools
import hashlib
import secrets
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from tff_algos.runtime.backends.sites.hiding import Part

_SECRET_BYTES, _NONCE_BYTES = 32, 12
# Floats are added as signed digits of these units. Those of a float64 leave room for 256 sites.
_FLOAT32_UNITS, _FLOAT64_UNITS = [2.0**-30], [2.0**40, 2.0**-16, 2.0**-72]
_MAX_TOTAL = 2.0**62


def checked_key(key: bytes) -> bytes:
    """Returns a site's public key. Raises `TypeError` or `ValueError` if it is none."""
    return X25519PublicKey.from_public_bytes(key).public_bytes_raw()


class Masker:
    """One site's side of one sum, with a key that serves no other sum."""

    def __init__(self, site: str) -> None:
        self._site, self._key = site, X25519PrivateKey.generate()
        self.public_key = self._key.public_key().public_bytes_raw()

    def begin(self, keys: Mapping[str, bytes]) -> dict[str, bytes]:
        """Starts an attempt among the sites with these public keys, and draws this site's own mask.

        Returns:
            That mask's seed, encrypted for each other site. Any of them can then reveal it.
        """
        attempt = b"".join(keys[site] for site in sorted(keys))
        others = {site: key for site, key in keys.items() if site != self._site}
        self._seed = secrets.token_bytes(_SECRET_BYTES)
        self._mask_seeds, self._ciphers, sealed = {}, {}, {}
        for site, key in others.items():
            shared = self._key.exchange(X25519PublicKey.from_public_bytes(key))
            derived = HKDF(hashes.SHA256(), 2 * _SECRET_BYTES, None, attempt).derive(shared)
            self._mask_seeds[site] = derived[:_SECRET_BYTES]
            self._ciphers[site] = AESGCM(derived[_SECRET_BYTES:])
            nonce = secrets.token_bytes(_NONCE_BYTES)
            sender = self._site.encode()
            sealed[site] = nonce + self._ciphers[site].encrypt(nonce, self._seed, sender)
        return sealed

    def mask(self, part: Part, arrays: Sequence[np.ndarray], sites: Collection[str]) -> np.ndarray:
        """Returns this site's masked term of one part, to which those `sites` contribute."""
        vector = _encode(arrays, len(sites))
        vector += _expand(self._seed, part, len(vector))
        for site in self._mask_seeds.keys() & set(sites):
            operation = np.add if self._site < site else np.subtract
            operation(vector, _expand(self._mask_seeds[site], part, len(vector)), out=vector)
        return vector

    def reveal(self, sealed: Mapping[str, bytes]) -> dict[str, bytes]:
        """Returns every site's seed, given what all the others have encrypted for this one."""
        seeds = {self._site: self._seed}
        for site, cipher in self._ciphers.items():
            nonce, content = sealed[site][:_NONCE_BYTES], sealed[site][_NONCE_BYTES:]
            seeds[site] = cipher.decrypt(nonce, content, site.encode())
        return seeds


def unmask(
    part: Part,
    masked: Mapping[str, np.ndarray],
    seeds: Mapping[str, bytes],
    like: Sequence[np.ndarray],
) -> list[np.ndarray]:
    """Returns the sum of the sites' arrays, which have the shapes and types of those in `like`.

    An array is all NaN if some site's was not finite, or was too large to be added.
    """
    total = np.zeros(vector_size(like), np.uint64)
    for site, vector in masked.items():
        total += vector
        total -= _expand(seeds[site], part, len(total))
    *pieces, faults = np.split(
        total.view(np.int64), np.cumsum([*map(_digit_count, like)], dtype=int)
    )
    arrays = []
    for array, piece, is_faulty in zip(like, pieces, faults, strict=True):
        if units := _units(array):
            piece = np.einsum("u,un->n", units, piece.reshape(len(units), array.size))
            piece = np.full(array.size, np.nan) if is_faulty else piece
        arrays.append(piece.astype(array.dtype).reshape(array.shape))
    return arrays


def vector_size(like: Sequence[np.ndarray]) -> int:
    return sum(map(_digit_count, like)) + len(like)


def _encode(arrays: Sequence[np.ndarray], sites: int) -> np.ndarray:
    """Returns the arrays' digits, and then a mark for each array that can't be written in them."""
    vector, start = np.zeros(vector_size(arrays), np.int64), 0
    for index, array in enumerate(arrays, -len(arrays)):
        place = vector[start : (start := start + _digit_count(array))]
        if not (units := _units(array)):
            place[:] = array.ravel()
        elif not np.abs(array).max(initial=0) < _MAX_TOTAL * units[0] / sites:
            vector[index] = 1
        else:
            rest = array.ravel()
            for unit, digit in zip(units, place.reshape(len(units), array.size), strict=True):
                digit[:] = np.rint(rest / np.float32(unit))  # dividing by a power of two is exact
                rest = rest - digit * unit if unit != units[-1] else rest
    return vector.view(np.uint64)


def _units(array: np.ndarray) -> list[float]:
    if array.dtype.kind != "f":
        return []
    return _FLOAT64_UNITS if array.dtype == np.float64 else _FLOAT32_UNITS


def _digit_count(array: np.ndarray) -> int:
    return max(len(_units(array)), 1) * array.size


def _expand(seed: bytes, part: Part, size: int) -> np.ndarray:
    start = hashlib.sha256(repr(part).encode()).digest()[:16]
    stream = Cipher(algorithms.AES(seed), modes.CTR(start)).encryptor()
    return np.frombuffer(stream.update(_zeros(8 * size)), "<u8")


@functools.lru_cache(1)
def _zeros(size: int) -> bytes:
    """New memory for each mask would cost more than the cipher does."""
    return bytes(size)
