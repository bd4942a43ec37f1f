"""The signatures of an export: raw inputs in, predictions out, with routing inside the graph.

A client may choose its experts once. `route` looks at its rows and returns a few small tensors: its
route. `with_experts` takes all of them back, with any rows of that client.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_models.adaptation.calibration import calibrated
from keras_models.adaptation.profiles import neutral_profile
from keras_models.predictors.adapted import Adapted
from keras_models.predictors.base import Parameters, Prediction, Predictor, with_fixed
from keras_models.predictors.routed import RoutedExperts
from keras_models.preprocessing.columns import Unstacked
from keras_models.preprocessing.encoders import Encoder
from tfx_artifacts.store import arrays

_END = -2  # ends a list of sizes; no dimension has this size
Tensors = dict[str, tf.Tensor]


class StoredParameters(tf.Module):
    """Holds the weights as variables. Equal arrays share a variable, so a frozen model is stored
    once, however many parts use it. `functions` maps each signature's name to its graph.

    These graphs take a table's columns stacked. The writer gives each column its own input.
    """

    functions: dict[str, Any]

    def __init__(self, encoder: Encoder, parameters: Parameters) -> None:
        super().__init__()
        places = places_of(parameters)
        distinct = dict(zip(places, tf.nest.flatten(parameters), strict=True))
        self.weights = [tf.Variable(array, trainable=False) for array in distinct.values()]
        self.read = lambda: tf.nest.pack_sequence_as(
            parameters, [self.weights[place].read_value() for place in places]
        )
        # `tf.Module` would track the dict, and save each graph beside its signature too.
        object.__setattr__(self, "functions", {})
        self.columns, self._encoder = encoder.columns, encoder

    def trace(self, name: str, serve: Callable[..., Tensors], *specs: tf.TensorSpec) -> None:
        """Adds the signature `name`. `serve` takes each input by the name of its spec."""
        traced = tf.function(serve, autograph=False)
        self.functions[name] = traced.get_concrete_function(**{spec.name: spec for spec in specs})

    def add(
        self,
        name: str,
        function: Callable[..., Tensors],
        *extra: tf.TensorSpec,
        encode: Callable[[Tensors], Any] | None = None,
    ) -> None:
        """Adds a signature that takes raw rows. `function` gets the parameters, the stacked rows as
        the encoder or else `encode` gives them, and each `extra` input by the name of its spec."""
        encoder, rows = self._encoder, self.columns.stacked_specs

        def serve(**inputs: tf.Tensor) -> Tensors:
            stacked = {name: inputs[name] for name in rows}
            with tf.control_dependencies([check_shapes(stacked)]):
                x = (encode or encoder.encode_stacked)(stacked)
            others = {spec.name: inputs[free_name(spec.name, encoder)] for spec in extra}
            return function(self.read(), x, **others)

        specs = [tf.TensorSpec.from_spec(spec, free_name(spec.name, encoder)) for spec in extra]
        self.trace(name, serve, *rows.values(), *specs)

    def add_gate_signatures(
        self, routed: RoutedExperts, parameters: Parameters, route: Callable[..., Tensors]
    ) -> None:
        """Adds `route_within_budget` and `is_familiar`, where the model has what they need."""

        def within_budget(weights: Parameters, x: tf.Tensor, budget: tf.Tensor) -> Tensors:
            """Takes a client's budget in bytes, stated once or for each row."""
            least = routed.least_budget
            conditions = {
                "Send one client's budget.": _is_repeated(budget),
                f"budget must be at least {least} bytes.": budget >= least,
            }
            with tf.control_dependencies(assertions(conditions)):
                limit = budget[0]
            return route(with_fixed(weights, budget=limit), x)

        def is_familiar(weights: Parameters, x: tf.Tensor) -> Tensors:
            """Says whether the client is like any that the gate was trained on."""
            embeddings = routed.embed(weights.fixed["common"], x)
            return {"familiar": ~weights.fixed["known_clients"].is_unfamiliar(embeddings)[None]}

        if routed.bank.is_mixed:
            budget = tf.TensorSpec([None], tf.int64, "budget")
            self.add("route_within_budget", within_budget, budget)
        if "known_clients" in parameters.fixed:
            self.add("is_familiar", is_familiar)


class Servable(StoredParameters):
    """The signatures of any model but a language model. docs/exports.md lists their tensors."""

    def __init__(
        self,
        encoder: Encoder,
        predictor: Predictor,
        parameters: Parameters,
        classes: Sequence[str],
        model_id: str,
        calibration: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(encoder, parameters)
        self.encoder_weights = encoder.resources
        self.classes = tf.Variable(list(classes), trainable=False)

        def add_prediction(name: str, predict: Callable[..., Prediction], *extra: Any) -> None:
            def outputs(weights: Parameters, stacked: Tensors, **inputs: tf.Tensor) -> Tensors:
                prediction = predict(weights, encoder.encode_stacked(stacked), **inputs)
                raw = Unstacked(encoder.columns, stacked)
                prediction = predictor.task.with_inputs(prediction, raw)
                prediction = calibrated(prediction, calibration or {})
                return predictor.task.export_outputs(prediction, self.classes)

            self.add(
                name, outputs, *extra, encode=lambda raw: tf.nest.map_structure(tf.identity, raw)
            )

        add_prediction("serving_default", predictor.each_row)
        add_prediction("zero_shot", predictor.zero_shot)
        if not isinstance(predictor, RoutedExperts | Adapted):
            return
        specs = _route_specs(predictor, parameters)
        routes = Routes(predictor, model_id, class_means="class_means" in specs)

        def route(weights: Parameters, x: tf.Tensor) -> Tensors:
            tensors = routes.route(weights, x).items()
            return {free_name(name, encoder): tensor for name, tensor in tensors}

        self.add("route", route)
        add_prediction("with_experts", routes.with_experts, *specs.values())
        if isinstance(routed := predictor.unadapted, RoutedExperts):
            self.add_gate_signatures(routed, parameters, route)
        if isinstance(predictor, Adapted):

            def stated(weights: Parameters, x: tf.Tensor, label_mix: tf.Tensor) -> Prediction:
                mix = checked_label_mix(label_mix, len(classes))
                return predictor.with_label_mix(weights, x, mix)

            add_prediction("with_label_mix", stated, specs["label_mix"])


def _route_specs(predictor: Predictor, parameters: Parameters) -> dict[str, tf.TensorSpec]:
    """Describes the tensors that `route` gives and `with_experts` takes."""
    rows = {"label_mix": ([predictor.network.classes], tf.float32), "model_id": ([], tf.string)}
    if predictor.experts:
        rows |= {
            "experts": ([predictor.top_k], tf.int32),
            "scores": ([predictor.top_k], tf.float32),
        }
    adaptation = parameters.fixed.get("adaptation")
    if adaptation and adaptation.strengths.class_means > 0:
        rows["class_means"] = adaptation.variation.class_means.shape, tf.float32
        rows["class_means_weight"] = [], tf.float32
    return {
        name: tf.TensorSpec([None, *shape], dtype, name) for name, (shape, dtype) in rows.items()
    }


def free_name(name: str, encoder: Encoder) -> str:
    """Names a tensor that a signature takes beside the rows. It gets `_` if a column has `name`."""
    return free_name(f"{name}_", encoder) if name in encoder.input_spec else name


def places_of(parameters: Parameters, stored: Parameters | None = None) -> list[int]:
    """Returns the index of each array of `parameters` among the `weights` of a `StoredParameters`.

    That one holds `stored`, which may have more arrays, or by default `parameters`.
    """
    wanted = [arrays.sha256(array) for array in tf.nest.flatten(parameters)]
    held = [arrays.sha256(array) for array in tf.nest.flatten(stored or ())]
    distinct = list(dict.fromkeys(held + wanted))
    return [distinct.index(checksum) for checksum in wanted]


def check_shapes(inputs: Tensors) -> tf.Operation:
    """Asserts the inputs' shapes, since TF Serving feeds any shape, whatever the signature says."""
    rows = tf.size(first := next(iter(inputs.values()))) // first.shape[1:].num_elements()
    alike = collections.defaultdict(list)  # one op reads the shapes of all that have one type
    for tensor in inputs.values():
        alike[tensor.dtype, tuple(tensor.shape.as_list()[1:])].append(tensor)
    wanted = [size for (_, shape), group in alike.items() for size in (-1, *shape) * len(group)]
    expected = tf.concat([tf.where(tf.equal(wanted, -1), rows, wanted), [_END]], axis=0)
    # A comparison of ranks would be folded into a constant, so the lists of sizes end in a mark.
    sizes = [shape for group in alike.values() for shape in tf.shape_n(group)]
    actual = tf.concat([*sizes, [_END] * (len(wanted) + 1)], axis=0)
    shapes = " or ".join(sorted({str(["rows", *shape]).replace("'", "") for _, shape in alike}))
    message = f"Every input must have the shape {shapes}, with the same number of rows."
    return tf.Assert(tf.reduce_all(tf.equal(actual[: len(wanted) + 1], expected)), [message])


class Routes:
    """Implements `route` and `with_experts` for a predictor that is routed, adapted or both.

    `class_means` says whether an adapted predictor uses a client's class means. Only then does a
    route hold them, with their weight.
    """

    def __init__(
        self, predictor: RoutedExperts | Adapted, model_id: str, *, class_means: bool = True
    ) -> None:
        self._predictor, self._model_id, self._class_means = predictor, model_id, class_means

    def route(self, parameters: Parameters, x: tf.Tensor) -> Tensors:
        """Returns the route of the client with the rows `x`, with a first dimension of 1."""
        if isinstance(self._predictor, Adapted):
            profile, route = self._predictor.profile(parameters, x)
            route = {**route, "label_mix": profile.label_mix}
            if self._class_means:
                route |= {"class_means": profile.class_means, "class_means_weight": profile.trust}
        else:
            experts, scores = self._predictor.route(parameters, x)
            label_mix = tf.convert_to_tensor(parameters.fixed["label_mix"])
            route = {"experts": experts, "scores": scores, "label_mix": label_mix}
        route["model_id"] = tf.constant(self._model_id)
        return {name: tensor[None] for name, tensor in route.items()}

    def with_experts(self, parameters: Parameters, x: tf.Tensor, **routes: tf.Tensor) -> Prediction:
        """Predicts `x` with a route, given once or, as TF Serving's row format needs, per row."""
        with tf.control_dependencies(self.checks(routes)):
            route = {name: tensor[0] for name, tensor in routes.items()}
        if not isinstance(self._predictor, Adapted):
            return self._predictor.with_experts(parameters, x, route["experts"])
        profile = neutral_profile(parameters.fixed["adaptation"], route["label_mix"])
        if self._class_means:
            means = tf.reshape(route["class_means"], profile.class_means.shape)
            profile = profile._replace(class_means=means, trust=route["class_means_weight"])
        forward = self._predictor.base.forward(parameters, x, route.get("experts"))
        return self._predictor.apply(parameters, forward, profile)

    def checks(self, routes: Tensors) -> list[tf.Operation]:
        """Asserts that `routes` holds one client's route on this model, with usable values."""
        conditions = {
            "The route is another model's. Call route on this model first.": tf.equal(
                routes["model_id"], self._model_id
            )
        }
        if (mix := routes.get("label_mix")) is not None:
            conditions["label_mix must be positive."] = (mix > 0) & tf.math.is_finite(mix)
        if (means := routes.get("class_means")) is not None:
            weight = routes["class_means_weight"]
            conditions["class_means must be finite."] = tf.math.is_finite(means)
            conditions["class_means_weight must be from 0 to 1."] = (weight >= 0) & (weight <= 1)
        conditions["Send one client's route."] = [
            _is_repeated(tensor) for name, tensor in routes.items() if name != "scores"
        ]
        if count := self._predictor.experts:
            known = (routes["experts"] >= 0) & (routes["experts"] < count)
            conditions[f"experts must be from 0 to {count - 1}."] = known
        return assertions(conditions)


def checked_label_mix(label_mix: tf.Tensor, classes: int) -> tf.Tensor:
    """Returns the label mix, [classes], that a client stated once or for each row."""
    usable = tf.reduce_all((label_mix >= 0) & tf.math.is_finite(label_mix))
    conditions = {
        f"label_mix must have {classes} shares, none below 0 and one above.": [
            usable & tf.reduce_any(label_mix > 0),
            tf.equal(tf.size(label_mix[:1]), classes),
        ],
        "Send one client's label_mix.": _is_repeated(label_mix),
    }
    with tf.control_dependencies(assertions(conditions)):
        return label_mix[0]


def _is_repeated(tensor: tf.Tensor) -> tf.Tensor:
    return (tf.size(tensor) > 0) & tf.reduce_all(tf.equal(tensor, tensor[:1]))


def assertions(conditions: Tensors) -> list[tf.Operation]:
    """Asserts each condition in turn. The first that fails raises its key as the message."""
    checks: list[tf.Operation] = []
    for message, holds in conditions.items():
        with tf.control_dependencies(checks):
            checks = [tf.Assert(tf.reduce_all(holds), [message])]
    return checks
