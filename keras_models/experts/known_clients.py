"""Detects clients that are unlike all those that the gate has seen.

It compares a client's mean embedding with that of each expert's clients, by the Mahalanobis
distance (after Lee et al. 2018). Distances are scaled by how rows vary within a client, so a
different label mix moves a client only a little.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

MAX_WIDTH = 256  # only so many of an embedding's values are compared, which bounds the matrices
_RIDGE = 0.01
_MARGIN = 1.5  # the limit is this many times the furthest known client's squared distance
_MIN_LIMIT = 4.0
_NOISE = 3.0  # times the squared distance that sampling alone gives a client's mean


class ClientMean(NamedTuple):
    expert: Any  # the first that the gate gives the client
    rows: Any
    mean: Any  # of its embeddings


class KnownClients(NamedTuple):
    rows: np.ndarray  # [M]: of the clients that went to each expert
    centres: np.ndarray  # [M, width]: their mean embedding
    whitening: np.ndarray  # [width, width]: gives one client's rows unit covariance
    limit: np.ndarray  # the squared distance beyond which a client is unfamiliar

    @classmethod
    def fit(
        cls,
        clients: Sequence[ClientMean],
        scatter: np.ndarray,
        experts: int,
        earlier: "KnownClients | None" = None,
    ) -> "KnownClients":
        """Fits the centres and the limit to the clients' means.

        `scatter` sums the outer products of the rows around their client's mean. An expert that
        has no clients now keeps its centre from `earlier`.
        """
        keys, counts, means = map(np.array, zip(*clients, strict=True))
        rows, sums = np.bincount(keys, counts, experts), np.zeros((experts, means.shape[1]))
        np.add.at(sums, keys, counts[:, None] * means)
        centres = sums / np.maximum(rows, 1)[:, None]
        covariance = scatter / counts.sum() + _RIDGE * np.eye(len(scatter))
        limit = _MIN_LIMIT
        if earlier and len(absent := np.flatnonzero(rows[: len(earlier.rows)] == 0)):
            rows[absent], centres[absent] = earlier.rows[absent], earlier.centres[absent]
            before = np.linalg.inv(np.float64(earlier.whitening) @ earlier.whitening.T)
            covariance += rows[absent].sum() / rows.sum() * (before - covariance)
            limit = float(earlier.limit)
        whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
        known = cls._make(np.asarray(a, np.float32) for a in (rows, centres, whitening, limit))
        furthest = np.max(known.distances(np.float32(means), np.float32(counts)))
        return known._replace(limit=np.asarray(max(_MARGIN * furthest, limit), np.float32))

    def distances(self, means: Any, rows: Any) -> tf.Tensor:
        """Returns each client's squared distance from the nearest centre, less the sampling noise
        of a mean over its `rows`. `means` is [clients, width]."""
        points, centres = tf.matmul(means, self.whitening), tf.matmul(self.centres, self.whitening)
        squares = tf.reduce_sum(centres**2, 1) - 2 * tf.matmul(points, centres, transpose_b=True)
        nearest = tf.reduce_min(tf.where(self.rows > 0, squares, np.inf), axis=1)
        return nearest + tf.reduce_sum(points**2, 1) - _NOISE * self.whitening.shape[0] / rows

    def is_unfamiliar(self, embeddings: tf.Tensor) -> tf.Tensor:
        """Says whether the client with these rows is unlike all the known ones."""
        mean = tf.reduce_mean(embeddings[:, :MAX_WIDTH], axis=0, keepdims=True)
        return self.distances(mean, tf.cast(tf.shape(embeddings)[0], tf.float32))[0] > self.limit
