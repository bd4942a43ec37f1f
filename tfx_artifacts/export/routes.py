"""The signatures that let a client choose its experts once, and use them for later rows.

`route` looks at a client's rows and returns a few small tensors: its route. `with_experts` takes
all of them back, with any rows of that client.
"""

from collections.abc import Callable

import tensorflow as tf

from keras_models.adaptation.profiles import neutral_profile
from keras_models.predictors.adapted import Adapted
from keras_models.predictors.base import Parameters, Prediction, with_fixed
from keras_models.predictors.routed import RoutedExperts

Tensors = dict[str, tf.Tensor]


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
        return self._predictor.with_profile(parameters, x, profile, route.get("experts"))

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


def is_familiar(predictor: RoutedExperts, parameters: Parameters, x: tf.Tensor) -> Tensors:
    """Says whether the client with the rows `x` is like any that the gate was trained on."""
    embeddings = predictor.embed(parameters.fixed["common"], x)
    return {"familiar": ~parameters.fixed["known_clients"].is_unfamiliar(embeddings)[None]}


def within_budget(
    predictor: RoutedExperts, route: Callable[[Parameters, tf.Tensor], Tensors]
) -> Callable[..., Tensors]:
    """Makes `route` take a client's budget in bytes, stated once or for each row."""

    def limited(parameters: Parameters, x: tf.Tensor, budget: tf.Tensor) -> Tensors:
        least = predictor.least_budget
        conditions = {
            "Send one client's budget.": _is_repeated(budget),
            f"budget must be at least {least} bytes.": budget >= least,
        }
        with tf.control_dependencies(assertions(conditions)):
            limit = budget[0]
        return route(with_fixed(parameters, budget=limit), x)

    return limited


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
