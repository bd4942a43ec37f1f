"""The signatures of an export: raw inputs in, predictions out, with routing inside the graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_models.predictors.adapted import Adapted
from keras_models.predictors.base import Parameters, Prediction, Predictor
from keras_models.predictors.routed import RoutedExperts
from keras_models.preprocessing.encoders import Encoder
from keras_models.tasks.calibration import calibrated
from tfx_artifacts.export.routes import Routes, Tensors, checked_label_mix, within_budget
from tfx_artifacts.store import arrays

_END = -2  # ends a list of sizes; no dimension has this size


class StoredParameters(tf.Module):
    """Holds the weights as variables. Equal arrays share one, so a frozen model is stored once
    however it is used."""

    def __init__(self, parameters: Parameters) -> None:
        super().__init__()
        places = places_of(parameters)
        distinct = dict(zip(places, tf.nest.flatten(parameters), strict=True))
        self.weights = [tf.Variable(array, trainable=False) for array in distinct.values()]
        self.read = lambda: tf.nest.pack_sequence_as(
            parameters, [self.weights[place].read_value() for place in places]
        )


class Servable(StoredParameters):
    """`functions` maps each signature's name to its graph."""

    def __init__(
        self,
        encoder: Encoder,
        predictor: Predictor,
        parameters: Parameters,
        classes: Sequence[str],
        model_id: str,
        calibration: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(parameters)
        self.encoder_weights = tf.nest.flatten(encoder.weights)
        self.classes = tf.Variable(list(classes), trainable=False)

        def signature(function: Callable[..., Tensors], **extra: tf.TensorSpec) -> Any:
            def serve(**inputs: tf.Tensor) -> Tensors:
                raw = {name: inputs.pop(name) for name in encoder.input_spec}
                with tf.control_dependencies([check_shapes(raw)]):
                    x = encoder.encode(raw)
                return function(self.read(), x, **inputs)

            traced = tf.function(serve, autograph=False)
            return traced.get_concrete_function(**encoder.input_spec, **extra)

        def named(prediction: Prediction) -> Tensors:
            prediction = calibrated(prediction, calibration or {})
            return predictor.network.task.export_outputs(prediction, self.classes)

        self.functions = {
            "serving_default": signature(lambda *given: named(predictor.each_row(*given))),
            "zero_shot": signature(lambda *given: named(predictor.zero_shot(*given))),
        }
        if not isinstance(predictor, RoutedExperts | Adapted):
            return
        routes = Routes(predictor, model_id)
        self.functions["route"] = signature(routes.route)
        self.functions["with_experts"] = signature(
            lambda *given, **route: named(routes.with_experts(*given, **route)), **routes.specs
        )
        if routes.routed and routes.routed.bank.is_mixed:
            self.functions["route_within_budget"] = signature(
                within_budget(routes.routed, routes.route),
                budget=tf.TensorSpec([None], tf.int64, "budget"),
            )
        if isinstance(predictor, Adapted):

            def with_label_mix(weights: Parameters, x: tf.Tensor, label_mix: tf.Tensor) -> Tensors:
                mix = checked_label_mix(label_mix, len(classes))
                return named(predictor.with_label_mix(weights, x, mix))

            stated = routes.specs["label_mix"]
            self.functions["with_label_mix"] = signature(with_label_mix, label_mix=stated)


def places_of(parameters: Parameters, stored: Parameters | None = None) -> list[int]:
    """Returns where each array of the flat `parameters` is among the `weights` of a model that
    stores them, or that stores more."""
    own, everything = (map(arrays.sha256, tf.nest.flatten(p)) for p in (parameters, stored or ()))
    keys = [*own]
    return [*map([*dict.fromkeys([*everything, *keys])].index, keys)]


def check_shapes(inputs: Tensors) -> tf.Operation:
    """Asserts the inputs' shapes, since TF Serving feeds any shape, whatever the signature says."""
    rows = tf.size(first := next(iter(inputs.values()))) // first.shape[1:].num_elements()
    row_shapes = [tensor.shape[1:].as_list() for tensor in inputs.values()]
    wanted = [size for shape in row_shapes for size in (-1, *shape)]
    expected = tf.concat([tf.where(tf.equal(wanted, -1), rows, wanted), [_END]], axis=0)
    # A comparison of ranks would be folded into a constant, so the lists of sizes end in a mark.
    found = tf.concat([*map(tf.shape, inputs.values()), [_END] * (len(wanted) + 1)], axis=0)
    shapes = " or ".join(sorted({str(["rows", *shape]).replace("'", "") for shape in row_shapes}))
    message = f"Every input must have the shape {shapes}, with the same number of rows."
    return tf.Assert(tf.reduce_all(tf.equal(found[: len(wanted) + 1], expected)), [message])
