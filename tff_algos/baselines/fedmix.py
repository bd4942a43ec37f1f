"""FedMix: Reisser et al. 2021, "Federated Mixture of Experts", arXiv:2107.06724.

Every client trains all M experts and a private gate p(z | x). A shared table q(z | label) weighs
each expert's loss, and weighs the client in each expert's average. A client predicts with its own
gate, and a new client with the mean output of the gates that the server holds.
"""

import dataclasses
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from keras_models.base.options import Options, option
from keras_models.core.random import derive_seed
from keras_models.core.structures import Update, Weights, size_in_bytes, stack
from keras_models.experts import routing
from keras_models.predictors.single import GatedMembers, Members, new_gate
from tff_algos.client.context import ClientContext
from tff_algos.core.types import ClientResult, ServerState, travelling_bytes
from tff_algos.options.rounds import Feature
from tff_algos.rounds.round import ClientOutput
from tff_algos.rounds.uploads import Sum, Upload
from tff_algos.templates.method import ModelDescription, RoundMethod
from tff_algos.templates.setting import RunRequest


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedMixOptions(Options):
    experts: int = option(5, "M, the number of experts.", least=1)
    entropy_bonus: float = option(
        0.8, "β. A larger value keeps the table of experts by label nearer to uniform.", least=1e-3
    )
    damping: float = option(0.99, "γ, the share of that table that a step keeps.", least=0, below=1)
    served_gates: int = option(
        100,
        "How many clients' gates the server keeps. With 0, no gate is sent or used to predict. "
        "Real sites give only the mean of all their gates.",
        least=0,
    )


class FedMix(RoundMethod[FedMixOptions]):
    """The server state's `optimizer` holds the table, and a client's state is its gate."""

    options_class = FedMixOptions
    needs: ClassVar = {"has_classes": "it assigns each class to experts"}
    takes_loss = False  # its objective is a bound on the likelihood
    features = frozenset({Feature.SECURE_SUM})
    limitation = "its clients also send their label counts, which weigh their updates"

    @classmethod
    def resolve_options(cls, options: FedMixOptions, request: RunRequest) -> FedMixOptions:
        """Real sites share one place, since a place of its own would show a site's gate."""
        population = request.population
        most = 1 if population.at_sites else max(population.ids) + 1
        return dataclasses.replace(options, served_gates=min(options.served_gates, most))

    def new_client_state(self, number: int) -> Any:
        return new_gate(self.network, self.options.experts)

    def initial_optimizer(self) -> np.ndarray:
        """Draws the first table at random, since experts that start alike would stay alike."""
        random = np.random.default_rng(self.setting.training.seed)
        return random.dirichlet([5] * self.options.experts, self.network.classes).astype(np.float32)

    def initial_model(self) -> Members | GatedMembers:
        stacked = routing.stack_experts([self.network.get_weights()] * self.options.experts)
        shares = self.setting.population.label_mix @ self.initial_optimizer()
        if not (places := self.options.served_gates):
            return Members(stacked, shares)
        gates = stack([self.new_client_state(0)] * places)
        return GatedMembers(stacked, shares, gates, np.zeros(places, np.float32))

    def send(self, state: ServerState) -> Any:
        return state.model.stacked, state.optimizer

    def client_step(self, received: Any, client_state: Any, context: ClientContext) -> ClientOutput:
        stacked, table = received
        experts = [routing.take_experts(stacked, index) for index in range(self.options.experts)]
        trained = self._train(experts, table, dict(client_state), context)
        groups, (statistics, table), _ = trained.weights
        after = zip(groups["experts"], statistics, strict=True)
        updates = stack([*map(Update.between, experts, after)])
        label_counts = tf.reduce_sum(tf.one_hot(context.client["y"], self.network.classes), axis=0)
        rows = label_counts[:, None] * table  # that each expert takes of each label
        uploads = {
            "updates": _by_expert(tf.multiply, updates, tf.reduce_sum(rows, axis=0)),
            "rows": rows,
        }
        gate, down = groups["gate"], travelling_bytes(stacked)
        if places := self.options.served_gates:
            # Clients that have the same place overwrite each other, or in one round are averaged.
            examples = tf.one_hot(context.client["id"] % places, places) * tf.reduce_sum(rows)
            placed = {name: tf.tensordot(examples, tensor, 0) for name, tensor in gate.items()}
            uploads["gates"] = placed, examples
        up = down + size_in_bytes(gate) * bool(places)
        return ClientOutput(uploads, trained.loss, trained.steps, gate, down, up)

    def uploads(self) -> dict[str, Upload]:
        places = self.options.served_gates
        gates = {"gates": Sum(leaves_site=places == 1)} if places else {}
        return {"updates": Sum(), "rows": Sum(is_statistic=True), **gates}

    def server_step(self, state: ServerState, totals: dict[str, Any]) -> ServerState:
        rows, label_mix = totals["rows"], self.setting.population.label_mix
        update = _by_expert(tf.math.divide_no_nan, totals["updates"], tf.reduce_sum(rows, axis=0))
        of_label = tf.reduce_sum(rows, axis=1, keepdims=True)
        table = tf.where(of_label > 0, tf.math.divide_no_nan(rows, of_label), state.optimizer)
        model = state.model._replace(
            stacked=self.network.constrained(update.added_to(state.model.stacked), stacked=True),
            shares=tf.linalg.matvec(table, label_mix, transpose_a=True),
        )
        if self.options.served_gates:
            model = _with_new_gates(model, *totals["gates"])
        return state._replace(model=model, optimizer=table)

    def describe_model(self) -> ModelDescription:
        description = super().describe_model()
        description.predictor.update(kind="ensemble", members=self.options.experts)
        if self.options.served_gates:
            description.predictor.update(kind="gated", gates=self.options.served_gates)
        return description

    def _train(
        self, experts: list[Weights], table: tf.Tensor, gate: Any, context: ClientContext
    ) -> ClientResult:
        """Maximises the paper's bound. The table moves with each batch, as statistics do."""
        network, options = self.network, self.options

        def loss(groups: Any, carried: Any, batch: Any, seed: tf.Tensor) -> Any:
            (statistics, table), (x, y), gate = carried, batch, groups["gate"]
            outputs = [
                network(
                    Weights(trainable, statistics[m], experts[m].frozen), x, derive_seed(seed, m)
                )
                for m, trainable in enumerate(groups["experts"])
            ]
            blend = zip(tf.unstack(tf.nn.softmax(gate["blend"])), outputs, strict=True)
            features = tf.add_n([share * output.features for share, output in blend])
            labels = tf.one_hot(y, network.classes)
            fits = [
                tf.nn.log_softmax(output.logits + context.offset) * labels for output in outputs
            ]
            # log p(y, z | x), [rows, experts]
            joint = tf.nn.log_softmax(features @ gate["kernel"] + gate["bias"])
            joint += tf.stack([tf.reduce_sum(fit, axis=1) for fit in fits], axis=1)
            by_label = tf.math.unsorted_segment_mean(joint, y, network.classes)
            best = tf.stop_gradient(tf.nn.softmax(by_label / options.entropy_bonus))
            table += (1 - options.damping) * tf.reduce_max(labels, axis=0)[:, None] * (best - table)
            by_row = tf.reduce_sum(tf.gather(table, y) * joint, axis=1)
            bound = context.mean_loss(by_row, y, network.classes)
            penalty = tf.add_n([output.penalty for output in outputs])
            return penalty - bound, ([output.statistics for output in outputs], table)

        groups = {"experts": [expert.trainable for expert in experts], "gate": gate}
        return context.train(loss, groups, ([expert.statistics for expert in experts], table))


def _with_new_gates(model: GatedMembers, sums: Any, examples: tf.Tensor) -> GatedMembers:
    """Replaces the gates at the places for which this round's clients sent one."""

    def renewed(name: str) -> tf.Tensor:
        weights = routing.by_expert(examples, sums[name])
        return tf.where(weights > 0, sums[name] / weights, model.gates[name])

    gates = {name: renewed(name) for name in sums}
    return model._replace(gates=gates, examples=tf.where(examples > 0, examples, model.examples))


def _by_expert(operation: Any, stacked: Update, numbers: tf.Tensor) -> Update:
    """Applies `operation` to each expert's tensors and that expert's number."""
    return tf.nest.map_structure(
        lambda rows: operation(rows, routing.by_expert(numbers, rows)), stacked
    )
