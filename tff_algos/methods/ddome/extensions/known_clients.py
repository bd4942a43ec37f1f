"""Records which clients a gate has seen, so that unfamiliar ones can be recognised later."""

import logging
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.experts.known_clients import MAX_WIDTH, ClientMean, KnownClients
from keras_models.predictor_registry import build_predictor
from keras_models.predictors.base import Parameters
from tff_algos.methods.ddome.queries import Survey, handles
from tff_algos.rounds.query import build_query
from tff_algos.rounds.uploads import PerClient, Sum
from tff_algos.runtime import registered
from tff_algos.templates.setting import StoredRun

_NAME = "known_clients"
_log = logging.getLogger("fedweave")


def load(run: StoredRun) -> KnownClients | None:
    """Returns the record of a run, or None if it is unfinished or hides its clients."""
    return run.load_arrays(_NAME, KnownClients._make(KnownClients._fields))


def record(survey: Survey, run: StoredRun, earlier: StoredRun | None) -> dict[str, KnownClients]:
    """Asks the clients of a finished run for their mean embeddings, and returns what to store."""
    before = None
    # A run that adds experts may have none of the earlier kinds of client in its data.
    if run.options["new_experts"] and not (before := load(earlier or run)):
        _log.warning(
            "The run in --init is gone, so clients that only it had will count as unfamiliar. Put "
            "it back at %s, and train with --resume.",
            run.options["init"],
        )
    clients, scatter = describe_clients(survey, run.predictor, run.load_parameters())
    return {_NAME: KnownClients.fit([*clients.values()], scatter, run.predictor["experts"], before)}


def describe_clients(
    survey: Survey, spec: dict[str, Any], parameters: Parameters
) -> tuple[dict[int, ClientMean], np.ndarray]:
    """Returns the mean of each client that has rows and answers, and the sum of their scatters.

    `spec` and `parameters` are those of a routed predictor. The server sees every mean.
    """
    sent = parameters.model.gate, parameters.fixed["common"]
    results = build_description(spec)(sent, handles(survey.clients))
    answers, scatter = zip(survey.clients, results["mean"], strict=True), results["scatter"]
    clients = {number: mean for number, mean in answers if mean and mean.rows}
    survey.count(len(clients), sent, (next(iter(clients.values())), scatter))
    return clients, scatter


@registered
def build_description(spec: dict[str, Any]) -> tff.Computation:
    """`(<gate, common>@SERVER, {<x, y>}@CLIENTS -> <mean={ClientMean}@CLIENTS, scatter@SERVER>)`"""
    predictor: Any = build_predictor(spec).unadapted
    (model, fixed), router = predictor.stored_spec, predictor.router

    @tff.tensorflow.computation((model.gate, fixed["common"]), predictor.network.rows_spec)
    @tf.function(autograph=False)
    def describe(sent: Any, rows: Any) -> dict[str, Any]:
        gate, common = sent
        embeddings = predictor.embed(common, rows[0])
        experts, _ = router.select(router.logits(gate, embeddings))
        x, count = embeddings[:, :MAX_WIDTH], tf.shape(embeddings)[0]
        mean = tf.reduce_sum(x, axis=0) / tf.cast(tf.maximum(count, 1), tf.float32)
        scatter = tf.matmul(x - mean, x - mean, transpose_a=True)
        return {"mean": ClientMean(experts[0], count, mean), "scatter": scatter}

    return build_query(describe, {"mean": PerClient(), "scatter": Sum()})
