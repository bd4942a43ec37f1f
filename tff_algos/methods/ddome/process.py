"""DDOME as a `LearningProcess`, and as the process of a sparse round."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.errors import InputError
from keras_models.core.network import ModelFn, Network
from keras_models.core.structures import Weights
from keras_models.experts import routing
from keras_models.experts.budgets import UNLIMITED
from keras_models.experts.router import Routing, build_router
from keras_models.experts.routing import CommonExpert, Mixture
from keras_models.predictors.base import Parameters
from keras_models.predictors.routed import RoutedExperts
from keras_models.tasks.losses import Loss
from keras_models.tasks.registry import for_task
from tff_algos.aggregators.top_k import SumFactory
from tff_algos.client.context import RoundConfig
from tff_algos.client.loop import Optimizer
from tff_algos.core import process
from tff_algos.core.examples import make_client
from tff_algos.core.types import Client, Metrics, ServerState
from tff_algos.methods.ddome import stacks
from tff_algos.methods.ddome.client import NOT_AN_ANCHOR, ClientWork
from tff_algos.methods.ddome.extensions import Extensions, check_sizes
from tff_algos.methods.ddome.options import DdomeOptions
from tff_algos.methods.ddome.round import build_round, expert_stacks
from tff_algos.methods.ddome.transport import FixedTransport, SparseTransport
from tff_algos.options.local import LocalOptions


class Standardization(NamedTuple):
    mean: list[float]
    scale: list[float]


class _Members:
    """Makes the cohort members of either process."""

    def __init__(self, predictor: RoutedExperts, common: CommonExpert | tuple[()]) -> None:
        self.common = tf.nest.map_structure(tf.constant, common)
        self.predictor, self.experts = predictor, predictor.experts
        self.embed = tf.function(predictor.embed, autograph=False).get_concrete_function(
            predictor.parameter_spec.fixed["common"], predictor.network.input_spec
        )

    def client(
        self, data: Any, *, id: int | str, anchor: int | None = None, budget: int = UNLIMITED
    ) -> Client:
        """A cohort member with its embeddings, made once. `anchor` ties it to an expert."""
        experts = self.experts
        if anchor is not None and not 0 <= anchor < experts:
            raise InputError(f"anchor must be an expert's index, 0 to {experts - 1}, not {anchor}.")
        client = make_client(data, id, self.predictor.network)
        if self.predictor.bank.is_mixed:
            client["budget"] = tf.constant(budget, tf.int64)
        tie = tf.constant(NOT_AN_ANCHOR if anchor is None else anchor, tf.int32)
        return {**client, "anchor": tie, "embedding": self.embed(self.common, client["x"])}


class SparseProcess(_Members):
    """The process of a sparse round, whose cost does not depend on the experts that nobody asked
    for. Since `next` returns only the rows that changed, it is no `LearningProcess`."""

    def __init__(
        self,
        start: Any,
        next_fn: Any,
        predictor: RoutedExperts,
        common: CommonExpert | tuple[()],
        model: Mixture,
    ) -> None:
        super().__init__(predictor, common)
        self.start, self.next, self.initial_model = start, next_fn, model
        self.network = predictor.network

    def run_round(self, state: ServerState, *clients: Any) -> tuple[ServerState, Metrics]:
        """Calls `next`, and writes the changed rows over the old ones. So `state` shares its
        experts with the new state, and must not be used again."""
        stored = state.model.experts, state.optimizer["experts"]
        stored = tf.nest.map_structure(stacks.shareable, stored)
        readable = tf.nest.map_structure(stacks.as_tensor, stored)
        output = self.next(_with_experts(state, *readable), *clients)
        state = _with_experts(output.state, *stored)
        for pair in zip(expert_stacks(self.predictor.bank, state), output.changed, strict=True):
            stacks.write_rows(*pair)
        return state, output.metrics


def _with_experts(state: ServerState, experts: Any, moments: Any) -> ServerState:
    return state._replace(
        model=state.model._replace(experts=experts),
        optimizer={**state.optimizer, "experts": moments},
    )


class DdomeProcess(_Members, process.Process):
    """Its model weights are `Mixture(gate, experts, trunk)`, with the experts stacked."""

    def __init__(
        self,
        start: Any,
        next_fn: Any,
        predictor: RoutedExperts,
        common: CommonExpert | tuple[()],
        model: Mixture,
    ) -> None:
        process.Process.__init__(self, start, next_fn, predictor.network, model)
        _Members.__init__(self, predictor, common)
        self._zero_shot = tf.function(predictor.zero_shot, autograph=False, reduce_retracing=True)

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
    given = common_expert, server_inputs, options, Extensions(), training
    built = build_process([model_fn], *given, sum_factory, server_optimizer)
    assert isinstance(built, DdomeProcess)
    return built


def build_process(
    model_fns: Sequence[ModelFn],
    common_expert: Any,
    server_inputs: Any,
    options: DdomeOptions,
    extensions: Extensions,
    training: RoundConfig,
    sum_factory: SumFactory | None = None,
    server_optimizer: Optimizer | None = None,
) -> DdomeProcess | SparseProcess:
    """The experts take `model_fns` in turn. `server_inputs` may be the embeddings'
    `(mean, scale)` instead, as a `Standardization`."""
    local, seed = training.local, training.seed
    resolved: Any = options.resolved(adapt=local.adapt)
    check_sizes(extensions, resolved.experts, resolved.top_k)
    how = Routing.of(vars(extensions) | vars(resolved))
    networks, weights = _initial_experts(model_fns, how.experts)
    first, *others = networks
    embedder = common_expert and routing.embedder(common_expert, first.classes)
    predictor = RoutedExperts(first, embedder, how, adapt=local.adapt, other_networks=others)
    gate = build_router(predictor.embedding_width, how, seed).initial_weights
    common = _common_expert(embedder, server_inputs) if embedder else ()
    bank, sparse = predictor.bank, extensions.sparse_flag
    transport = (
        SparseTransport(bank, how.top_k, extensions)
        if sparse
        else FixedTransport(bank, how.top_k, training.aggregation.hides_clients)
    )
    start, next_round = build_round(
        ClientWork(predictor, resolved, transport),
        extensions,
        server_optimizer or tff.learning.optimizers.build_sgdm(1.0),
        sum_factory,
        training,
    )
    kind = SparseProcess if sparse else DdomeProcess
    return kind(start, next_round, predictor, common, bank.mixture(gate, weights))


def _initial_experts(
    model_fns: Sequence[ModelFn], count: int
) -> tuple[list[Network], list[Weights]]:
    """Returns a network for each architecture, and each expert's weights. A model that several
    experts start from is read once."""
    models = [model_fns[key % len(model_fns)]() for key in range(count)]
    networks = {model: Network(model) for model in dict.fromkeys(models)}
    weights = {model: network.get_weights() for model, network in networks.items()}
    return [networks[one] for one in models[: len(model_fns)]], [weights[one] for one in models]


def _common_expert(embedder: Network, server_inputs: Any) -> CommonExpert:
    if isinstance(server_inputs, Standardization):
        return CommonExpert(embedder.get_weights(), *np.asarray(server_inputs, np.float32))
    return CommonExpert.fit(embedder, tf.cast(server_inputs, embedder.input_spec.dtype))
