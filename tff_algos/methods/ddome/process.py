"""DDOME as a `LearningProcess`."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.errors import InputError
from keras_models.core.network import ModelFn, Network
from keras_models.experts import routing
from keras_models.experts.routing import CommonExpert, Mixture
from keras_models.predictors.base import Parameters
from keras_models.predictors.routed import RoutedExperts, Routing
from keras_models.tasks.losses import Loss
from keras_models.tasks.registry import for_task
from tff_algos.aggregators.top_k import SumFactory
from tff_algos.client.context import RoundConfig
from tff_algos.client.loop import Optimizer
from tff_algos.core import process
from tff_algos.core.types import Client
from tff_algos.methods.ddome.client import NOT_AN_ANCHOR, ClientWork
from tff_algos.methods.ddome.options import DdomeOptions
from tff_algos.methods.ddome.round import build_round
from tff_algos.options.local import LocalOptions


class Standardization(NamedTuple):
    mean: list[float]
    scale: list[float]


class DdomeProcess(process.Process):
    """Its model weights are `Mixture(gate, experts, trunk)`, with the experts stacked."""

    def __init__(
        self,
        start: Any,
        next_fn: Any,
        predictor: RoutedExperts,
        common: CommonExpert | tuple[()],
        model: Mixture,
    ) -> None:
        super().__init__(start, next_fn, predictor.network, model)
        self.common = tf.nest.map_structure(tf.constant, common)
        self.predictor, self.experts = predictor, predictor.experts
        self._zero_shot = tf.function(predictor.zero_shot, autograph=False, reduce_retracing=True)
        self.embed = tf.function(predictor.embed, autograph=False).get_concrete_function(
            predictor.parameter_spec.fixed["common"], self.network.input_spec
        )

    def client(self, data: Any, *, id: int | str, anchor: int | None = None) -> Client:
        """A cohort member with its embeddings, made once. `anchor` ties it to an expert."""
        experts = self.experts
        if anchor is not None and not 0 <= anchor < experts:
            raise InputError(f"anchor must be an expert's index, 0 to {experts - 1}, not {anchor}.")
        client = super().client(data, id=id)
        tie = tf.constant(NOT_AN_ANCHOR if anchor is None else anchor, tf.int32)
        return {**client, "anchor": tie, "embedding": self.embed(self.common, client["x"])}

    def zero_shot(self, state: Any, x: Any, *, label_mix: Any = None) -> dict[str, np.ndarray]:
        """`probabilities` and `expert` for each row of one new, unlabelled client.

        With `adapt`, `label_mix` is that of the training population; by default uniform.
        """
        classes = self.network.classes
        mix = np.float32(np.full(classes, 1 / classes) if label_mix is None else label_mix)
        parameters = Parameters(state.model, {"common": self.common, "label_mix": mix})
        prediction = self._zero_shot(parameters, tf.cast(x, self.network.input_spec.dtype))
        return {name: tensor.numpy() for name, tensor in prediction.items()}


def build_ddome(
    model_fn: ModelFn,
    common_expert: Any,
    server_inputs: Any,
    *,
    options: DdomeOptions | None = None,
    local: LocalOptions | None = None,
    seed: int = 0,
    sum_factory: SumFactory | None = None,
    server_optimizer: Optimizer | None = None,
    strategy: tf.distribute.Strategy | None = None,
    task: str | None = None,
    loss: Loss | None = None,
) -> DdomeProcess:
    """DDOME, with experts that each start as `model_fn()` returns them.

    `next: (S@SERVER, {<anchor, embedding[?, w], id, x[?, ...], y[?]>}@CLIENTS ->
    <state=S@SERVER, metrics@SERVER>)`

    Args:
        model_fn: Returns an expert. Experts train best from the common expert's weights.
        common_expert: Any trained Keras model. The gate reads its output or, of a classifier,
            the input of its head.
        server_inputs: Unlabelled rows, [n, ...], on which those embeddings are standardised.
        sum_factory: Sums gate and expert updates. Clients then upload M experts, not K.
    """
    training = RoundConfig(local or LocalOptions(), seed, strategy)
    options, model_fn = options or DdomeOptions(), for_task(model_fn, task, loss)
    return build_process(
        model_fn, common_expert, server_inputs, options, training, sum_factory, server_optimizer
    )


def build_process(
    model_fn: ModelFn,
    common_expert: Any,
    server_inputs: Any,
    options: DdomeOptions,
    training: RoundConfig,
    sum_factory: SumFactory | None = None,
    server_optimizer: Optimizer | None = None,
) -> DdomeProcess:
    """`server_inputs` may be the embeddings' `(mean, scale)` instead, as a `Standardization`."""
    local, seed = training.local, training.seed
    resolved: Any = options.resolved(adapt=local.adapt)
    experts = [Network(model_fn()) for _ in range(resolved.experts)]
    embedder = common_expert and routing.embedder(common_expert, experts[0].classes)
    predictor = RoutedExperts(experts[0], embedder, Routing.of(vars(resolved)), adapt=local.adapt)
    gate = embedder and routing.Gate(embedder.width, resolved.gate_width, resolved.experts, seed)
    weights = [expert.get_weights() for expert in experts]
    model = Mixture.of(gate.initial_weights if gate else (), weights, predictor.own_tensors)
    common = _common_expert(embedder, server_inputs) if embedder else ()
    start, next_round = build_round(
        ClientWork(predictor, resolved),
        server_optimizer or tff.learning.optimizers.build_sgdm(1.0),
        sum_factory,
        training,
    )
    return DdomeProcess(start, next_round, predictor, common, model)


def _common_expert(embedder: Network, server_inputs: Any) -> CommonExpert:
    if isinstance(server_inputs, Standardization):
        return CommonExpert(embedder.get_weights(), *np.asarray(server_inputs, np.float32))
    return CommonExpert.fit(embedder, tf.cast(server_inputs, embedder.input_spec.dtype))
