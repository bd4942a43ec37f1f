"""The predictor that routes rows to experts through a gate."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_models.base.errors import check_choice
from keras_models.core.network import Network
from keras_models.core.structures import Weights, size_in_bytes, specs_of
from keras_models.experts import routing
from keras_models.experts.bank import ExpertBank
from keras_models.experts.budgets import Budgets
from keras_models.experts.known_clients import KnownClients
from keras_models.experts.routing import Routing, build_router
from keras_models.predictors.base import (
    TOGETHER,
    Forward,
    Parameters,
    Prediction,
    Predictor,
    with_fixed,
)


class RoutedExperts(Predictor):
    """Predicts with the `top_k` experts that a gate picks.

    A row goes to the best of them. With `mix` it goes to all of them, and their logits are mixed.
    The gate reads the `common` expert's embeddings. A lone expert needs neither.

    With `other_networks` the experts have several architectures, and the fixed parameters hold a
    `budget` in bytes. `needs` lists the smallest budget with which each expert is offered.
    """

    def __init__(
        self,
        network: Network,
        common: Network | None,
        how: Routing,
        *,
        adapt: bool,
        other_networks: Sequence[Network] = (),
    ) -> None:
        super().__init__(network, adapt)
        self.common, self.how = common, how
        self.embedding_width = common.width if common else 0
        self.router = build_router(self.embedding_width, how)
        self.bank = bank = ExpertBank([network, *other_networks], how.experts, how.expert_layers)
        self.experts, self.top_k, self.mix = how.experts, how.top_k, how.mix
        model = routing.Mixture(specs_of(self.router.initial_weights), bank.spec, bank.trunk_spec)
        fixed = {
            "label_mix": tf.TensorSpec([network.classes]),
            "common": routing.CommonExpert.spec(common) if common else (),
            **({"budget": tf.TensorSpec([], tf.int64)} if bank.is_mixed else {}),
        }
        self.parameter_spec = Parameters(model, fixed)
        self.state_spec = {"budget": fixed["budget"]} if how.budgets else ()
        self.optional_fixed = {"known_clients": KnownClients._make(KnownClients._fields)}
        frozen = [stack.frozen for stack in bank.stacks(bank.spec)]
        besides = size_in_bytes((fixed["common"], frozen, self.router.client_spec))
        self.needs = besides + how.top_k * bank.sizes

    def check_clients(self, ids: Sequence[str]) -> None:
        for name in Budgets(self.how.budgets).named:
            check_choice("client in --budgets:", name, ids)

    def client_state(self, stored: Parameters, number: int, id: str, saved: Any) -> Any:
        return self.state_spec and {"budget": np.int64(Budgets(self.how.budgets).of(number, id))}

    def for_client(self, parameters: Parameters, state: Any) -> Parameters:
        return with_fixed(parameters, **state)

    def offered(self, budget: Any) -> tf.Tensor | None:
        """Returns which experts fit a budget, bool[M], or None if there is no budget."""
        return None if budget is None else tf.constant(self.needs, tf.int64) <= budget

    @property
    def least_budget(self) -> int:
        """The smallest budget that K experts fit."""
        return int(sorted(self.needs)[self.top_k - 1])

    def select(self, parameters: Parameters, gate_logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Chooses one client's experts, and returns them with their scores."""
        return self.router.select(gate_logits, self.offered(parameters.fixed.get("budget")))

    def each_row(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        return self.with_experts(parameters, x, None)

    def zero_shot(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        return self.with_experts(parameters, x, TOGETHER)

    def route(self, parameters: Parameters, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Chooses the experts of the client whose rows are `x`, and gives their scores."""
        return self.select(parameters, self.gate_logits(parameters, x))

    def with_experts(self, parameters: Parameters, x: tf.Tensor, experts: Any) -> Prediction:
        """Predicts with the `experts` that `route` chose, or with those that `forward` takes."""
        logits, best, _ = self._run(parameters, x, experts, with_features=False)
        return {**self._predict(parameters, logits), "expert": best}

    def zero_shot_in_batches(
        self, parameters: Parameters, x: tf.Tensor
    ) -> Callable[[tf.Tensor], Prediction]:
        experts, _ = self.route(parameters, x)
        return lambda batch: self.with_experts(parameters, batch, experts)

    def forward(self, parameters: Parameters, x: tf.Tensor, experts: Any = None) -> Forward:
        both, best, route = self._run(parameters, x, experts, with_features=True)
        logits, features = self._split(both)
        return Forward(logits, features, {"expert": best}, route)

    def gate_logits(self, parameters: Parameters, x: tf.Tensor) -> tf.Tensor:
        return self.router.logits(parameters.model.gate, self.embed(parameters.fixed["common"], x))

    def embed(self, common: routing.CommonExpert, x: tf.Tensor) -> tf.Tensor:
        return common.embed(self.common, x) if self.common else tf.zeros([tf.shape(x)[0], 0])

    def logits_and_features(self, network: Network, weights: Weights, x: tf.Tensor) -> tf.Tensor:
        """Runs one expert, and returns its logits and features side by side.

        Different architectures have no features in common, so the logits then stand in for them.
        """
        if not self.bank.is_mixed:
            return self._logits_and_features(weights, x)
        logits, width = network.infer(weights, x), self.network.width
        return tf.concat([logits, tf.pad(logits, [[0, 0], [0, width]])[:, :width]], axis=1)

    def _run(
        self, parameters: Parameters, x: tf.Tensor, experts: Any, with_features: bool
    ) -> tuple[tf.Tensor, tf.Tensor, dict[str, tf.Tensor]]:
        """Returns each row's logits, its best expert, and the route if one was chosen.

        An expert runs only on its rows, and one without rows is not even read. The features, if
        asked for, follow the logits in each row.
        """
        gate_logits, route = self.gate_logits(parameters, x), {}
        if experts is TOGETHER:
            experts, scores = self.select(parameters, gate_logits)
            route = {"experts": experts, "scores": scores}
        if experts is None:
            affordable = self.offered(parameters.fixed.get("budget"))
            offered = self.router.for_each_row(gate_logits, affordable)
        else:
            offered = tf.broadcast_to(experts, [tf.shape(x)[0], self.top_k])

        def infer(rows: tf.Tensor, network: Network, weights: Weights) -> tf.Tensor:
            if with_features:
                return self.logits_and_features(network, weights, rows)
            return network.infer(weights, rows)

        shares = tf.nn.softmax(tf.gather(gate_logits, offered, batch_dims=1))
        best = tf.gather(offered, tf.argmax(shares, axis=1), batch_dims=1)
        if not self.mix:
            offered, shares = best[:, None], tf.ones_like(shares[:, :1])
        used = tf.sort(tf.unique(tf.reshape(offered, [-1])).y)

        def add_expert(index: tf.Tensor, logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            cells = tf.where(tf.equal(offered, used[index]))
            on_rows = functools.partial(infer, tf.gather(x, cells[:, 0]))
            outputs = self.bank.apply(parameters.model, used[index], on_rows)
            weighted = outputs * routing.by_expert(tf.gather_nd(shares, cells), outputs)
            return index + 1, tf.tensor_scatter_nd_add(logits, cells[:, :1], weighted)

        width = self.network.classes + with_features * self.network.width
        zeros = tf.zeros([tf.shape(x)[0], *self.task.positions, width])
        _, logits = tf.while_loop(lambda index, _: index < tf.size(used), add_expert, (0, zeros))
        return logits, best, route
