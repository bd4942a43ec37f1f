"""The predictor that routes rows to experts through a gate."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_models.core.network import Network
from keras_models.core.structures import specs_of
from keras_models.experts import routing
from keras_models.predictors.base import Forward, Parameters, Prediction, Predictor, Route


@dataclasses.dataclass(frozen=True)
class Routing:
    """The settings of a routed model, which its spec stores; the defaults are the paper's."""

    experts: int
    top_k: int
    mix: bool
    gate_width: int = 64
    expert_layers: int | None = None
    selection: str = "top"

    @classmethod
    def of(cls, values: dict[str, Any]) -> "Routing":
        names = (field.name for field in dataclasses.fields(cls))
        return cls(**{name: values[name] for name in names if name in values})


class RoutedExperts(Predictor):
    """A gate picks `top_k` of the experts. A row goes to the best of them, or, with `mix`, to all
    of them, and their logits are mixed."""

    def __init__(
        self, network: Network, common: Network | None, how: Routing, *, adapt: bool
    ) -> None:
        """A lone expert needs no `common` expert, and then has no gate."""
        super().__init__(network, adapt)
        self.common, self.how = common, how
        self.embedding_width = common.width if common else 0
        self.gate = (
            routing.Gate(common.width, how.gate_width, how.experts) if common else routing.NoGate()
        )
        self.experts, self.top_k, self.mix = how.experts, how.top_k, how.mix
        self.own_tensors = how.expert_layers and network.tensors_in_last(how.expert_layers)
        one = routing.Mixture.of(
            self.gate.initial_weights, [network.get_weights()], self.own_tensors
        )
        row = specs_of(routing.take_experts(one.experts, 0))
        self.parameter_spec = Parameters(
            specs_of(one)._replace(experts=routing.stacked_spec(row, how.experts)),
            {
                "label_mix": tf.TensorSpec([network.classes]),
                "common": routing.CommonExpert.spec(common) if common else (),
            },
        )

    def select(self, gate_logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Chooses one client's experts and gives their scores, in training and in inference."""
        choose = routing.covering_experts if self.how.selection == "cover" else routing.top_experts
        return choose(gate_logits, self.top_k)

    def each_row(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        gate_logits = self.gate_logits(parameters, x)
        offered = tf.math.top_k(gate_logits, self.top_k).indices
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
        route = Route(*self.select(self.gate_logits(parameters, x)), parameters.fixed["label_mix"])
        return lambda batch: self.with_experts(parameters, batch, route)

    def _route(self, parameters: Parameters, x: tf.Tensor) -> tuple[Route, tf.Tensor, tf.Tensor]:
        gate_logits = self.gate_logits(parameters, x)
        experts, scores = self.select(gate_logits)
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
            experts, scores = self.select(gate_logits)
            route = {"experts": experts, "scores": scores}
        if experts is None:
            offered = tf.math.top_k(gate_logits, self.top_k).indices
        else:
            offered = tf.broadcast_to(experts, [tf.shape(x)[0], self.top_k])
        both, best = self._run(parameters, x, gate_logits, offered, with_features=True)
        logits, features = self._split(both)
        return Forward(logits, features, {"expert": best}, route)

    def gate_logits(self, parameters: Parameters, x: tf.Tensor) -> tf.Tensor:
        return self.gate(parameters.model.gate, self.embed(parameters.fixed["common"], x))

    def embed(self, common: routing.CommonExpert, x: tf.Tensor) -> tf.Tensor:
        return common.embed(self.common, x) if self.common else tf.zeros([tf.shape(x)[0], 0])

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
        infer = self._logits_and_features if with_features else self.network.infer
        shares = tf.nn.softmax(tf.gather(gate_logits, offered, batch_dims=1))
        best = tf.gather(offered, tf.argmax(shares, axis=1), batch_dims=1)
        if not self.mix:
            offered, shares = best[:, None], tf.ones_like(shares[:, :1])
        used = tf.sort(tf.unique(tf.reshape(offered, [-1])).y)

        def add_expert(index: tf.Tensor, logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            cells = tf.where(tf.equal(offered, used[index]))
            weights = parameters.model.expert(used[index])
            own = infer(weights, tf.gather(x, cells[:, 0]))
            weighted = own * routing.by_expert(tf.gather_nd(shares, cells), own)
            return index + 1, tf.tensor_scatter_nd_add(logits, cells[:, :1], weighted)

        width = self.network.classes + with_features * self.network.width
        zeros = tf.zeros([tf.shape(x)[0], *self.network.task.positions, width])
        _, logits = tf.while_loop(lambda index, _: index < tf.size(used), add_expert, (0, zeros))
        return logits, best
