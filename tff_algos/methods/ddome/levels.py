"""How the gate and the trunk reach the clients and are updated, with one level or with groups."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Update, Weights, stack, view
from keras_models.experts.router import TwoLevelRouter
from keras_models.experts.routing import Mixture, by_expert
from keras_models.predictors.routed import RoutedExperts
from tff_algos.aggregators.top_k import ExpertUpdates, stacked_rows
from tff_algos.client.loop import Optimizer
from tff_algos.core import process
from tff_algos.core.types import Client, ServerState, when
from tff_algos.methods.ddome import stacks
from tff_algos.methods.ddome.client import NOT_AN_ANCHOR, Given, shared_part

_GATE_TENSORS = 4  # of the first level; the group's kernel and bias follow


class Stepped(NamedTuple):
    gate: Any
    trunk: Weights
    state: Any  # what the server's state holds under `optimizer["gate"]`


class OneLevel:
    """Everyone gets the whole gate and the trunk, and they are averaged over everyone."""

    load_name = "load"
    untraced = ("_optimizer",)  # no client's graph reads it

    def __init__(self, predictor: RoutedExperts, optimizer: Optimizer) -> None:
        self._predictor, self._optimizer = predictor, optimizer
        self.shared_spec = shared_part(predictor.router.client_spec, predictor.bank.trunk_spec)
        self.upload_spec: Any = self.shared_spec

    def initial_state(self) -> Any:
        return self._optimizer.initialize(self.shared_spec.trainable)

    def send(self, state: Any, cohort: Any) -> Any:
        """Gives each client its `Given`, inside a federated computation."""
        model, demand = state.model, state.optimizer["demand"]
        given = Given(model.gate, model.trunk, self._frozen(model), demand, (), state.round)
        return tff.federated_broadcast(tff.federated_zip(given))

    def upload(self, update: Update, given: Given) -> Any:
        return update

    def tally(self, keys: tf.Tensor, chose: tf.Tensor, examples: tf.Tensor) -> Any:
        """Returns what the server sums of a client: a mark for each expert that it `chose`."""
        return chose * tf.reduce_sum(tf.one_hot(keys, self._predictor.experts, dtype=tf.int32), 0)

    def load(self, tally: Any) -> tf.Tensor:
        return tally

    def step(self, state: ServerState, mean: Any, tally: Any, anyone: tf.Tensor) -> Stepped:
        """Applies the clients' `mean` update, if there was `anyone`."""
        model = state.model
        return self._stepped(model.gate, model.trunk, state.optimizer["gate"], mean, anyone)

    def _stepped(self, gate: Any, trunk: Weights, moments: Any, mean: Update, due: Any) -> Stepped:
        before = shared_part(gate, trunk)
        stepped = process.apply_update(self._optimizer, moments, before, mean)
        moments, new = when(due, stepped, (moments, before))
        trainable = self._predictor.network.constrain(new.trainable[len(gate) :])
        return Stepped(new.trainable[: len(gate)], Weights(trainable, new.statistics, ()), moments)

    def _frozen(self, model: Mixture) -> tuple[Any, ...]:
        bank = self._predictor.bank
        if not bank.is_mixed:
            return (model.experts.frozen,)
        return tuple(model.experts[at].frozen for at in range(len(bank.networks)))


class TwoLevels(OneLevel):
    """A client gets the first level, chooses a group, and gets only that group's layer.

    Updates are averaged by group. The first level and the trunk are all that groups share: each
    group adds up its own changes to them, and trains on its own trunk, until the groups exchange.
    Their changes are then averaged by their examples since the last exchange.
    """

    load_name = "group_load"

    def __init__(self, predictor: RoutedExperts, optimizer: Optimizer, period: int) -> None:
        super().__init__(predictor, optimizer)
        assert isinstance(predictor.router, TwoLevelRouter)
        self._router, self._period = predictor.router, period
        self.upload_spec = stacked_rows(self.shared_spec, 1)

    def initial_state(self) -> Any:
        (common, layer), count = _split(self.shared_spec), self._router.groups
        own = tf.nest.map_structure(lambda spec: tf.zeros([count, *spec.shape]), common)
        return {
            "common": self._optimizer.initialize(common.trainable),
            "layers": stacks.repeated(self._optimizer.initialize(layer.trainable), count),
            "pending": (own, tf.zeros([count])) if self._period > 1 else (),
        }

    def send(self, state: Any, cohort: Any) -> Any:
        model, router = state.model, self._router
        first_level = tuple(model.gate[at] for at in range(_GATE_TENSORS))
        first = tff.federated_zip((first_level, self._frozen(model), state.round))

        @tff.tensorflow.computation
        def choose(first: Any, client: Client) -> tf.Tensor:
            group, _ = router.choose_group(router.gate(first[0], client["embedding"]))
            is_free = tf.equal(client["anchor"], NOT_AN_ANCHOR)
            return tf.where(is_free, group, client["anchor"] // router.group_size)[None]

        @tff.tensorflow.computation
        def part_of(server: Any, group: tf.Tensor) -> Any:
            gate, trunk, pending = server
            if pending:
                own = view(pending[0], group)
                trunk = own._replace(trainable=own.trainable[_GATE_TENSORS:]).added_to(trunk)
            return view(gate[_GATE_TENSORS:], group), trunk

        @tff.tensorflow.computation
        def join(first: Any, group: tf.Tensor, part: Any) -> Given:
            (gate, frozen, round_number), (layer, trunk) = first, part.get_single_element()
            return Given((*gate, *layer), trunk, frozen, (), group[0], round_number)

        first = tff.federated_broadcast(first)
        groups = tff.federated_map(choose, (first, cohort))
        parts = tff.federated_zip((model.gate, model.trunk, state.optimizer["gate"]["pending"]))
        last = tff.federated_value(np.int32(router.groups - 1), tff.SERVER)
        part = tff.federated_select(groups, last, parts, part_of)
        return tff.federated_map(join, (first, groups, part))

    def upload(self, update: Update, given: Given) -> Any:
        return ExpertUpdates(given.group[None], stack([update]))

    def tally(self, keys: tf.Tensor, chose: tf.Tensor, examples: tf.Tensor) -> Any:
        """Marks the client's group, and gives that group its examples."""
        group = tf.one_hot(keys[0] // self._router.group_size, self._router.groups, dtype=tf.int32)
        return chose * group, tf.cast(examples, tf.int64) * tf.cast(group, tf.int64)

    def load(self, tally: Any) -> tf.Tensor:
        return tally[0]

    def step(self, state: ServerState, mean: Any, tally: Any, anyone: tf.Tensor) -> Stepped:
        (gate, _, trunk), old = state.model, state.optimizer["gate"]
        (changes, of_layers), examples = _split(mean.values), tf.cast(tally[1], tf.float32)
        before = old["layers"], Update(gate[_GATE_TENSORS:], ())
        rows = stacks.step_rows(self._optimizer, before, ExpertUpdates(mean.keys, of_layers))
        for_layers, layers = stacks.with_rows(before, rows)

        due = anyone
        pending: Any = ()
        if self._period == 1:
            examples = tf.gather(examples, mean.keys)
        else:
            changes = tf.nest.map_structure(
                lambda own, new: tf.tensor_scatter_nd_add(own, mean.keys[:, None], new),
                old["pending"][0],
                changes,
            )
            pending = changes, (examples := examples + old["pending"][1])
            due = tf.equal((state.round + 1) % self._period, 0) & (tf.reduce_sum(examples) > 0)
            pending = when(due, tf.nest.map_structure(tf.zeros_like, pending), pending)
        shares = tf.math.divide_no_nan(examples, tf.reduce_sum(examples))
        merged = tf.nest.map_structure(
            lambda own: tf.reduce_sum(own * by_expert(shares, own), axis=0), changes
        )
        new = self._stepped(gate[:_GATE_TENSORS], trunk, old["common"], merged, due)
        kept = {"common": new.state, "layers": for_layers, "pending": pending}
        return Stepped((*new.gate, *layers.trainable), new.trunk, kept)


def _split(shared: Update) -> tuple[Update, Update]:
    """Parts what all groups have in common from the group's own layer."""
    tensors, end = tuple(shared.trainable), _GATE_TENSORS + 2
    common = Update(tensors[:_GATE_TENSORS] + tensors[end:], tuple(shared.statistics))
    return common, Update(tensors[_GATE_TENSORS:end], ())
