"""The predictor that adapts another one to each client."""

import tensorflow as tf

from keras_models.adaptation import profiles
from keras_models.adaptation.profiles import Adaptation, Profile, Rows
from keras_models.adaptation.statistics import compress
from keras_models.core.structures import specs_of
from keras_models.predictors.base import Forward, Parameters, Prediction, Predictor


class Adapted(Predictor):
    """Wraps a classifier's predictor. Its fixed parameters also hold an `adaptation`."""

    def __init__(self, base: Predictor) -> None:
        super().__init__(base.network, adapt=True)
        self.base, self.experts, self.top_k = base, base.experts, base.top_k
        self.budgets = base.budgets
        self.none = Adaptation.none(self.network.classes, self.network.width)
        self.parameter_spec = with_adaptation(base.parameter_spec, specs_of(self.none))

    def each_row(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        """Only calibrates, since one row tells nothing of its client."""
        forward = self.base.forward(parameters, x)
        temperature = parameters.fixed["adaptation"].strengths.temperature
        return self._finish(forward, self._population_logits(parameters, forward) / temperature)

    def zero_shot(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        forward = self.base.forward(parameters, x, together=True)
        rows, adaptation = self._rows(parameters, forward), parameters.fixed["adaptation"]
        profile = profiles.estimate_profile(adaptation, rows)
        return self._finish(forward, profiles.adapted_logits(adaptation.strengths, rows, profile))

    def with_label_mix(self, parameters: Parameters, x: tf.Tensor, mix: tf.Tensor) -> Prediction:
        """Predicts as `zero_shot` does, for a client that states its label mix."""
        forward = self.base.forward(parameters, x, together=True)
        rows, adaptation = self._rows(parameters, forward), parameters.fixed["adaptation"]
        logits = profiles.logits_for_stated_mix(adaptation, rows, mix / tf.reduce_sum(mix))
        return self._finish(forward, logits)

    def profile(self, parameters: Parameters, x: tf.Tensor) -> tuple[Profile, dict[str, tf.Tensor]]:
        """Returns one client's profile and, if the model is routed, its `experts` and `scores`."""
        forward = self.base.forward(parameters, x, together=True)
        rows = self._rows(parameters, forward)
        return profiles.estimate_profile(parameters.fixed["adaptation"], rows), forward.route

    def with_profile(
        self, parameters: Parameters, x: tf.Tensor, profile: Profile, experts: tf.Tensor | None
    ) -> Prediction:
        """Predicts each row alone, for the client with that profile and those experts."""
        return self.apply(parameters, self.base.forward(parameters, x, experts), profile)

    def apply(self, parameters: Parameters, forward: Forward, profile: Profile) -> Prediction:
        """Adapts the outputs of the wrapped predictor to a profile."""
        strengths, rows = parameters.fixed["adaptation"].strengths, self._rows(parameters, forward)
        return self._finish(forward, profiles.adapted_logits(strengths, rows, profile))

    def logits_and_features(
        self, parameters: Parameters, x: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns what fitting an adaptation needs of one client's rows."""
        forward = self.base.forward(parameters, x, together=True)
        return self._population_logits(parameters, forward), compress(forward.features)

    def _rows(self, parameters: Parameters, forward: Forward) -> Rows:
        variation = parameters.fixed["adaptation"].variation
        return Rows(
            self._population_logits(parameters, forward),
            variation.coordinates(compress(forward.features)),
            tf.convert_to_tensor(parameters.fixed["label_mix"]),
        )

    def _population_logits(self, parameters: Parameters, forward: Forward) -> tf.Tensor:
        if not self.base.adapt:  # the model has learnt the population's mix already
            return forward.logits
        return forward.logits + tf.math.log(parameters.fixed["label_mix"])

    def _finish(self, forward: Forward, logits: tf.Tensor) -> Prediction:
        return {**self.network.task.predict(logits), **forward.outputs}


def trained_spec(predictor: Predictor) -> Parameters:
    """Returns the spec of the parameters that a run's checkpoint and fixed weights hold."""
    return (predictor.base if isinstance(predictor, Adapted) else predictor).parameter_spec


def with_adaptation(parameters: Parameters, adaptation: Adaptation) -> Parameters:
    return parameters._replace(fixed={**parameters.fixed, "adaptation": adaptation})
