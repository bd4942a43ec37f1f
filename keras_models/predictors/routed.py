"""The predictor that routes rows to experts through a gate."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_models.core.network import Network
from keras_models.core.structures import Weights, size_in_bytes, specs_of
from keras_models.experts import routing
from keras_models.experts.bank import ExpertBank
from keras_models.experts.router import Routing, build_router
from keras_models.predictors.base import Forward, Parameters, Prediction, Predictor, Route


class RoutedExperts(Predictor):
    """A gate picks `top_k` of the experts. A row goes to the best of them, or, with `mix`, to all
    of them, and their logits are mixed.

    With `other_networks` the experts have several architectures, and the fixed parameters hold a
    `budget` in bytes. `needs` is the least budget with which each expert is offered.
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
        """A lone expert needs no `common` expert, and then has no gate."""
        super().__init__(network, adapt)
        self.common, self.how, self.budgets = common, how, how.budgets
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
        frozen = [stack.frozen for stack in bank.stacks(bank.spec)]
        besides = size_in_bytes((fixed["common"], frozen, self.router.client_spec))
        self.needs = besides + how.top_k * bank.sizes

    def offered(self, budget: Any) -> tf.Tensor | None:
        """Returns which experts fit a budget, bool[M], or None if there is no budget."""
        return None if budget is None else tf.constant(self.needs, tf.int64) <= budget

    @property
    def least_budget(self) -> int:
        """The smallest budget that K experts fit."""
        return int(sorted(self.needs)[self.top_k - 1])

    def select(self, parameters: Parameters, gate_logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Chooses one client's experts, and gives their scores."""
        return self.router.select(gate_logits, self.offered(parameters.fixed.get("budget")))

    def _for_each_row(self, parameters: Parameters, gate_logits: tf.Tensor) -> tf.Tensor:
        return self.router.for_each_row(gate_logits, self.offered(parameters.fixed.get("budget")))

    def each_row(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        gate_logits = self.gate_logits(parameters, x)
        offered = self._for_each_row(parameters, gate_logits)
        logits, best = self._run(parameters, x, gate_logits, offered)
        return self._prediction(logits, best, parameters.fixed["label_mix"])

    def zero_shot(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        route, logits, best = self._route(parameters, x)
        return self._prediction(logits, best, route.label_mix)

    def route(self, parameters: Parameters, x: tf.Tensor) -> Route:
        return self._route(parameters, x)[0]

    def with_experts(self, parameters: Parameters, x: tf.Tensor, route: Route) -> Prediction:
        offered = tf.broadcast_to(route.experts, [tf.shape(x)[0], self.top_k])
        logits, best = self._run(parameters, x, self.gate_logits(parameters, x), offered)
        return self._prediction(logits, best, route.label_mix)

    def for_client(self, parameters: Parameters, x: tf.Tensor) -> Callable[[tf.Tensor], Prediction]:
        chosen = self.select(parameters, self.gate_logits(parameters, x))
        route = Route(*chosen, parameters.fixed["label_mix"])
        return lambda batch: self.with_experts(parameters, batch, route)

    def _route(self, parameters: Parameters, x: tf.Tensor) -> tuple[Route, tf.Tensor, tf.Tensor]:
        gate_logits = self.gate_logits(parameters, x)
        experts, scores = self.select(parameters, gate_logits)
        offered = tf.broadcast_to(experts, [tf.shape(x)[0], self.top_k])
        logits, best = self._run(parameters, x, gate_logits, offered)
        return Route(experts, scores, self._label_mix(parameters, logits)), logits, best

    def forward(
        self,
        parameters: Parameters,
        x: tf.Tensor,
        experts: tf.Tensor | None = None,
        *,
        together: bool = False,
    ) -> Forward:
        gate_logits, route = self.gate_logits(parameters, x), {}
        if together:
            experts, scores = self.select(parameters, gate_logits)
            route = {"experts": experts, "scores": scores}
        if experts is None:
            offered = self._for_each_row(parameters, gate_logits)
        else:
            offered = tf.broadcast_to(experts, [tf.shape(x)[0], self.top_k])
        both, best = self._run(parameters, x, gate_logits, offered, with_features=True)
        logits, features = self._split(both)
        return Forward(logits, features, {"expert": best}, route)

    def gate_logits(self, parameters: Parameters, x: tf.Tensor) -> tf.Tensor:
        return self.router.logits(parameters.model.gate, self.embed(parameters.fixed["common"], x))

    def embed(self, common: routing.CommonExpert, x: tf.Tensor) -> tf.Tensor:
        return common.embed(self.common, x) if self.common else tf.zeros([tf.shape(x)[0], 0])

    def logits_and_features(self, network: Network, weights: Weights, x: tf.Tensor) -> tf.Tensor:
        """Runs one expert. Different architectures have no features in common, so there the
        logits stand in for them."""
        if not self.bank.is_mixed:
            return self._logits_and_features(weights, x)
        logits, width = network.infer(weights, x), self.network.width
        return tf.concat([logits, tf.pad(logits, [[0, 0], [0, width]])[:, :width]], axis=1)

    def _prediction(self, logits: tf.Tensor, best: tf.Tensor, label_mix: tf.Tensor) -> Prediction:
        return {**self._predict(logits, label_mix), "expert": best}

    def _run(
        self,
        parameters: Parameters,
        x: tf.Tensor,
        gate_logits: tf.Tensor,
        offered: tf.Tensor,
        with_features: bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each row's logits and its best expert, of those `offered` to it ([rows, k]).

        An expert runs only on its own rows, and one without rows is not even read. The
        features, if asked for, follow the logits in each row.
        """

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
            own = self.bank.apply(parameters.model, used[index], on_rows)
            weighted = own * routing.by_expert(tf.gather_nd(shares, cells), own)
            return index + 1, tf.tensor_scatter_nd_add(logits, cells[:, :1], weighted)

        width = self.network.classes + with_features * self.network.width
        zeros = tf.zeros([tf.shape(x)[0], *self.network.task.positions, width])
        _, logits = tf.while_loop(lambda index, _: index < tf.size(used), add_expert, (0, zeros))
        return logits, best
