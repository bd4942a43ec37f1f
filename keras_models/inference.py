"""Inference models. Evaluation and export both call these, so their predictions agree."""

import abc
import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf

from keras_models import label_shift, routing
from keras_models.architectures import ModelSpec
from keras_models.network import Network, Weights, specs_of


class Parameters(NamedTuple):
    model: Any  # what rounds change
    fixed: dict[str, Any]  # what they don't: the population's `label_mix`, a `common` expert


class Route(NamedTuple):
    experts: tf.Tensor  # int32[k], best first
    scores: tf.Tensor  # float32[k]
    label_mix: tf.Tensor  # float32[classes]


Prediction = dict[str, tf.Tensor]  # `probabilities` [rows, classes]; `expert` [rows] when routed


class Predictor(abc.ABC):
    parameter_spec: Parameters

    def __init__(self, network: Network, adapt: bool) -> None:
        self.network = network
        self.adapt = adapt

    @abc.abstractmethod
    def each_row(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        """Treats rows as strangers: none affects another's prediction."""

    @abc.abstractmethod
    def zero_shot(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        """Treats the rows as those of one unlabelled client."""

    def _label_mix(self, parameters: Parameters, logits: tf.Tensor) -> tf.Tensor:
        population = tf.convert_to_tensor(parameters.fixed["label_mix"])
        return label_shift.estimate_label_mix(logits, population) if self.adapt else population

    def _probabilities(self, logits: tf.Tensor, label_mix: tf.Tensor) -> tf.Tensor:
        # Without `adapt` the model has learnt the population's mix already.
        return label_shift.reweight(logits, label_mix) if self.adapt else tf.nn.softmax(logits)


class SingleModel(Predictor):
    def __init__(self, network: Network, *, adapt: bool) -> None:
        super().__init__(network, adapt)
        fixed = {"label_mix": tf.TensorSpec([network.classes])}
        self.parameter_spec = Parameters(network.weight_spec, fixed)

    def each_row(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        logits = self._logits(parameters.model, x)
        return {"probabilities": self._probabilities(logits, parameters.fixed["label_mix"])}

    def zero_shot(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        logits = self._logits(parameters.model, x)
        return {"probabilities": self._probabilities(logits, self._label_mix(parameters, logits))}

    def _logits(self, model: Any, x: tf.Tensor) -> tf.Tensor:
        return self.network.infer(model, x)


class Members(NamedTuple):
    stacked: Weights
    shares: Any  # float32[members], summing to 1


class Ensemble(SingleModel):
    """The weighted mean of several models' probabilities."""

    def __init__(self, network: Network, members: int, *, adapt: bool) -> None:
        super().__init__(network, adapt=adapt)
        stacked = routing.stacked_spec(network.weight_spec, members)
        model = Members(stacked, tf.TensorSpec([members]))
        self.parameter_spec = self.parameter_spec._replace(model=model)

    def _logits(self, model: Members, x: tf.Tensor) -> tf.Tensor:
        def member(index: tf.Tensor) -> tf.Tensor:
            own = self.network.infer(routing.take_experts(model.stacked, index), x)
            return tf.nn.log_softmax(own) + tf.math.log(tf.gather(model.shares, index))

        each = tf.map_fn(member, tf.range(tf.size(model.shares)), fn_output_signature=tf.float32)
        return tf.reduce_logsumexp(each, axis=0)


@dataclasses.dataclass(frozen=True)
class Routing:
    """How a routed model is made and used. Stored in its spec; the defaults are the paper's."""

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

    def __init__(self, network: Network, common: Network, how: Routing, *, adapt: bool) -> None:
        super().__init__(network, adapt)
        self.common, self.how = common, how
        self.gate = routing.Gate(common.width, how.gate_width, how.experts)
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
                "common": routing.CommonExpert.spec(common),
            },
        )

    def select(self, gate_logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """One client's experts and their scores. Training and inference both choose so."""
        choose = routing.covering_experts if self.how.selection == "cover" else routing.top_experts
        return choose(gate_logits, self.top_k)

    def each_row(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        gate_logits = self._gate_logits(parameters, x)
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
        logits, best = self._run(parameters, x, self._gate_logits(parameters, x), offered)
        return self._prediction(logits, best, route.label_mix)

    def _route(self, parameters: Parameters, x: tf.Tensor) -> tuple[Route, tf.Tensor, tf.Tensor]:
        gate_logits = self._gate_logits(parameters, x)
        experts, scores = self.select(gate_logits)
        offered = tf.broadcast_to(experts, [tf.shape(x)[0], self.top_k])
        logits, best = self._run(parameters, x, gate_logits, offered)
        return Route(experts, scores, self._label_mix(parameters, logits)), logits, best

    def _gate_logits(self, parameters: Parameters, x: tf.Tensor) -> tf.Tensor:
        return self.gate(parameters.model.gate, parameters.fixed["common"].embed(self.common, x))

    def _prediction(self, logits: tf.Tensor, best: tf.Tensor, label_mix: tf.Tensor) -> Prediction:
        return {"probabilities": self._probabilities(logits, label_mix), "expert": best}

    def _run(
        self, parameters: Parameters, x: tf.Tensor, gate_logits: tf.Tensor, offered: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each row's logits and best expert, of those `offered` to it ([rows, k]).

        An expert runs only on its own rows, and one without rows is not even read.
        """
        shares = tf.nn.softmax(tf.gather(gate_logits, offered, batch_dims=1))
        best = tf.gather(offered, tf.argmax(shares, axis=1), batch_dims=1)
        if not self.mix:
            offered, shares = best[:, None], tf.ones_like(shares[:, :1])
        used = tf.sort(tf.unique(tf.reshape(offered, [-1])).y)

        def add_expert(index: tf.Tensor, logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            cells = tf.where(tf.equal(offered, used[index]))
            weights = parameters.model.expert(used[index])
            own = self.network.infer(weights, tf.gather(x, cells[:, 0]))
            weighted = own * tf.gather_nd(shares, cells)[:, None]
            return index + 1, tf.tensor_scatter_nd_add(logits, cells[:, :1], weighted)

        zeros = tf.zeros([tf.shape(x)[0], self.network.classes])
        _, logits = tf.while_loop(lambda index, _: index < tf.size(used), add_expert, (0, zeros))
        return logits, best


def build_predictor(spec: dict[str, Any]) -> Predictor:
    """From the JSON that a method writes into its run."""
    network, adapt = Network(ModelSpec.from_json(spec["model"]).build()), spec["adapt"]
    if spec["kind"] == "routed":
        common = routing.embedder(ModelSpec.from_json(spec["common"]).build(), network.classes)
        return RoutedExperts(network, common, Routing.of(spec), adapt=adapt)
    if spec["kind"] == "ensemble":
        return Ensemble(network, spec["members"], adapt=adapt)
    return SingleModel(network, adapt=adapt)
