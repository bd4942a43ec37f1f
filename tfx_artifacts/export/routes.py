"""What `route` returns and `with_experts` takes: one client's experts and profile, as tensors.

A SavedModel's inputs can't be optional, so a new input would break every existing caller. Where a
model adapts to a client's class means, they therefore follow the model's id in `model_id`, as
`ID:BASE64`. The id alone stands for a client of which only the label mix is known.
"""

from collections.abc import Callable

import tensorflow as tf

from keras_models.adaptation.profiles import Profile, neutral_profile
from keras_models.predictors.adapted import Adapted
from keras_models.predictors.base import Parameters, Prediction, Route
from keras_models.predictors.routed import RoutedExperts

Tensors = dict[str, tf.Tensor]


class Routes:
    """Implements both signatures for a predictor that is routed, adapted or both."""

    def __init__(self, predictor: RoutedExperts | Adapted, model_id: str) -> None:
        self._predictor, self._model_id = predictor, model_id
        base = predictor.base if isinstance(predictor, Adapted) else predictor
        self.routed = base if isinstance(base, RoutedExperts) else None
        self.specs = {
            "label_mix": tf.TensorSpec([None, predictor.network.classes], tf.float32, "label_mix"),
            "model_id": tf.TensorSpec([None], tf.string, "model_id"),
        }
        if predictor.experts:
            self.specs["experts"] = tf.TensorSpec([None, predictor.top_k], tf.int32, "experts")
            self.specs["scores"] = tf.TensorSpec([None, predictor.top_k], tf.float32, "scores")

    def route(self, parameters: Parameters, x: tf.Tensor) -> Tensors:
        model_id = tf.constant(self._model_id)
        if isinstance(self._predictor, Adapted):
            profile, found = self._predictor.profile(parameters, x)
            found = {**found, "label_mix": profile.label_mix}
            has_means = parameters.fixed["adaptation"].strengths.class_means > 0
            model_id = tf.where(has_means, model_id + ":" + _encode(profile), model_id)
        else:
            found = self._predictor.route(parameters, x)._asdict()
        if self.routed:
            found["scores"] = scores_if_familiar(self.routed, parameters, x, found["scores"])
        return {name: tensor[None] for name, tensor in {**found, "model_id": model_id}.items()}

    def with_experts(self, parameters: Parameters, x: tf.Tensor, **given: tf.Tensor) -> Prediction:
        """The route may be repeated for each row, as TF Serving's row format needs."""
        with tf.control_dependencies(self.checks(given)):
            route = {name: tensor[0] for name, tensor in given.items()}
        if not isinstance(self._predictor, Adapted):
            own = Route._make(route[name] for name in Route._fields)
            return self._predictor.with_experts(parameters, x, own)
        neutral = neutral_profile(parameters.fixed["adaptation"], route["label_mix"])
        profile = _decode(tf.strings.regex_replace(route["model_id"], "^[^:]*:?", ""), neutral)
        return self._predictor.with_profile(parameters, x, profile, route.get("experts"))

    def checks(self, given: Tensors) -> list[tf.Operation]:
        """Asserts that `given` is one client's route on this model. That of text has no mix."""
        mix, count = given.get("label_mix", tf.ones([])), self._predictor.experts
        ids = tf.strings.regex_replace(given["model_id"], ":.*", "")
        alike = [_is_repeated(tensor) for name, tensor in given.items() if name != "scores"]
        demands = {
            "The route is another model's. Call route on this model first.": tf.equal(
                ids, self._model_id
            ),
            "label_mix must be positive.": (mix > 0) & tf.math.is_finite(mix),
            "Send one client's route.": alike,
        }
        if count:
            known = (given["experts"] >= 0) & (given["experts"] < count)
            demands[f"experts must be from 0 to {count - 1}."] = known
        return assertions(demands)


def scores_if_familiar(
    predictor: RoutedExperts, parameters: Parameters, x: tf.Tensor, scores: tf.Tensor
) -> tf.Tensor:
    """Returns zeros for a client that is like none that the gate has seen. A new output would
    break the callers that pass all of a route to `with_experts`."""
    if "known_clients" not in parameters.fixed:
        return scores
    embeddings = predictor.embed(parameters.fixed["common"], x)
    return tf.where(parameters.fixed["known_clients"].is_unfamiliar(embeddings), 0.0, scores)


def within_budget(
    predictor: RoutedExperts, route: Callable[[Parameters, tf.Tensor], Tensors]
) -> Callable[..., Tensors]:
    """Makes `route` take a client's budget in bytes, stated once or for each row."""

    def limited(parameters: Parameters, x: tf.Tensor, budget: tf.Tensor) -> Tensors:
        least = predictor.least_budget
        demands = {
            "Send one client's budget.": _is_repeated(budget),
            f"budget must be at least {least} bytes.": budget >= least,
        }
        with tf.control_dependencies(assertions(demands)):
            fixed = {**parameters.fixed, "budget": budget[0]}
        return route(parameters._replace(fixed=fixed), x)

    return limited


def checked_label_mix(label_mix: tf.Tensor, classes: int) -> tf.Tensor:
    """Returns the one mix, [classes], that a client stated once or for each row."""
    usable = tf.reduce_all((label_mix >= 0) & tf.math.is_finite(label_mix))
    demands = {
        f"label_mix must have {classes} shares, none below 0 and one above.": [
            usable & tf.reduce_any(label_mix > 0),
            tf.equal(tf.size(label_mix[:1]), classes),
        ],
        "Send one client's label_mix.": _is_repeated(label_mix),
    }
    with tf.control_dependencies(assertions(demands)):
        return label_mix[0]


def _is_repeated(tensor: tf.Tensor) -> tf.Tensor:
    return (tf.size(tensor) > 0) & tf.reduce_all(tf.equal(tensor, tensor[:1]))


def assertions(demands: Tensors) -> list[tf.Operation]:
    """Chains the checks, so that the first one that fails gives the message."""
    checks: list[tf.Operation] = []
    for message, holds in demands.items():
        with tf.control_dependencies(checks):
            checks = [tf.Assert(tf.reduce_all(holds), [message])]
    return checks


def _numbers(profile: Profile) -> tf.Tensor:
    return tf.concat([[profile.trust], tf.reshape(profile.class_means, [-1])], axis=0)


def _encode(profile: Profile) -> tf.Tensor:
    octets = tf.cast(tf.bitcast(_numbers(profile), tf.uint8), tf.int32)
    characters = tf.gather([bytes([octet]) for octet in range(256)], octets)
    return tf.io.encode_base64(tf.strings.reduce_join(characters))


def _decode(text: tf.Tensor, neutral: Profile) -> Profile:
    default, message = _numbers(neutral), "The model_id is damaged. Send it as route gave it."
    length = -(-default.shape[0] * 16 // 3)  # of four bytes a number, in base 64 without padding
    is_whole = tf.equal(tf.strings.length(text), length)
    is_whole &= tf.strings.regex_full_match(text, r"[\w-]*")
    with tf.control_dependencies(assertions({message: is_whole | tf.equal(text, "")})):
        given = tf.io.decode_raw(tf.io.decode_base64(text), tf.float32)
    numbers = tf.ensure_shape(tf.concat([given, default], 0)[: default.shape[0]], default.shape)
    with tf.control_dependencies(assertions({message: tf.math.is_finite(numbers)})):
        means = tf.reshape(numbers[1:], neutral.class_means.shape)
    return neutral._replace(trust=numbers[0], class_means=means)
