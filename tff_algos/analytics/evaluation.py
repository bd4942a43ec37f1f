"""Evaluates any predictor over clients, whose work is in `keras_models.predictors.scoring`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Update, Weights, specs_of, stack, stacked_specs, unflatten
from keras_models.core.tensorflow_compat import vectorized_map
from keras_models.experts.bank import ExpertBank
from keras_models.predictors import scoring, site_scores
from keras_models.predictors.base import Parameters, Predictor
from keras_models.predictors.routed import RoutedExperts
from keras_models.predictors.site_scores import Party
from keras_models.tasks.base import Prediction
from tff_algos import runtime
from tff_algos.aggregators.top_k import PADDING, sum_by_key
from tff_algos.core.tracing import reusable
from tff_algos.rounds.query import build_query, select
from tff_algos.rounds.uploads import PerClient, Sum, Upload
from tff_algos.runtime import Block

MIN_CLIENTS_FOR_BLOCKS = 1000  # fewer would not pay for tracing a second graph
_BLOCK_CLIENTS, _BLOCK_BATCHES = 1024, 4
_MANY_OUTPUTS = 100  # with more, the clients' confusion matrices take much memory


@runtime.registered
def build_evaluation(
    predictor: Predictor,
    label_counts: np.ndarray,
    *,
    with_state: bool = False,
    detailed: bool = False,
    remote: bool = False,
) -> tff.Computation:
    """Builds the computation in which each client predicts its rows together, and scores them.

    Args:
        predictor: Any predictor.
        label_counts: What the trivial predictor knows: the training population's label counts.
        with_state: Whether each client also gives the state that `predictor.for_client` takes.
        detailed: Whether to add the scores' standard errors and, for classes, `calibration`.
        remote: Whether the clients are at real sites. The results are then those of
            `site_scores`, without `calibration`. A routed client is sent only its K experts, where
            a simulation broadcasts all, which is faster.

    Returns:
        `(Parameters@SERVER, {<x, y>}@CLIENTS[, {state}@CLIENTS] ->
        <scores={...}@CLIENTS, sums=...@SERVER[, calibration=...@SERVER]>)`
    """
    uploads: dict[str, Upload] = {"scores": PerClient(), "sums": Sum()}
    if remote:
        screen = functools.partial(_screen, predictor, label_counts)
        uploads = {
            "scores": PerClient(is_score=True, screen=screen(Party.scores)),
            "sums": Sum(is_score=True, screen=screen(Party.sums)),
        }
    elif detailed and predictor.task.has_classes:
        uploads["calibration"] = Sum(leaves_site=False)  # a bin may hold a single row
    state_specs = [predictor.state_spec] if with_state else []

    def block_step() -> tff.Computation:
        stacked = stacked_specs(state_specs)
        return _step(
            _score_block, predictor, label_counts, Block.spec(predictor.rows_spec), *stacked
        )

    score = functools.partial(_score_client, remote, detailed)
    routed: Any = predictor.unadapted
    dispatches = remote and isinstance(routed, RoutedExperts) and routed.top_k < routed.experts
    return build_query(
        _step(score, predictor, label_counts, predictor.rows_spec, *state_specs),
        uploads,
        distribute=functools.partial(_dispatch, routed) if dispatches else None,
        server_spec=predictor.parameter_spec,
        block_step=None if detailed or remote or predictor.has_client_models else block_step,
        group=functools.partial(_blocks_of_equal_size, predictor),
    )


@runtime.registered
def build_pooled_evaluation(
    predictor: Predictor, label_counts: np.ndarray, *, remote: bool = False
) -> tff.Computation:
    """Builds the computation that predicts each row alone, for scores over all clients' rows.

    Returns:
        `(Parameters@SERVER, {<x, y>}@CLIENTS ->
        <ranked={...}@CLIENTS, binned=...@SERVER, states=...@SERVER>)`. If the clients are
        `remote`, it returns only the `states`, as `site_scores.Party.pooled` has them.
    """
    if remote:
        step = _step(site_scores.measure_rows, predictor, label_counts, predictor.rows_spec)
        screen = _screen(predictor, label_counts, Party.pooled)
        return build_query(step, {"states": Sum(is_score=True, screen=screen)})
    uploads = {
        "ranked": PerClient(leaves_site=False),
        "binned": Sum(leaves_site=False),
        "states": Sum(),
    }
    block_spec = Block.spec(predictor.rows_spec)
    return build_query(
        build_measurement(predictor, label_counts),
        uploads,
        block_step=functools.partial(_step, _measure_block, predictor, label_counts, block_spec),
        group=functools.partial(_blocks_of_equal_size, predictor),
    )


def build_first_predictions(predictor: Predictor, rows: int) -> tff.Computation:
    """Builds the computation in which each simulated client predicts its first few rows.

    Returns:
        `(Parameters@SERVER, {<x, y>}@CLIENTS[, {state}@CLIENTS] -> <prediction={...}@CLIENTS>)`
    """

    def predict(
        predictor: Predictor, rows: tf.Tensor, parameters: Parameters, client: Any, state: Any = ()
    ) -> dict[str, Prediction]:
        parameters, (x, _) = _for_client(predictor, parameters, state), client
        return {"prediction": predictor.zero_shot_in_batches(parameters, x)(x[:rows])}

    specs = [predictor.rows_spec, *[predictor.state_spec] * bool(predictor.state_spec)]
    step = _step(predict, predictor, np.array(rows, np.int32), *specs)
    return build_query(step, {"prediction": PerClient(leaves_site=False)})


def build_measurement(predictor: Predictor, label_counts: np.ndarray) -> tff.Computation:
    """Builds the clients' step of `build_pooled_evaluation`, which the server runs on its rows."""
    return _step(scoring.measure_rows, predictor, label_counts, predictor.rows_spec)


def _step(
    function: Callable[..., Any], predictor: Predictor, label_counts: np.ndarray, *client_specs: Any
) -> tff.Computation:
    @reusable(label_counts, predictor.parameter_spec, *client_specs)
    def step(*arguments: Any) -> Any:
        return tf.function(functools.partial(function, predictor), autograph=False)(*arguments)

    return step


def _screen(
    predictor: Predictor, label_counts: np.ndarray, part: Callable[[Party, Any], Any]
) -> runtime.Screen:
    """Returns the screen that sends this `part` of what a site makes of its clients' scores."""

    def screen(values: list[Any], usages: list[Any], people: list[Any]) -> runtime.Screened:
        party = Party(predictor.task, label_counts, usages, people)

        def without(is_rare: np.ndarray) -> Any:
            party.withhold(is_rare)
            return part(party, values[0])

        return runtime.Screened(party.people_by_cell(), without)

    return screen


def _score_client(
    remote: bool,
    detailed: bool,
    predictor: Predictor,
    label_counts: tf.Tensor,
    parameters: Parameters,
    rows: scoring.Rows,
    state: Any = (),
) -> dict[str, Any]:
    parameters = _for_client(predictor, parameters, state)
    score = site_scores.score_client if remote else scoring.score_client
    return score(predictor, label_counts, parameters, rows, detailed)


def _for_client(predictor: Predictor, parameters: Parameters, state: Any = ()) -> Parameters:
    return predictor.for_client(parameters, state) if state else parameters


def _blocks_of_equal_size(predictor: Predictor, sizes: list[int], *_: Any) -> list[list[int]]:
    """Forms blocks whose clients all have as many rows, so that none needs padding."""
    is_too_small = len(sizes) < MIN_CLIENTS_FOR_BLOCKS or 0 in sizes
    needs_each_alone = predictor.rows_at_once or predictor.task.calls_python
    if is_too_small or needs_each_alone or not predictor.runs_in_blocks:
        return []
    max_rows = _BLOCK_BATCHES * predictor.network.batch
    max_clients = _BLOCK_CLIENTS // (4 if predictor.task.outputs > _MANY_OUTPUTS else 1)
    blocks = runtime.form_blocks(sizes, sizes, lambda size: min(max_rows // size, max_clients))
    return sorted(blocks)  # neighbours share a file, which is then still cached


def _measure_block(
    predictor: Predictor, label_counts: tf.Tensor, parameters: Parameters, block: Block
) -> dict[str, Any]:
    result = scoring.measure_rows(predictor, label_counts, parameters, block.values)
    nothing = tf.zeros([tf.size(block.sizes), 0])
    ranked = {
        who: _by_client(block, rows) if rows.shape.rank > 1 else nothing
        for who, rows in result["ranked"].items()
    }
    return {**result, "ranked": ranked}


def _score_block(
    predictor: Predictor,
    label_counts: tf.Tensor,
    parameters: Parameters,
    block: Block,
    states: Any = (),
) -> dict[str, Any]:
    x, y = _by_client(block, block.values)

    def predict(client: tuple[tf.Tensor, Any]) -> Prediction:
        rows, state = client
        return predictor.zero_shot(_for_client(predictor, parameters, state), rows)

    if predictor.ignores_other_rows and not states:
        predictions = _by_client(block, predictor.each_row(parameters, block.values[0]))
    else:
        client_spec = predictor.rows_spec[0], predictor.state_spec if states else ()
        traced = tf.function(predict, autograph=False).get_concrete_function(client_spec)
        specs = specs_of(traced.structured_outputs)
        predictions = tf.map_fn(
            traced, (x, states), parallel_iterations=1, fn_output_signature=specs
        )
    results = vectorized_map(
        lambda client: scoring.score_prediction(predictor, label_counts, *client), (predictions, y)
    )
    sums = tf.nest.map_structure(lambda rows: tf.reduce_sum(rows, axis=0), results["sums"])
    return {**results, "sums": sums}


def _by_client(block: Block, values: Any) -> Any:
    """Reshapes [clients × rows, ...] to [clients, rows, ...]."""
    leading = [tf.size(block.sizes), block.sizes[0]]
    return tf.nest.map_structure(lambda rows: tf.reshape(rows, [*leading, *rows.shape[1:]]), values)


def _dispatch(routed: RoutedExperts, parameters: tff.Value, *clients: tff.Value) -> tff.Value:
    """Replaces the broadcast, and sends each client only the K experts that it chooses.

    A client puts zeros in place of the experts that it was not sent. The predictor then chooses the
    same experts again, and never reads the others.
    """
    bank = routed.bank

    @tff.tensorflow.computation
    def split(parameters: Parameters) -> tuple[Parameters, list[Update]]:
        stacks = bank.stacks(parameters.model.experts)
        frozen = [weights.frozen for weights in stacks]  # which the experts share
        return _with_experts(parameters, frozen), [Update(*weights[:2]) for weights in stacks]

    @tff.tensorflow.computation
    def choose(shared: Parameters, client: Any) -> tf.Tensor:
        (x, _), *state = client
        shared = _for_client(routed, shared, *state)
        keys, _ = routed.select(shared, routed.gate_logits(shared, x))
        return tf.ensure_shape(keys, [routed.top_k])

    @tff.tensorflow.computation
    def pick(stacks: list[Update], key: tf.Tensor) -> tf.Tensor:
        return bank.flat(stacks, key)

    @tff.tensorflow.computation
    def join(shared: Parameters, keys: tf.Tensor, sent: tf.data.Dataset) -> Parameters:
        vectors = [sent.skip(slot).take(1).get_single_element() for slot in range(routed.top_k)]
        stacks = [
            Weights(*_stack_experts(bank, architecture, keys, vectors), frozen)
            for architecture, frozen in enumerate(shared.model.experts)
        ]
        return _with_experts(shared, bank.joined(stacks))

    shared, stacks = tff.federated_map(split, parameters)
    shared = tff.federated_broadcast(shared)
    keys = tff.federated_map(choose, (shared, clients))
    return tff.federated_map(join, (shared, keys, select(keys, bank.experts, stacks, pick)))


def _stack_experts(
    bank: ExpertBank, architecture: int, keys: tf.Tensor, vectors: list[tf.Tensor]
) -> Update:
    """Stacks one architecture's experts from the flat `vectors`, with zeros for all the others."""
    spec, size = bank.row_specs[architecture], bank.sizes[architecture] // 4
    # A vector of another architecture has another size, and is dropped as padding.
    experts = [unflatten(tf.pad(vector, [[0, size]])[:size], spec) for vector in vectors]
    rows = tf.where(tf.equal(bank.architecture(keys), architecture), bank.row(keys), PADDING)
    return sum_by_key(stack(experts), rows, bank.counts[architecture])


def _with_experts(parameters: Parameters, experts: Any) -> Parameters:
    return parameters._replace(model=parameters.model._replace(experts=experts))
