"""A client's cache: the experts that it keeps between rounds, as it downloaded them.

The most recently used expert comes first. An expert's version counts the rounds that changed it.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_models.experts.bank import ExpertBank

Cache = dict[str, Any]  # `keys` [n], `versions` [n], and flat `weights`, padded to [n, largest]


class Download(NamedTuple):
    version: tf.Tensor
    weights: tf.Tensor  # flat, or empty if the client is to use its own copy


def empty_cache(bank: ExpertBank) -> Cache:
    none, width = np.zeros(0, np.int32), bank.sizes.max() // 4
    return {"keys": none, "versions": none, "weights": np.zeros((0, width), np.float32)}


def cache_spec(bank: ExpertBank) -> Cache:
    return {
        name: tf.TensorSpec([None, *array.shape[1:]], array.dtype)
        for name, array in empty_cache(bank).items()
    }


def versions_of(cache: Cache, keys: tf.Tensor) -> tf.Tensor:
    """Returns the version that the cache has of each of these experts, or -1."""
    matches = tf.equal(keys[:, None], cache["keys"])
    return tf.reduce_sum(tf.where(matches, cache["versions"] + 1, 0), axis=1) - 1


def use(
    cache: Cache, keys: tf.Tensor, downloads: list[Download], capacity: int
) -> tuple[list[tf.Tensor], Cache]:
    """Returns the weights for each key, downloaded or kept, and the cache after this use."""
    width = cache["weights"].shape[1]
    versions, vectors = zip(*downloads, strict=True)
    fresh = {
        "keys": tf.where([tf.size(vector) > 0 for vector in vectors], keys, -1),
        "versions": tf.stack(versions),
        "weights": tf.stack([tf.pad(vector, [[0, width - tf.size(vector)]]) for vector in vectors]),
    }
    # A download comes before the old copy that it replaces, so the first match is the newest.
    known = {name: tf.concat([fresh[name], cache[name]], axis=0) for name in fresh}

    def places(wanted: tf.Tensor) -> tf.Tensor:
        return tf.argmax(tf.cast(tf.equal(wanted[:, None], known["keys"]), tf.int32), axis=1)

    kept = places(tf.unique(tf.concat([keys, cache["keys"]], axis=0)).y[:capacity])
    weights = tf.unstack(tf.gather(known["weights"], places(keys)), len(downloads))
    return weights, {name: tf.gather(rows, kept) for name, rows in known.items()}
