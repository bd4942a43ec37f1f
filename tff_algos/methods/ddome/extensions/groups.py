"""The round with two levels of routing: first to a group of experts, and then within it."""

from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Update, Weights, stack, view
from keras_models.experts.routing import TwoLevelRouter, by_expert
from tff_algos.aggregators.top_k import ExpertUpdates
from tff_algos.client.context import ClientContext
from tff_algos.core.types import Client, Metrics, ServerState, when
from tff_algos.methods.ddome.client import Sent, shared_part
from tff_algos.methods.ddome.counting import CountByKey, marks
from tff_algos.methods.ddome.extensions.sparse import SparseRound
from tff_algos.methods.ddome.round import is_anchor, load_metrics, with_rows
from tff_algos.rounds.query import select
from tff_algos.rounds.uploads import MeanByKey, Sum, Upload

_FIRST_LEVEL = 4  # the number of its tensors in the gate. A group's kernel and bias follow


class GroupedRound(SparseRound):
    """A client gets the gate's first level, chooses a group, and gets only that group's layer.

    Updates of the gate are averaged by group. The groups share only the first level and the trunk.
    Each group adds up its changes to those, and trains on its own trunk, until the groups exchange.
    Their changes are then averaged, weighted by their examples since the last exchange.
    """

    router: TwoLevelRouter

    def initial_optimizer(self) -> dict[str, Any]:
        common, layer = _split(shared_part(self.router.client_spec, self.bank.trunk_spec))
        count = self.router.groups
        changes = tf.nest.map_structure(lambda spec: tf.zeros([count, *spec.shape]), common)
        for_gate = {
            "common": self.optimizer.initialize(common.trainable),
            "layers": self.initial_moments(layer, count),
            "pending": (changes, tf.zeros([count])) if self.options.group_rounds > 1 else (),
        }
        return {**super().initial_optimizer(), "gate": for_gate}

    def send_and_choose(self, state: Any, cohort: Any) -> tuple[Any, Any]:
        router = self.router

        @tff.tensorflow.computation
        def first_level(state: ServerState) -> Sent:
            sent = self.send(state)
            return sent._replace(gate=sent.gate[:_FIRST_LEVEL], trunk=Weights((), (), ()))

        @tff.tensorflow.computation
        def choose_group(sent: Sent, client: Client) -> tf.Tensor:
            group, _ = router.choose_group(router.gate(sent.gate, client["embedding"]))
            return tf.where(is_anchor(client), client["anchor"] // router.group_size, group)[None]

        @tff.tensorflow.computation
        def layer_and_trunk(offered: Any, group: tf.Tensor) -> Any:
            gate, trunk, pending = offered
            if pending:
                change = view(pending[0], group)
                trunk = change._replace(trainable=change.trainable[_FIRST_LEVEL:]).added_to(trunk)
            return view(gate[_FIRST_LEVEL:], group), trunk

        @tff.tensorflow.computation
        def choose_experts(sent: Sent, group: tf.Tensor, part: Any, client: Client) -> Any:
            layer, trunk = part.get_single_element()
            sent = sent._replace(gate=(*sent.gate, *layer), trunk=trunk)
            return sent, self.choose(sent, client, group[0])

        sent = tff.federated_broadcast(tff.federated_map(first_level, state))
        groups = tff.federated_map(choose_group, (sent, cohort))
        offered = state.model.gate, state.model.trunk, state.optimizer["gate"]["pending"]
        parts = select(groups, router.groups, tff.federated_zip(offered), layer_and_trunk)
        sent, keys = tff.federated_map(choose_experts, (sent, groups, parts, cohort))
        return sent, keys

    def gate_uploads(self, update: Update, keys: tf.Tensor, context: ClientContext) -> Any:
        group, count = keys[:1] // self.router.group_size, self.router.groups
        examples = tf.cast(context.examples, tf.int64) * tf.one_hot(group[0], count, dtype=tf.int64)
        return {
            "gate": ExpertUpdates(group, stack([update])),
            "load": self.choices(group, count, context),
            "examples": marks(group) if self.counts_by_key else examples,
        }

    def uploads(self) -> dict[str, Upload]:
        count = self.router.groups
        return {
            **super().uploads(),
            "gate": MeanByKey(keys=count, per_client=1),
            "load": self.counted(count, 1),
            "examples": CountByKey(keys=count, per_client=1) if self.counts_by_key else Sum(),
        }

    def next_gate(self, state: ServerState, totals: Any, has_updates: tf.Tensor) -> ServerState:
        (gate, _, trunk), old, groups = state.model, state.optimizer["gate"], totals["gate"].keys
        changes, layer_means = _split(totals["gate"].values)
        layers = old["layers"], Update(gate[_FIRST_LEVEL:], ())
        stepped_layers = self.step_rows(layers, ExpertUpdates(groups, layer_means), None)
        layer_moments, new_layers = with_rows(layers, stepped_layers)

        examples, pending = tf.cast(totals["examples"], tf.float32), old["pending"]
        if (period := self.options.group_rounds) == 1:
            examples, is_due = tf.gather(examples, groups), has_updates
        else:
            changes = tf.nest.map_structure(
                lambda total, new: tf.tensor_scatter_nd_add(total, groups[:, None], new),
                pending[0],
                changes,
            )
            examples += pending[1]
            is_due = tf.equal((state.round + 1) % period, 0) & (tf.reduce_sum(examples) > 0)
            pending = changes, examples
            pending = when(is_due, tf.nest.map_structure(tf.zeros_like, pending), pending)
        shares = tf.math.divide_no_nan(examples, tf.reduce_sum(examples))
        mean = tf.nest.map_structure(
            lambda rows: tf.reduce_sum(rows * by_expert(shares, rows), axis=0), changes
        )
        before = old["common"], gate[:_FIRST_LEVEL], trunk
        moments, first_level, trunk = when(is_due, self.step_shared(*before, mean), before)

        for_gate = {"common": moments, "layers": layer_moments, "pending": pending}
        model = state.model._replace(gate=(*first_level, *new_layers.trainable), trunk=trunk)
        return state._replace(model=model, optimizer={**state.optimizer, "gate": for_gate})

    def metrics(self, totals: dict[str, Any]) -> Metrics:
        return load_metrics("group_load", totals["load"])


def _split(shared: Update) -> tuple[Update, Update]:
    """Separates what all groups have in common from the layer of one group."""
    tensors, end = tuple(shared.trainable), _FIRST_LEVEL + 2
    common = Update(tensors[:_FIRST_LEVEL] + tensors[end:], tuple(shared.statistics))
    return common, Update(tensors[_FIRST_LEVEL:end], ())
