"""DDOME's round: broadcast the gate, select experts, train, aggregate, update."""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models import routing
from keras_models.inference import Parameters, RoutedExperts
from keras_models.network import ModelFn, Network, Tensors, Weights, size_in_bytes
from keras_models.options import InputError
from keras_models.routing import CommonExpert, Mixture
from tff_algos import rounds
from tff_algos.aggregators.top_k import ExpertUpdates, SumFactory, TopKMeanFactory
from tff_algos.local_training import Optimizer
from tff_algos.methods.ddome.client import NOT_AN_ANCHOR, ClientWork
from tff_algos.methods.ddome.options import DdomeOptions
from tff_algos.options import LocalOptions
from tff_algos.rounds import Client, Report, ServerState, Update
from tff_algos.visits import Training


class DdomeProcess(rounds.Process):
    """Its model weights are `Mixture(gate, experts)`, with the experts stacked."""

    def __init__(
        self,
        start: Any,
        next_fn: Any,
        predictor: RoutedExperts,
        common: CommonExpert,
        model: Mixture,
    ) -> None:
        super().__init__(start, next_fn, predictor.network, model)
        self.common = tf.nest.map_structure(tf.constant, common)
        self._predictor = predictor
        self._zero_shot = tf.function(predictor.zero_shot, autograph=False, reduce_retracing=True)
        self._embed = tf.function(
            lambda common, x: common.embed(predictor.common, x), autograph=False
        ).get_concrete_function(CommonExpert.spec(predictor.common), self.network.input_spec)

    def client(self, data: Any, *, id: int, anchor: int | None = None) -> Client:
        """A cohort member with its embeddings, made once. `anchor` ties it to an expert."""
        experts = self._predictor.experts
        if anchor is not None and not 0 <= anchor < experts:
            raise InputError(f"anchor must be an expert's index, 0 to {experts - 1}, not {anchor}.")
        client = super().client(data, id=id)
        tie = np.int32(NOT_AN_ANCHOR if anchor is None else anchor)
        return {**client, "anchor": tie, "embedding": self._embed(self.common, client["x"])}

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
) -> DdomeProcess:
    """DDOME, with experts that each start as `model_fn()` returns them.

    `next: (S@SERVER, {<anchor, embedding[?, w], id, x[?, ...], y[?]>}@CLIENTS ->
    <state=S@SERVER, metrics@SERVER>)`

    Args:
        model_fn: Returns an expert. Experts train best from the common expert's weights.
        common_expert: A pretrained Keras classifier. The gate reads the input of its head.
        server_inputs: Unlabelled rows, [n, ...], on which those embeddings are standardised.
        sum_factory: Sums gate and expert updates. Clients then upload M experts, not K.
    """
    local = local or LocalOptions()
    settled: Any = (options or DdomeOptions()).settled(adapt=local.adapt)
    experts = [Network(model_fn()) for _ in range(settled.experts)]
    predictor = RoutedExperts(
        experts[0],
        Network(common_expert),
        experts=settled.experts,
        top_k=settled.top_k,
        mix=settled.mix,
        adapt=local.adapt,
    )
    weights = [expert.get_weights() for expert in experts]
    model = Mixture(
        routing.Gate(predictor.common.width, settled.experts, seed).initial_weights,
        routing.stack([one._replace(frozen=()) for one in weights])._replace(
            frozen=weights[0].frozen
        ),
    )
    common = CommonExpert.fit(
        predictor.common, tf.cast(server_inputs, predictor.common.input_spec.dtype)
    )
    work = ClientWork(predictor, settled.gate_learning_rate)
    optimizer = server_optimizer or tff.learning.optimizers.build_sgdm(1.0)
    return DdomeProcess(
        *_build_round(work, optimizer, sum_factory, Training(local, seed, strategy)),
        predictor,
        common,
        model,
    )


def _build_round(
    work: ClientWork, optimizer: Optimizer, sum_factory: SumFactory | None, training: Training
) -> tuple[tff.Computation, tff.Computation]:
    predictor = work.model
    m, k = predictor.experts, predictor.top_k
    gate_spec, expert_spec = predictor.gate.weight_spec, predictor.network.weight_spec
    gate_bytes, expert_bytes = size_in_bytes(gate_spec), rounds.travelling_bytes(expert_spec)
    client_spec = {
        **rounds.client_spec(predictor.network),
        "anchor": tf.TensorSpec([], tf.int32),
        "embedding": tf.TensorSpec([None, predictor.common.width]),
    }

    @tff.tensorflow.computation(gate_spec, client_spec)
    def choose(gate: Tensors, client: Client) -> tf.Tensor:
        return tf.ensure_shape(work.choose(gate, client), [k])

    @tff.tensorflow.computation
    def pick(experts: Weights, key: tf.Tensor) -> Update:
        return routing.take(Update(experts.trainable, experts.statistics), key)

    @tff.tensorflow.computation
    def train(shared: Any, keys: tf.Tensor, selected: tf.data.Dataset, client: Client) -> Any:
        gate, frozen, round_number = shared
        held = selected.batch(k, drop_remainder=True).get_single_element()
        visit = training.visit(client, round_number, predictor.network.classes)
        result = work.train(gate, keys, Weights(held.trainable, held.statistics, frozen), visit)
        used = tf.math.count_nonzero(result.experts.keys >= 0)  # padding is not counted
        sent = m if sum_factory else used
        down, up = gate_bytes + used * expert_bytes, gate_bytes + sent * expert_bytes
        report = Report.of(client, result, down, up)
        return result.gate, result.experts, tf.cast(report.examples, tf.float32), report

    as_type, weight_type = tff.types.tensorflow_to_type, tff.TensorType(np.float32)
    updates_spec = ExpertUpdates(
        tf.TensorSpec([k], tf.int32), Update(*routing.stacked_spec(expert_spec, k)[:2])
    )
    gate_factory = tff.aggregators.MeanFactory(sum_factory, no_nan_division=True)
    gate_mean = gate_factory.create(as_type(Update(gate_spec, ())), weight_type)
    expert_mean = TopKMeanFactory(m, sum_factory).create(as_type(updates_spec), weight_type)

    def initial_moments() -> Mixture:
        # Each expert has optimizer state of its own, which rests while nobody holds it.
        for_expert = optimizer.initialize(expert_spec.trainable)
        return Mixture(optimizer.initialize(gate_spec), routing.stack([for_expert] * m))

    aggregators = {"gate": gate_mean, "experts": expert_mean}
    start = rounds.build_start(predictor.parameter_spec.model, initial_moments, aggregators)

    @tff.tensorflow.computation
    def finalize(state: ServerState, gate: Update, held: ExpertUpdates, aggregator: Any) -> Any:
        model, moments = state.model, state.optimizer
        gate_moments, new = rounds.apply_update(
            optimizer, moments.gate, Update(model.gate, ()), gate
        )
        gate_moments, gate_weights = rounds.when(
            tf.size(held.keys) > 0, (gate_moments, new.trainable), (moments.gate, model.gate)
        )
        expert_moments, experts = _update_held(optimizer, moments.experts, model.experts, held)
        model, moments = Mixture(gate_weights, experts), Mixture(gate_moments, expert_moments)
        return ServerState(state.round + 1, model, moments, aggregator)

    @tff.federated_computation(start.type_signature.result, rounds.at_clients(client_spec))
    def next_round(state: Any, cohort: Any) -> Any:
        model = state.model
        shared = tff.federated_broadcast(
            tff.federated_zip((model.gate, model.experts.frozen, state.round))
        )
        keys = tff.federated_map(choose, (shared[0], cohort))
        last_key = tff.federated_value(np.int32(m - 1), tff.SERVER)
        held = tff.federated_select(keys, last_key, model.experts, pick)
        gate, experts, examples, report = tff.federated_map(train, (shared, keys, held, cohort))

        gate = gate_mean.next(state.aggregator["gate"], gate, examples)
        experts = expert_mean.next(state.aggregator["experts"], experts, examples)
        aggregator = tff.federated_zip({"gate": gate.state, "experts": experts.state})
        state = tff.federated_map(finalize, (state, gate.result, experts.result, aggregator))
        metrics = tff.federated_map(rounds.round_metrics, tff.federated_sum(report))
        return tff.learning.templates.LearningProcessOutput(state, metrics)

    return start, next_round


def _update_held(
    optimizer: Optimizer, moments: Any, experts: Weights, held: ExpertUpdates
) -> tuple[Any, Weights]:
    """A server step for each expert that somebody held. The others keep every bit."""
    everyone = (moments, Update(*experts[:2]))
    stepped = tf.map_fn(
        lambda one: rounds.apply_update(optimizer, *one),
        (*routing.take(everyone, held.keys), held.values),
        fn_output_signature=tf.nest.map_structure(
            lambda rows: tf.TensorSpec(rows.shape[1:], rows.dtype), everyone
        ),
    )
    moments, new = tf.nest.map_structure(
        lambda rows, own: tf.tensor_scatter_nd_update(rows, held.keys[:, None], own),
        everyone,
        stepped,
    )
    return moments, Weights(new.trainable, new.statistics, experts.frozen)
