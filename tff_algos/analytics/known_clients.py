"""Asks clients where their embeddings lie, which is all that `KnownClients` needs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.experts.known_clients import MAX_WIDTH, ClientMean
from keras_models.predictors.base import Parameters
from keras_models.predictors.registry import build_predictor
from tff_algos.core.types import at_clients, at_server
from tff_algos.runtime import ClientHandle, rebuildable


@rebuildable
def build_description(spec: dict[str, Any]) -> tff.Computation:
    """`(<gate, common>@SERVER, {<x, y>}@CLIENTS -> <{ClientMean}@CLIENTS, scatter@SERVER>)`, for
    the routed predictor of that `spec`."""
    predictor = build_predictor({**spec, "adaptation": False})
    (model, fixed), router = predictor.parameter_spec, predictor.router
    specs = (model.gate, fixed["common"]), predictor.network.rows_spec

    @tff.tensorflow.computation(*specs)
    @tf.function(autograph=False)
    def describe(given: Any, rows: Any) -> tuple[ClientMean, tf.Tensor]:
        embeddings = predictor.embed(given[1], rows[0])
        experts, _ = router.select(router.logits(given[0], embeddings))
        own, count = embeddings[:, :MAX_WIDTH], tf.shape(embeddings)[0]
        mean = tf.reduce_sum(own, axis=0) / tf.cast(tf.maximum(count, 1), tf.float32)
        scatter = tf.matmul(own - mean, own - mean, transpose_a=True)
        return ClientMean(experts[0], count, mean), scatter

    @tff.federated_computation(at_server(specs[0]), at_clients(specs[1]))
    def query(given: tff.Value, rows: tff.Value) -> Any:
        means, scatter = tff.federated_map(describe, (tff.federated_broadcast(given), rows))
        return means, tff.federated_sum(scatter)

    return query


def describe_clients(
    spec: dict[str, Any], parameters: Parameters, clients: Sequence[int]
) -> tuple[dict[int, ClientMean], np.ndarray]:
    """Returns the mean of each client that has rows and answers, and the sum of their scatters.
    The server sees every mean."""
    given = parameters.model.gate, parameters.fixed["common"]
    means, scatter = build_description(spec)(given, [ClientHandle(n, "rows") for n in clients])
    return {n: one for n, one in zip(clients, means, strict=True) if one and one.rows}, scatter
