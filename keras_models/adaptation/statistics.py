"""How clients differ from each other, estimated from sums over labelled clients.

In the model's last hidden layer, class c at client k is taken to lie around `mean_c + shift_kc`.
The rows spread around that point with one covariance, and the shifts have another. A client's
label mix is taken to come from a Dirichlet distribution around the population's.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

_MAX_WIDTH = 512  # a client uploads two square matrices of this size
_MAX_COMPONENTS = 96
_HALF_WEIGHT_ROWS = 5  # a client's class mean counts half if it comes from this many rows
_RIDGE = 0.1  # of the mean variance, so that directions in which rows hardly vary do not dominate
_TINY = 1e-9


class Sums(NamedTuple):
    """The float64 sums of one client or, added up, of many. `m` is a client's class mean, and
    `w` is its weight."""

    clients: tf.Tensor
    rows: tf.Tensor  # [classes]
    squared_rows: tf.Tensor  # [classes]: rows² over the client's size
    scatter: tf.Tensor  # [width, width]: of the rows around their m
    freedom: tf.Tensor  # the scatter's degrees of freedom
    weights: tf.Tensor  # [classes]: w
    squared_weights: tf.Tensor  # [classes]: w²
    weights_per_row: tf.Tensor  # w / rows, which measures the sampling error of the means
    means: tf.Tensor  # [classes, width]: w m
    mean_products: tf.Tensor  # [width, width]: w m mᵀ

    @classmethod
    def spec(cls, classes: int, width: int) -> "Sums":
        vector, square = (classes,), (width, width)
        shapes = ((), vector, vector, square, (), vector, vector, (), (classes, width), square)
        return cls._make(tf.TensorSpec(shape, tf.float64) for shape in shapes)

    def projected(self, basis: tf.Tensor) -> "Sums":
        """Returns the sums that `features @ basis` would have given."""
        return self._replace(
            scatter=tf.transpose(basis) @ self.scatter @ basis,
            means=self.means @ basis,
            mean_products=tf.transpose(basis) @ self.mean_products @ basis,
        )


class ClientVariation(NamedTuple):
    """Describes the clients in coordinates in which a client's class has unit covariance."""

    projection: tf.Tensor  # [width, components]
    center: tf.Tensor  # [components]
    class_means: tf.Tensor  # [classes, components]
    shift_variance: tf.Tensor  # [components]: of a client's class mean around `class_means`
    concentration: tf.Tensor  # the number of rows that the population's label mix counts as

    @classmethod
    def unknown(cls, classes: int, feature_width: int) -> "ClientVariation":
        """Returns placeholders for a run without statistics, with a weak label prior."""
        width = min(feature_width, _MAX_WIDTH)
        size = min(width, _MAX_COMPONENTS)
        shapes = [width, size], size, [classes, size], size
        zeros = (np.zeros(shape, np.float32) for shape in shapes)
        return cls._make([*zeros, np.float32(max(classes, 10))])

    def coordinates(self, compressed: tf.Tensor) -> tf.Tensor:
        return compressed @ self.projection - self.center


def compress(features: tf.Tensor) -> tf.Tensor:
    """Takes signed square roots, which makes the features more nearly Gaussian, and folds a very
    wide layer onto fewer columns with random signs (a count sketch)."""
    roots, width = tf.sign(features) * tf.sqrt(tf.abs(features)), features.shape[1]
    if width <= _MAX_WIDTH:
        return roots
    # Stored adaptations depend on these signs, and RandomState's stream never changes.
    signs = np.random.RandomState(0).choice(np.array([-1, 1], np.float32), width)
    folds = -(-width // _MAX_WIDTH)
    padded = tf.pad(roots * signs, [[0, 0], [0, folds * _MAX_WIDTH - width]])
    return tf.reduce_sum(tf.reshape(padded, [-1, folds, _MAX_WIDTH]), axis=1)


def client_sums(
    features: tf.Tensor, labels: tf.Tensor, classes: int, has_mean: tf.Tensor | None = None
) -> Sums:
    """Computes the sums of one client's features, [rows, width]. A class that is False in
    `has_mean` is only counted."""
    features = tf.cast(features, tf.float64)
    rows = tf.math.unsorted_segment_sum(tf.ones_like(labels, tf.float64), labels, classes)
    means = tf.math.unsorted_segment_mean(features, labels, classes)
    used = rows if has_mean is None else rows * tf.cast(has_mean, tf.float64)
    residuals = (features - tf.gather(means, labels)) * tf.gather(tf.sign(used), labels)[:, None]
    weights = used / (used + _HALF_WEIGHT_ROWS)
    return Sums(
        clients=tf.ones([], tf.float64),
        rows=rows,
        squared_rows=tf.math.divide_no_nan(rows**2, tf.reduce_sum(rows)),
        scatter=tf.matmul(residuals, residuals, transpose_a=True),
        freedom=tf.reduce_sum(tf.nn.relu(used - 1)),
        weights=weights,
        squared_weights=weights**2,
        weights_per_row=tf.reduce_sum(tf.math.divide_no_nan(weights, rows)),
        means=weights[:, None] * means,
        mean_products=tf.matmul(weights[:, None] * means, means, transpose_a=True),
    )


def principal_components(sums: Sums) -> tf.Tensor:
    """Returns the directions in which the features vary most, [width, components]."""
    weight, center = _weight(sums), _center(sums)
    total = _within(sums) + sums.mean_products / weight - center[:, None] * center
    return tf.linalg.eigh(total)[1][:, -_MAX_COMPONENTS:]


def estimate_variation(sums: Sums, basis: tf.Tensor) -> ClientVariation:
    """Fits the model by the method of moments, from sums that are projected on `basis`."""
    within, center, weights = _within(sums), _center(sums), sums.weights + _TINY
    means = (sums.means + _TINY * center) / weights[:, None]  # a class without rows is central
    freedom = tf.reduce_sum(sums.weights - sums.squared_weights / weights)
    spread = sums.mean_products - tf.matmul(sums.means, means, transpose_a=True)
    sampling_error = within * sums.weights_per_row / tf.reduce_sum(weights)
    between = spread / tf.maximum(freedom, 0.1) - sampling_error

    identity = tf.eye(within.shape[0], dtype=tf.float64)
    # The second term is for classes that do not vary at all within a client.
    ridge = _RIDGE * tf.linalg.trace(within) + 1e-4 * tf.linalg.trace(spread) / sums.clients
    lower = tf.linalg.cholesky(within + (tf.abs(ridge) / within.shape[0] + 1e-6) * identity)
    whiten = tf.transpose(tf.linalg.triangular_solve(lower, identity))
    variance, rotation = tf.linalg.eigh(tf.transpose(whiten) @ between @ whiten)
    change = whiten @ rotation
    variation = ClientVariation(
        projection=basis @ change,
        center=tf.linalg.matvec(change, center, transpose_a=True),
        class_means=(means - center) @ change,
        shift_variance=tf.nn.relu(variance),
        concentration=_concentration(sums),
    )
    return tf.nest.map_structure(lambda tensor: tf.cast(tensor, tf.float32), variation)


def _within(sums: Sums) -> tf.Tensor:
    return sums.scatter / tf.maximum(sums.freedom, 1)


def _center(sums: Sums) -> tf.Tensor:
    return tf.reduce_sum(sums.means, axis=0) / _weight(sums)


def _weight(sums: Sums) -> tf.Tensor:
    return tf.maximum(tf.reduce_sum(sums.weights), _TINY)  # sites may withhold every class mean


def _concentration(sums: Sums) -> tf.Tensor:
    """Fits a Dirichlet-multinomial to the excess of Pearson's χ² of the clients' label counts."""
    total, present = tf.reduce_sum(sums.rows), tf.reduce_sum(tf.sign(sums.rows))
    chi_squared = total * (tf.reduce_sum(tf.math.divide_no_nan(sums.squared_rows, sums.rows)) - 1)
    excess = chi_squared / tf.maximum(present - 1, 1) - (sums.clients - 1)
    correlation = tf.clip_by_value(excess / tf.maximum(total - sums.clients, 1), 1e-4, 0.5)
    return 1 / correlation - 1
