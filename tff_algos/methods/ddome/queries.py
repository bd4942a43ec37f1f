"""What DDOME asks its clients before the first round."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.architectures.spec import ModelSpec
from keras_models.core.network import Network
from keras_models.core.structures import Weights
from keras_models.experts import routing
from keras_models.experts.routing import CommonExpert
from keras_models.predictors.registry import build_predictor
from tff_algos.analytics.queries import build_query
from tff_algos.core.types import at_clients, at_server
from tff_algos.runtime import ClientHandle, rebuildable

Rows = tuple[tf.Tensor, tf.Tensor]
RowsSpec = tuple[tf.TensorSpec, tf.TensorSpec]


class ClientSummary(NamedTuple):
    embedding: np.ndarray  # the mean of its rows'
    label_counts: np.ndarray  # without classes, all rows count as one label


class Moments(NamedTuple):
    """Sums over rows, of the common expert's features before they are standardised."""

    rows: int
    sums: np.ndarray
    products: np.ndarray  # [width, width], or only its diagonal


@rebuildable
def build_embedder(spec: dict[str, Any], classes: int) -> Network:
    """Returns the common expert's network with random weights, as a real site can build it too."""
    return routing.embedder(ModelSpec.from_json(spec).build(), classes)


@rebuildable
def build_moments(embedder: Network, rows_spec: RowsSpec, diagonal: bool) -> tff.Computation:
    """`(Weights@SERVER, {<x, y>}@CLIENTS -> Moments@SERVER)`"""
    features = functools.partial(embedder.infer, part="features")
    return _build_sums(features, embedder.weight_spec, rows_spec, diagonal)


def _build_sums(
    features: Callable[..., tf.Tensor], weight_spec: Any, rows_spec: RowsSpec, diagonal: bool
) -> tff.Computation:
    @tff.tensorflow.computation(weight_spec, rows_spec)
    def add_up(weights: Weights, rows: Rows) -> Moments:
        own = tf.cast(features(weights, rows[0]), tf.float64)
        products = tf.reduce_sum(own**2, 0) if diagonal else tf.matmul(own, own, transpose_a=True)
        return Moments(tf.shape(own)[0], tf.reduce_sum(own, 0), products)

    @tff.federated_computation(at_server(weight_spec), at_clients(rows_spec))
    def moments(weights: tff.Value, rows: tff.Value) -> tff.Value:
        sums = tff.federated_map(add_up, (tff.federated_broadcast(weights), rows))
        return tff.federated_sum(sums)

    return moments


@rebuildable
def build_joint_moments(routed: dict[str, Any], other: dict[str, Any]) -> tff.Computation:
    """Does what `build_moments` does for two models' features side by side: those of the common
    expert in the spec `routed`, and those of the model with the spec `other`."""
    predictor, spec = build_predictor(routed), ModelSpec.from_json(other)
    embedders = predictor.common, routing.embedder(spec.build(), spec.classes)

    def features(weights: tuple[Weights, ...], x: tf.Tensor) -> tf.Tensor:
        each = zip(embedders, weights, strict=True)
        return tf.concat([network.infer(own, x, "features") for network, own in each], axis=1)

    specs = tuple(network.weight_spec for network in embedders)
    return _build_sums(features, specs, predictor.network.rows_spec, False)


def joint_moments(
    routed: dict[str, Any], other: dict[str, Any], weights: Any, clients: Sequence[int]
) -> Moments:
    return build_joint_moments(routed, other)(weights, _handles(clients))


@rebuildable
def build_summary(embedder: Network, rows_spec: RowsSpec, classes: int) -> tff.Computation:
    """`(CommonExpert@SERVER, {<x, y>}@CLIENTS -> {ClientSummary}@CLIENTS)`"""

    @tff.tensorflow.computation(CommonExpert.spec(embedder), rows_spec)
    def summarize(common: CommonExpert, rows: Rows) -> ClientSummary:
        x, y = rows
        labels = tf.one_hot(y, classes) if y.shape.rank == 1 else tf.ones([tf.shape(y)[0], 1])
        return ClientSummary(tf.reduce_mean(common.embed(embedder, x), 0), tf.reduce_sum(labels, 0))

    return build_query(summarize)


def standardize(embedder: Network, rows_spec: RowsSpec, clients: Sequence[int]) -> CommonExpert:
    """Does what `CommonExpert.fit` does, from federated sums."""
    weights = embedder.get_weights()
    rows, sums, squares = build_moments(embedder, rows_spec, True)(weights, _handles(clients))
    mean, mean_square = np.asarray(sums / rows), np.asarray(squares / rows)
    variance = np.maximum(mean_square - mean**2, 0)
    return CommonExpert.of(weights, mean.astype(np.float32), variance.astype(np.float32), int(rows))


def moments_by_kind(
    embedder: Network, rows_spec: RowsSpec, kinds: Sequence[Sequence[int]]
) -> list[Moments]:
    moments, weights = build_moments(embedder, rows_spec, False), embedder.get_weights()
    return [moments(weights, _handles(clients)) for clients in kinds]


def summarize_clients(
    embedder: Network, common: CommonExpert, network: Network, clients: Sequence[int]
) -> dict[int, ClientSummary]:
    """Returns the summary of each client that answers. The server sees every one."""
    summarize = build_summary(embedder, network.rows_spec, network.classes)
    found = zip(clients, summarize(common, _handles(clients)), strict=True)
    return {number: summary for number, summary in found if summary is not None}


def _handles(clients: Sequence[int]) -> list[ClientHandle]:
    return [ClientHandle(number, "rows") for number in clients]
